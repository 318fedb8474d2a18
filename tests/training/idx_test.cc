#include "pardev/training/idx.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/tensor.h"
#include "tests/support/process_state.h"
#include "tests/support/status_matchers.h"
#include "tests/training/fixture.h"
#include "tests/training/idx_files.h"

namespace pardev::testing {
namespace {

using ::testing::ElementsAre;
using std::string_literals::operator""s;

class IdxTest : public TrainingTest {
 protected:
  const TemporaryFolder& folder() const { return folder_; }

  absl::StatusOr<Tensor> Read(const std::string& bytes) {
    return ReadIdx(folder_.Write("data", bytes), cpu());
  }

  std::string Gzip(const std::string& bytes) {
    folder_.WriteGzip("packed", bytes);
    return folder_.Read("packed");
  }

  template <typename T>
  std::vector<T> ReadPair(char type, const std::string& data) {
    return Must(ToVector<T>(Must(Read(IdxBytes(type, {2}, data)))));
  }

 private:
  TemporaryFolder folder_;
};

TEST_F(IdxTest, ReadsEveryElementType) {
  EXPECT_THAT(ReadPair<uint8_t>(0x08, "\x01\xFF"), ElementsAre(1, 255));
  EXPECT_THAT(ReadPair<int8_t>(0x09, "\x01\xFF"), ElementsAre(1, -1));
  EXPECT_THAT(ReadPair<int16_t>(0x0B, "\x01\x02\xFF\xFE"),
              ElementsAre(258, -2));
  EXPECT_THAT(ReadPair<int32_t>(0x0C, "\x01\x02\x03\x04\xFF\xFF\xFF\xFE"),
              ElementsAre(0x01020304, -2));
  EXPECT_THAT(ReadPair<float>(0x0D, "\x3F\xC0\0\0\xC0\0\0\0"s),
              ElementsAre(1.5, -2));
  EXPECT_THAT(ReadPair<double>(0x0E, "\x3F\xF8\0\0\0\0\0\0\xC0\0\0\0\0\0\0\0"s),
              ElementsAre(1.5, -2));
}

TEST_F(IdxTest, ReadsPlainGzipAndConcatenatedGzipOfSeveralMegabytes) {
  std::string data(size_t{3} * 1000 * 777, 0);
  for (size_t i = 0; i < data.size(); ++i) data[i] = static_cast<char>(i % 251);
  const std::string plain = IdxBytes(kIdxUint8, {3, 1000, 777}, data);
  for (const std::string& bytes :
       {plain, Gzip(plain),
        Gzip(plain.substr(0, 99)) + Gzip(plain.substr(99))}) {
    const Tensor tensor = Must(Read(bytes));
    EXPECT_EQ(Must(tensor->shape()), (Shape{3, 1000, 777}));
    const std::vector<uint8_t> values = Must(ToVector<uint8_t>(tensor));
    EXPECT_TRUE(std::string(values.begin(), values.end()) == data);
  }
}

TEST_F(IdxTest, ReadsScalarsAndEmptyTensors) {
  EXPECT_EQ(
      Must(ToScalar<uint8_t>(Must(Read(IdxBytes(kIdxUint8, {}, "\x07"))))), 7);
  EXPECT_EQ(Must(Must(Read(IdxBytes(kIdxUint8, {0, 28}, "")))->shape()),
            (Shape{0, 28}));
}

TEST_F(IdxTest, RefusesAFileCutAtAnyByte) {
  const std::string plain = IdxBytes(kIdxUint8, {2, 5}, "0123456789");
  for (const std::string& bytes : {plain, Gzip(plain)}) {
    for (size_t size = 0; size < bytes.size(); ++size) {
      EXPECT_ERROR(Read(bytes.substr(0, size)), kDataLoss, "/data: truncated")
          << size << " of " << bytes.size() << " bytes";
    }
  }
}

TEST_F(IdxTest, RefusesALargeGzipFileWithoutItsEnd) {
  const std::string bytes =
      Gzip(IdxBytes(kIdxUint8, {1 << 21}, std::string(1 << 21, 'x')));
  for (size_t cut = 1; cut <= 12; ++cut) {
    EXPECT_ERROR(Read(bytes.substr(0, bytes.size() - cut)), kDataLoss,
                 "truncated")
        << cut;
  }
}

TEST_F(IdxTest, RefusesDamagedAndForeignFiles) {
  const std::string plain = IdxBytes(kIdxUint8, {3}, "abc");
  std::string bad_checksum = Gzip(plain);
  bad_checksum[bad_checksum.size() - 8] ^= 1;
  EXPECT_ERROR(Read(bad_checksum), kDataLoss, "/data: corrupt", "gzip");
  EXPECT_ERROR(Read(plain + "d"), kDataLoss, "/data: corrupt", "uint8[3]");
  EXPECT_ERROR(Read("<html></html>"), kInvalidArgument, "/data: not an IDX");
  EXPECT_ERROR(Read(IdxBytes(0x0A, {1}, "a")), kInvalidArgument, "0x00000a01");
  EXPECT_ERROR(ReadIdx(folder().path() / "absent", cpu()), kNotFound, "absent");
  EXPECT_ERROR(ReadIdx(folder().path(), cpu()), kFailedPrecondition,
               "directory");
}

TEST_F(IdxTest, DoesNotAllocateWhatAHeaderClaims) {
  const std::string terabytes = IdxBytes(kIdxUint8, {0xFFFFFFFF, 60000}, "abc");
  EXPECT_ERROR(Read(terabytes), kDataLoss, "truncated", "only 3");
  EXPECT_ERROR(Read(Gzip(terabytes)), kDataLoss, "truncated", "only 3");
  EXPECT_ERROR(Read(IdxBytes(kIdxUint8, std::vector<uint32_t>(4, 1 << 16), "")),
               kDataLoss, "corrupt header");
}

TEST_F(IdxTest, RefusesAShortFileBeforeItAsksForMemory) {
  const auto small = Must(Context::Create({.memory_limit = 1024}));
  const auto device = Must(small->FindDevice("cpu:0"));
  const std::string whole =
      IdxBytes(kIdxUint8, {1 << 20}, std::string(1 << 20, 'x'));
  const std::string cut = whole.substr(0, whole.size() - 1);
  EXPECT_ERROR(ReadIdx(folder().Write("a", cut), *device), kDataLoss, "only");
  EXPECT_ERROR(ReadIdx(folder().WriteGzip("b", cut), *device), kDataLoss,
               "only 1048575");
  EXPECT_ERROR(ReadIdx(folder().WriteGzip("c", whole), *device),
               kResourceExhausted, "/c");
}

TEST_F(IdxTest, ReadsAGzipFileThatIsLargerThanItsBuffer) {
  // Copies of one member, which does not shrink, come to 65 MiB.
  std::string noise(1 << 20, '\0');
  std::ranges::generate(noise, std::minstd_rand());
  const std::string member = Gzip(noise);
  std::string bytes = Gzip(IdxBytes(kIdxUint8, {65, 1 << 20}, ""));
  for (int i = 0; i < 65; ++i) bytes += member;
  const Tensor tensor = Must(Read(bytes));
  for (int i = 0; i < 65; ++i) {
    const char* const row =
        static_cast<const char*>(tensor->data()) + (i << 20);
    ASSERT_TRUE(noise == std::string(row, 1 << 20)) << i;
  }
}

TEST_F(IdxTest, ReadsAPipe) {
  const auto read = [&](const std::string& bytes) {
    int ends[2] = {};
    EXPECT_EQ(pipe(ends), 0);
    EXPECT_EQ(write(ends[1], bytes.data(), bytes.size()), std::ssize(bytes));
    close(ends[1]);
    absl::StatusOr<Tensor> tensor =
        ReadIdx("/dev/fd/" + std::to_string(ends[0]), cpu());
    close(ends[0]);
    return tensor;
  };
  EXPECT_THAT(Must(ToVector<int16_t>(
                  Must(read(Gzip(IdxBytes(0x0B, {2}, "\x01\x02\xFF\xFE")))))),
              ElementsAre(258, -2));
  EXPECT_ERROR(read(IdxBytes(kIdxUint8, {0xFFFFFFFF, 60000}, "abc")), kDataLoss,
               "only 3");
}

TEST_F(IdxTest, SignalsDoNotInterruptTheReadingOfASlowPipe) {
  const TemporaryFolder folder;
  const std::filesystem::path pipe = folder.path() / "pipe";
  ASSERT_EQ(mkfifo(pipe.c_str(), 0600), 0);
  const SignalStorm storm(absl::Microseconds(300));
  const std::jthread writer([&] {
    absl::SleepFor(absl::Milliseconds(20));
    const int end = TEMP_FAILURE_RETRY(open(pipe.c_str(), O_WRONLY));
    for (const char byte : Gzip(IdxBytes(0x0B, {2}, "\x01\x02\xFF\xFE"))) {
      EXPECT_EQ(write(end, &byte, 1), 1);
      absl::SleepFor(absl::Milliseconds(1));
    }
    close(end);
  });
  EXPECT_THAT(Must(ToVector<int16_t>(Must(ReadIdx(pipe, cpu())))),
              ElementsAre(258, -2));
}

TEST_F(IdxTest, FindsEachSpellingOfAName) {
  constexpr char kName[] = "train-images-idx3-ubyte";
  for (const char* spelling :
       {kName, "train-images-idx3-ubyte.gz", "train-images.idx3-ubyte",
        "train-images.idx3-ubyte.gz"}) {
    const std::filesystem::path file = folder().Write(spelling, "");
    EXPECT_EQ(Must(FindIdx(folder().path(), kName)), file);
    std::filesystem::remove(file);
    std::filesystem::create_directory(file);
  }
  EXPECT_ERROR(FindIdx(folder().path(), kName), kNotFound, kName);
  EXPECT_ERROR(FindIdx(folder().path() / "absent", kName), kNotFound, "absent");
}

}  // namespace
}  // namespace pardev::testing
