// What every file system must do. With PARDEV_TEST_URL set to a folder, such as
// "yours://bucket/tests", it runs there instead of on the local ones.

#include <unistd.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/types/span.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "io/buffers.h"
#include "io/checksum.h"
#include "io/input_file.h"
#include "io/transfer.h"
#include "pardev/io/file_system.h"
#include "tests/io/bytes.h"
#include "tests/support/status_matchers.h"

namespace pardev::testing {
namespace {

using internal::AsBytes;
using internal::FirstVariable;
using ::testing::ElementsAre;
using ::testing::UnorderedElementsAreArray;

// Whether the server is known to fall short of its service in that way.
bool Lacks(const char* feature) {
  return absl::StrContains(FirstVariable({"PARDEV_TEST_LACKS"}), feature);
}

class ConformanceTest : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    ASSERT_OK(LoadFileSystemPlugin(PARDEV_EXAMPLE_PLUGIN));
    root_ = absl::StrCat(GetParam(), "/pardev-", getpid(), "-",
                         absl::ToUnixNanos(absl::Now()));
    ASSERT_OK_AND_ASSIGN(system_, FileSystemFor(root_));
  }

  void TearDown() override { std::filesystem::remove_all(LocalRoot()); }

  FileSystem& system() const { return *system_; }
  const std::string& root() const { return root_; }
  bool IsLocal() const { return LocalRoot().starts_with('/'); }

  // Makes the folders that a local file needs.
  std::string Url(const std::string& name) const {
    if (IsLocal()) {
      std::filesystem::create_directories(
          std::filesystem::path(LocalRoot() + "/" + name).parent_path());
    }
    return absl::StrCat(root_, "/", name);
  }

  absl::StatusOr<std::string> Put(const std::string& name,
                                  const std::string& text,
                                  const WriteOptions& options = {}) const {
    return system().Write(Url(name), {AsBytes(text)}, options);
  }

  std::string Get(const std::string& name) const {
    const auto file = system().Open(Url(name), {});
    if (!file.ok()) return file.status().ToString();
    std::string text((*file)->info().size, '\0');
    EXPECT_OK((*file)->Read(0, {Writable(text)}, {}));
    return text;
  }

 private:
  std::string LocalRoot() const {
    return root_.substr(root_.starts_with("file://") ? 7 : 0);
  }

  std::string root_;
  FileSystem* system_ = nullptr;
};

TEST_P(ConformanceTest, ReadsBackWhatWasWritten) {
  for (const size_t size : {0, 1, 300'000, 8 << 20, (16 << 20) + 5}) {
    const std::string text = RandomText(size, size);
    const auto bytes = AsBytes(text);
    ASSERT_OK_AND_ASSIGN(
        const std::string version,
        system().Write(Url("a"),
                       {bytes.first(size / 3), {}, bytes.subspan(size / 3)},
                       {}));
    ASSERT_OK_AND_ASSIGN(auto file, internal::InputFile::Open(Url("a"), {}));
    EXPECT_EQ(file.size(), size);
    EXPECT_EQ(file.reader().info().version, version);
    EXPECT_NE(version, "");
    std::string read(size, '\0');
    ASSERT_OK(file.Read({{0, Writable(read)}}, {}));
    EXPECT_TRUE(read == text) << size;
  }
}

TEST_P(ConformanceTest, ReadsAnyRangeIntoAnyPieces) {
  const std::string text = RandomText(700'000, 1);
  ASSERT_OK(Put("a", text));
  ASSERT_OK_AND_ASSIGN(const auto file, system().Open(Url("a"), {}));
  for (const auto& [offset, size] : {std::pair<size_t, size_t>(0, 1),
                                     {262'143, 2},
                                     {699'999, 1},
                                     {700'000, 0},
                                     {5, 600'000}}) {
    std::string first(size / 2, '\0');
    std::string second(size - first.size(), '\0');
    ASSERT_OK(file->Read(offset, {Writable(first), {}, Writable(second)}, {}));
    EXPECT_TRUE(first + second == text.substr(offset, size)) << offset;
  }
  std::string two(2, '\0');
  EXPECT_ERROR(file->Read(699'999, {Writable(two)}, {}), kOutOfRange, "700000");
  EXPECT_ERROR(file->Read(UINT64_MAX, {Writable(two)}, {}), kOutOfRange);
}

TEST_P(ConformanceTest, WritesOnlyOnTheExpectedVersion) {
  for (const size_t size : {10, 9 << 20}) {
    const std::string name = absl::StrCat(size);
    const std::string second = RandomText(size, 2);
    ASSERT_OK_AND_ASSIGN(const std::string old, Put(name, "first", {""}));
    EXPECT_ERROR(Put(name, second, {""}), kAborted);
    EXPECT_EQ(Get(name), "first");
    ASSERT_OK_AND_ASSIGN(const std::string now, Put(name, second, {old}));
    EXPECT_ERROR(Put(name, "stale", {old}), kAborted);
    EXPECT_TRUE(Get(name) == second);
    ASSERT_OK(system().Delete(Url(name), {}));
    EXPECT_ERROR(Put(name, "gone", {now}), kAborted);
    EXPECT_ERROR(system().Open(Url(name), {}), kNotFound);
  }
}

TEST_P(ConformanceTest, OneOfSeveralWritersOnAVersionWins) {
  const int writers = Lacks("preconditions") ? 1 : 4;
  std::string version;
  for (int round = 0; round < 3; ++round) {
    const auto contents = [&](int writer) {
      return RandomText(round < 2 ? 100 : 9 << 20, (10 * round) + writer);
    };
    std::vector<absl::StatusOr<std::string>> results(writers);
    {
      std::vector<std::jthread> threads;
      threads.reserve(writers);
      for (int i = 0; i < writers; ++i) {
        threads.emplace_back(
            [&, i] { results[i] = Put("a", contents(i), {version}); });
      }
    }
    int winners = 0;
    for (int i = 0; i < writers; ++i) {
      if (!results[i].ok()) {
        EXPECT_ERROR(results[i], kAborted);
        continue;
      }
      ++winners;
      version = *results[i];
      EXPECT_TRUE(Get("a") == contents(i));
    }
    ASSERT_EQ(winners, 1) << round;
  }
}

TEST_P(ConformanceTest, NeverMixesVersions) {
  const std::string old = RandomText(600'000, 1);
  ASSERT_OK(Put("a", old));
  ASSERT_OK_AND_ASSIGN(auto file, internal::InputFile::Open(Url("a"), {}));
  std::string read(old.size(), '\0');
  ASSERT_OK(file.Read({{0, Writable(read).first(10)}}, {}));
  const std::string fresh = RandomText(old.size(), 2);
  ASSERT_OK(Put("a", fresh));
  const absl::Status status = file.Read({{10, Writable(read).subspan(10)}}, {});
  if (status.ok()) {
    EXPECT_TRUE(read == old);
  } else if (Lacks("preconditions")) {
    EXPECT_ERROR(status, kDataLoss, "CRC32C");
  } else {
    EXPECT_ERROR(status, kAborted);
  }
  EXPECT_TRUE(Get("a") == fresh);
}

TEST_P(ConformanceTest, ListsOneLevel) {
  for (const char* name : {"b", "a/x", "a/y/z", "a.txt", "c", "d", "e/f"}) {
    ASSERT_OK(Put(name, "."));
  }
  for (const char* end : {"", "/"}) {
    ASSERT_OK_AND_ASSIGN(const auto names, system().List(root() + end, {}));
    EXPECT_THAT(names, ElementsAre("a.txt", "a/", "b", "c", "d", "e/"));
  }
  ASSERT_OK_AND_ASSIGN(const auto names, system().List(Url("a"), {}));
  EXPECT_THAT(names, ElementsAre("x", "y/"));
  EXPECT_ERROR(system().List(Url("absent"), {}), kNotFound);
}

TEST_P(ConformanceTest, ANameMayHoldAnyCharacter) {
  std::vector<std::string> names = {"é 模型 🙂", "a+b %41%", "?x=1&y#z", "-",
                                    "'\"<>&;:@$,=*!()[]{}^`|~"};
  names.emplace_back("a\tb\nc\x01");
  if (!Lacks("backslashes")) names.emplace_back(" \\ ");
  for (const std::string& name : names) ASSERT_OK(Put(name, name)) << name;
  ASSERT_OK(Put(names[1], RandomText(9 << 20, 1)));
  ASSERT_OK(Put(names[1], names[1]));
  ASSERT_OK_AND_ASSIGN(const auto listed, system().List(root(), {}));
  EXPECT_THAT(listed, UnorderedElementsAreArray(names));
  for (const std::string& name : names) {
    EXPECT_EQ(Get(name), name);
    ASSERT_OK(system().Delete(Url(name), {}));
    EXPECT_ERROR(system().Open(Url(name), {}), kNotFound);
    EXPECT_OK(system().Delete(Url(name), {}));
  }
}

TEST_P(ConformanceTest, MapsAVersionOrSaysThatItCannot) {
  ASSERT_OK(Put("a", "old"));
  ASSERT_OK_AND_ASSIGN(auto file, system().Open(Url("a"), {}));
  const auto region = file->Map({});
  if (!IsLocal() && absl::IsUnimplemented(region.status())) return;
  ASSERT_OK(region);
  file.reset();
  ASSERT_OK(Put("a", "new"));
  EXPECT_EQ(std::string(reinterpret_cast<const char*>(region->get()), 3),
            "old");
}

TEST_P(ConformanceTest, AStoppedCallOrAProbeChangesNothing) {
  ASSERT_OK(Put("a", "old"));
  ASSERT_OK_AND_ASSIGN(const auto file, system().Open(Url("a"), {}));
  std::stop_source stop;
  stop.request_stop();
  std::string text = "...";
  for (const IoOptions& io :
       {IoOptions{.stop = stop.get_token()}, IoOptions{absl::Now()}}) {
    const absl::StatusCode code = io.Check().code();
    ASSERT_NE(code, absl::StatusCode::kOk);
    EXPECT_EQ(Put("a", "new", {.io = io}).status().code(), code);
    EXPECT_EQ(system().Delete(Url("a"), io).code(), code);
    EXPECT_EQ(system().Open(Url("a"), io).status().code(), code);
    EXPECT_EQ(system().List(root(), io).status().code(), code);
    EXPECT_EQ(file->Read(0, {Writable(text)}, io).code(), code);
  }
  EXPECT_OK(system().CheckWritable(Url("a"), {}));
  EXPECT_OK(system().CheckWritable(Url("b"), {}));
  EXPECT_EQ(Get("a"), "old");
  EXPECT_THAT(*system().List(root(), {}), ElementsAre("a"));
}

std::vector<std::string> Roots() {
  const std::string given = FirstVariable({"PARDEV_TEST_URL"});
  if (!given.empty()) return {given};
  const std::string local = std::filesystem::absolute(::testing::TempDir());
  return {local, "file://" + local, "mem://tests"};
}

INSTANTIATE_TEST_SUITE_P(Roots, ConformanceTest, ::testing::ValuesIn(Roots()));

TEST(ChecksumTest, GivesThePublishedValuesInAnyPieces) {
  const std::string text = "123456789";
  EXPECT_EQ(internal::ExtendCrc32(0, AsBytes(text)), 0xCBF43926);
  for (size_t cut = 0; cut <= text.size(); ++cut) {
    internal::Crc32c first;
    internal::Crc32c second;
    first.Add(AsBytes(text).first(cut));
    second.Add(AsBytes(text).subspan(cut));
    first.Add(second);
    EXPECT_EQ(first.value(), 0xE3069283);
    EXPECT_EQ(first.ToBase64(), "4waSgw==");
  }
  EXPECT_EQ(internal::Crc32c::FromBase64("4waSgw=="), 0xE3069283);
  EXPECT_EQ(internal::Crc32c::FromBase64("4waSgw==-2"), std::nullopt);
}

}  // namespace
}  // namespace pardev::testing
