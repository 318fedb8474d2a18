// Batches, safetensors, and the replacing of files.

#include <sys/stat.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "io/posix/atomic_file.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/training/batches.h"
#include "pardev/training/safetensors.h"
#include "tests/support/status_matchers.h"
#include "tests/training/fixture.h"
#include "tests/training/idx_files.h"

namespace pardev::testing {
namespace {

namespace fs = std::filesystem;
using internal::AtomicFile;
using Rows = std::vector<int64_t>;
using Names = std::vector<std::string>;
using std::string_literals::operator""s;

// The rest of the epoch, put together from the shards of `replicas` replicas.
Rows RestOfEpoch(Batches& batches, int replicas) {
  Rows rows;
  const int64_t epoch = batches.position().epoch;
  for (; batches.position().epoch == epoch; batches.Advance()) {
    int64_t place = 0;
    for (int rank = 0; rank < replicas; ++rank) {
      const BatchShard shard = batches.ShardFor(rank, replicas);
      EXPECT_EQ(shard.first, place);
      EXPECT_EQ(shard.global_size, batches.size());
      EXPECT_LE(std::ssize(shard.rows), (batches.size() / replicas) + 1);
      place += std::ssize(shard.rows);
      rows.insert(rows.end(), shard.rows.begin(), shard.rows.end());
    }
    EXPECT_EQ(place, batches.size());
  }
  return rows;
}

Rows FirstBatch(const BatchOptions& options, int64_t epoch = 0) {
  return Must(Batches::Create(options, {.epoch = epoch})).ShardFor(0, 1).rows;
}

TEST(BatchesTest, AnEpochHasEveryExampleOnceInOneOrderOnAnyReplicaCount) {
  for (const int64_t examples : {1, 2, 7, 255, 256, 257, 1025}) {
    const Rows order = FirstBatch({examples, examples, 5});
    Rows sorted = order;
    std::sort(sorted.begin(), sorted.end());
    Rows all(examples);
    std::iota(all.begin(), all.end(), 0);
    EXPECT_EQ(sorted, all);
    EXPECT_EQ(FirstBatch({examples, examples, 5, false}), all);
    for (const int64_t batch_size : {1, 5, 128, 5000}) {
      for (const int replicas : {1, 2, 3, 7}) {
        Batches batches = Must(Batches::Create({examples, batch_size, 5}));
        EXPECT_EQ(RestOfEpoch(batches, replicas), order);
        EXPECT_EQ(batches.position(), (DataPosition{1, 0}));
      }
    }
  }
}

// Checkpoints hold positions in these orders. The values were computed in
// Python from the definition in docs/training.md.
TEST(BatchesTest, TheOrderNeverChanges) {
  EXPECT_EQ(FirstBatch({10, 10, 0}), (Rows{6, 1, 9, 5, 0, 8, 7, 4, 3, 2}));
  EXPECT_EQ(FirstBatch({60000, 4, 7}, 3), (Rows{833, 39677, 43262, 47380}));
  EXPECT_EQ(FirstBatch({(int64_t{1} << 40) + 1, 2, UINT64_MAX}, 1),
            (Rows{791599903232, 143485702346}));
}

TEST(BatchesTest, EveryOrderIsAboutAsLikely) {
  std::map<Rows, int> counts;
  for (int i = 0; i < 4800; ++i) {
    ++counts[FirstBatch({4, 4, static_cast<uint64_t>(i % 60)}, i / 60)];
  }
  ASSERT_EQ(counts.size(), 24);
  double chi_square = 0;
  for (const auto& [order, count] : counts) {
    chi_square += (count - 200) * (count - 200) / 200.0;
  }
  EXPECT_LT(chi_square, 50);  // One in 1000, at 23 degrees of freedom.
}

TEST(BatchesTest, ResumesWithAnotherBatchSize) {
  const Rows order = FirstBatch({100, 100, 1}, 2);
  Batches batches = Must(Batches::Create({100, 7, 1}, {2, 33}));
  EXPECT_EQ(RestOfEpoch(batches, 3), Rows(order.begin() + 33, order.end()));
}

TEST(BatchesTest, RefusesBadSizesAndPositions) {
  EXPECT_ERROR(Batches::Create({0, 1}), kInvalidArgument, "positive");
  EXPECT_ERROR(Batches::Create({1, 0}), kInvalidArgument, "positive");
  EXPECT_ERROR(Batches::Create({5, 1}, {0, 5}), kInvalidArgument, "offset 5");
  EXPECT_ERROR(Batches::Create({5, 1}, {-1, 0}), kInvalidArgument, "epoch -1");
  EXPECT_TRUE(Must(Batches::Create({5, 5})).ShardFor(0, 0).rows.empty());
}

std::string Framed(const std::string& json, const std::string& data) {
  const uint64_t size = json.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) +
         json + data;
}

class SafetensorsTest : public TrainingTest {
 protected:
  const TemporaryFolder& folder() const { return folder_; }
  fs::path file() const { return folder_.path() / "data"; }

  absl::StatusOr<Safetensors> Read(const std::string& bytes) {
    return ReadSafetensors(folder_.Write("data", bytes), cpu());
  }

 private:
  TemporaryFolder folder_;
};

TEST_F(SafetensorsTest, WritesAlignedTensorsWidestFirst) {
  ASSERT_OK(WriteSafetensors(
      file(), {.tensors = {{"a", Must(MakeScalar<uint8_t>(cpu(), 7))},
                           {"b", Must(MakeTensor<int16_t>(cpu(), {1, -2}))}},
               .metadata = {{"k", "\"\n"}}}));
  const std::string json =
      R"({"__metadata__":{"k":"\"\n"},)"
      R"("a":{"data_offsets":[4,5],"dtype":"U8","shape":[]},)"
      R"("b":{"data_offsets":[0,4],"dtype":"I16","shape":[2]}})";
  EXPECT_EQ(
      folder().Read("data"),
      Framed(json + std::string(-json.size() % 8, ' '), "\x01\0\xFE\xFF\x07"s));
}

TEST_F(SafetensorsTest, ReadsBackEveryTypeAndShape) {
  Safetensors written = {.metadata = {{"é", "\0"s}}};
  for (const DType dtype : kDataTypes) {
    for (const Shape& shape : {Shape{}, Shape{2, 0}, Shape{3, 50}}) {
      const TensorSpec spec = {dtype, shape};
      written.tensors[spec.ToString()] = Must(ops::Fill(cpu(), spec, 3));
    }
  }
  ASSERT_OK(WriteSafetensors(file(), written));
  const Safetensors read = Must(ReadSafetensors(file(), Parallel(2)));
  EXPECT_EQ(read.metadata, written.metadata);
  ASSERT_EQ(read.tensors.size(), written.tensors.size());
  const auto values = [&](const Tensor& tensor) {
    return ValuesOf(Must(ops::Cast(context(), tensor, DType::kFloat64)));
  };
  for (const auto& [name, tensor] : read.tensors) {
    EXPECT_EQ(Must(tensor->spec()).ToString(), name);
    EXPECT_EQ(values(tensor), values(written.tensors.at(name)));
  }
}

TEST_F(SafetensorsTest, ReadsWhatOtherWritersDo) {
  const std::string bytes =
      Framed(R"({"__metadata__":null, "z":{"dtype":"BOOL","shape":[1],)"
             R"("data_offsets":[0,1],"extra":[{"shape":-1.5}]},)"
             R"("odd":{"dtype":"F4","shape":[4],"data_offsets":[5,7]},)"
             R"("unaligned":{"shape":[],"data_offsets":[1,5],"dtype":"F32"}})",
             "\x02\0\0\xC0\x3F.."s);
  EXPECT_ERROR(Read(bytes), kUnimplemented, "\"odd\"", "F4");
  const Safetensors read =
      Must(ReadSafetensors(file(), cpu(), {"z", "unaligned"}));
  EXPECT_EQ(Must(ToScalar<float>(read.tensors.at("unaligned"))), 1.5);
  EXPECT_EQ(*static_cast<const uint8_t*>(read.tensors.at("z")->data()), 1);
  EXPECT_ERROR(ReadSafetensors(file(), cpu(), {"y"}), kNotFound,
               "no tensor \"y\"", R"("odd", "unaligned", "z")");
}

TEST_F(SafetensorsTest, RefusesAFileCutAtAnyByte) {
  ASSERT_OK(WriteSafetensors(file(), {.tensors = {{"a", Vector({1, 2})}}}));
  const std::string bytes = folder().Read("data");
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_ERROR(Read(bytes.substr(0, size)), kDataLoss, "/data: truncated");
  }
  EXPECT_ERROR(Read(bytes + "x"), kDataLoss, "corrupt", "17 follow");
}

TEST_F(SafetensorsTest, NamesWhatIsWrongWithAHeader) {
  const auto entry = [](const std::string& shape, const std::string& offsets) {
    return R"({"dtype":"U8","shape":)" + shape + R"(,"data_offsets":)" +
           offsets + "}";
  };
  const std::string good = entry("[2]", "[0,2]");
  std::string long_shape = "[1";
  for (int i = 0; i < kMaxRank; ++i) long_shape += ",1";
  const std::map<std::string, std::string> causes = {
      {"[]", "not a JSON object"},
      {"{", "invalid JSON"},
      {"{}\0"s, "invalid JSON"},
      {"{\"\xFF\":1}", "invalid JSON"},
      {R"({"a":1})", "\"a\" is not a JSON object"},
      {R"({"a":{"dtype":"U8"}})", "has no shape"},
      {R"({"a":{"dtype":8}})", "not a string"},
      {R"({"a":{"shape":[],"shape":[]}})", "twice"},
      {R"({"__metadata__":{"k":1}})", "not a string"},
      {R"({"__metadata__":{"k":"","k":""}})", "twice"},
      {R"({"a":{"x":)" + std::string(1000000, '['), "invalid JSON"},
      {R"({"a":)" + good + R"(,"a":)" + good + "}", "twice"},
      {R"({"a":)" + good + R"(,"b":)" + good + "}", "overlaps"},
      {R"({"a":)" + entry("[1]", "[1,2]") + "}", "gap"},
      {R"({"a":)" + entry("[3]", "[0,2]") + "}", "uint8[3]"},
      {R"({"a":)" + entry("[-2]", "[0,2]") + "}", "list of integers"},
      {R"({"a":)" + entry("[[2]]", "[0,2]") + "}", "list of integers"},
      {R"({"a":)" + entry("[2]", "[2,0]") + "}", "[begin, end]"},
      {R"({"a":)" + entry(long_shape + "]", "[0,2]") + "}", "than 64"},
      {R"({"a":)" + entry("[4294967296,4294967296]", "[0,0]") + "}", "limit"}};
  for (const auto& [json, cause] : causes) {
    EXPECT_ERROR(Read(Framed(json, "xy")), kDataLoss, "corrupt header", cause)
        << json.substr(0, 100);
  }
  EXPECT_ERROR(Read("<html></html>"), kInvalidArgument, "not a safetensors");
}

TEST_F(SafetensorsTest, RefusesAShortFileBeforeItAsksForMemory) {
  const auto small = Must(Context::Create({.memory_limit = 1024}));
  folder().Write("data", Framed(R"({"a":{"dtype":"U8","shape":[4096],)"
                                R"("data_offsets":[0,4096]},"b":{"dtype":"U8",)"
                                R"("shape":[1],"data_offsets":[4096,4097]}})",
                                std::string(4096, 'x')));
  EXPECT_ERROR(ReadSafetensors(file(), *Must(small->FindDevice("cpu:0"))),
               kDataLoss, "truncated");
}

TEST_F(SafetensorsTest, RefusesWhatIsNoRegularFile) {
  EXPECT_ERROR(ReadSafetensors(file(), cpu()), kNotFound, "/data");
  EXPECT_ERROR(WriteSafetensors(file() / "a", {}), kNotFound, "/data/a");
  ASSERT_EQ(mkfifo(file().c_str(), 0600), 0);
  EXPECT_ERROR(ReadSafetensors(file(), cpu()), kFailedPrecondition, "regular");
  EXPECT_ERROR(WriteSafetensors(file(), {}), kFailedPrecondition, "regular");
  EXPECT_ERROR(WriteSafetensors(folder().path(), {}), kFailedPrecondition,
               "directory");
}

TEST_F(SafetensorsTest, RefusesWhatTheFormatCannotHold) {
  const Tensor value = Vector({1});
  const Tensor variable = Must(ops::MakeVariable(cpu(), value));
  for (const auto& [name, tensor] :
       std::map<std::string, Tensor>{{"__metadata__", value},
                                     {"\xFF", value},
                                     {"null", nullptr},
                                     {"variable", variable}}) {
    EXPECT_ERROR(WriteSafetensors(file(), {.tensors = {{name, tensor}}}),
                 kInvalidArgument, "/data");
  }
  EXPECT_EQ(folder().List(), Names{});
}

class AtomicFileTest : public ::testing::TestWithParam<AtomicFile::Staging> {
 protected:
  const TemporaryFolder& folder() const { return folder_; }

  absl::Status Start(AtomicFile& file, const std::string& name) {
    PARDEV_RETURN_IF_ERROR(file.Open(folder_.path() / name, GetParam()));
    return file.Append({reinterpret_cast<const std::byte*>("new"), 3});
  }

 private:
  TemporaryFolder folder_;
};

TEST_P(AtomicFileTest, ChangesNothingUntilCommitted) {
  folder().Write("a", "old");
  {
    AtomicFile file;
    ASSERT_OK(Start(file, "a"));
  }
  EXPECT_EQ(folder().Read("a"), "old");
  EXPECT_EQ(folder().List(), Names{"a"});
}

TEST_P(AtomicFileTest, KeepsLinksAndPermissionsAndRemovesWhatAKillLeft) {
  const std::string name(255, 'n');
  const fs::perms mode = fs::perms::owner_read | fs::perms::owner_write;
  fs::permissions(folder().Write(name, "old"), mode);
  fs::create_symlink(name, folder().path() / "link");
  folder().Write("." + name.substr(0, 240) + ".partial", "abandoned");
  AtomicFile file;
  ASSERT_OK(Start(file, "link"));
  ASSERT_OK(file.Commit());
  EXPECT_EQ(folder().Read(name), "new");
  EXPECT_EQ(fs::status(folder().path() / name).permissions(), mode);
  EXPECT_EQ(folder().List(), (Names{"link", name}));
}

TEST_P(AtomicFileTest, LeavesALiveWriterAlone) {
  AtomicFile first;
  ASSERT_OK(first.Open(folder().path() / "a", AtomicFile::Staging::kNamed));
  {
    AtomicFile second;
    EXPECT_ERROR(Start(second, "a"), kAborted, "something else");
  }
  EXPECT_OK(first.Commit());
  EXPECT_EQ(folder().List(), Names{"a"});
}

// As a second writer does where locks do not work.
TEST_P(AtomicFileTest, NeverCommitsOrRemovesAnotherWritersFile) {
  const std::filesystem::path partial = folder().path() / ".a.partial";
  {
    AtomicFile first;
    ASSERT_OK(first.Open(folder().path() / "a", AtomicFile::Staging::kNamed));
    std::filesystem::remove(partial);
    std::ofstream(partial) << "half";
    EXPECT_ERROR(first.Commit(), kAborted, "something else");
  }
  EXPECT_EQ(folder().List(), Names{".a.partial"});
}

INSTANTIATE_TEST_SUITE_P(
    Stagings, AtomicFileTest,
    ::testing::Values(AtomicFile::Staging::kUnnamedIfPossible,
                      AtomicFile::Staging::kNamed));

}  // namespace
}  // namespace pardev::testing
