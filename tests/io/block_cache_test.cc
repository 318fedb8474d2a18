#include "pardev/io/block_cache.h"

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "gtest/gtest.h"
#include "io/buffers.h"
#include "pardev/io/file_system.h"
#include "tests/io/bytes.h"
#include "tests/support/status_matchers.h"

namespace pardev::testing {
namespace {

// Every file has 95 bytes, which follow from its version.
struct CountingFiles final : FileSystem {
  struct Reader final : FileReader {
    const FileInfo& info() const override { return about; }
    absl::Status Read(uint64_t offset, ReadBuffers buffers,
                      const IoOptions& /*io*/) const override {
      ++files->reads;
      internal::BufferCursor(buffers).Fill(
          internal::AsBytes(RandomText(95, about.version[0])).subspan(offset));
      return files->on_read();
    }

    CountingFiles* files = nullptr;
    FileInfo about;
  };

  absl::StatusOr<std::unique_ptr<FileReader>> Open(const std::string&,
                                                   const IoOptions&) override {
    auto reader = std::make_unique<Reader>();
    reader->files = this;
    reader->about = {95, version};
    return reader;
  }
  absl::StatusOr<std::vector<std::string>> List(const std::string&,
                                                const IoOptions&) override {
    return absl::UnimplementedError("");
  }
  absl::Status Delete(const std::string&, const IoOptions&) override {
    return absl::UnimplementedError("");
  }
  absl::StatusOr<std::string> Write(const std::string&, WriteBuffers,
                                    const WriteOptions&) override {
    return absl::UnimplementedError("");
  }

  std::string version = "1";
  std::atomic<int> reads = 0;
  std::function<absl::Status()> on_read = absl::OkStatus;
};

class BlockCacheTest : public ::testing::Test {
 protected:
  CountingFiles& base() { return *base_; }

  void SetMaxAge(absl::Duration age) {
    cached_ = WithBlockCache(base_, {10, 30, age});
  }

  absl::Status Read(size_t offset, size_t size = 1, const char* url = "a",
                    const IoOptions& io = {}) {
    const auto file = *cached_->Open(url, {});
    std::string text(size, '\0');
    absl::Status status = file->Read(offset, {Writable(text)}, io);
    if (status.ok()) {
      EXPECT_EQ(text, RandomText(95, base_->version[0]).substr(offset, size));
    }
    return status;
  }

  // How many reads of the base that takes.
  int Fetches(size_t offset, size_t size = 1, const char* url = "a") {
    const int before = base_->reads;
    EXPECT_OK(Read(offset, size, url));
    return base_->reads - before;
  }

 private:
  std::shared_ptr<CountingFiles> base_ = std::make_shared<CountingFiles>();
  std::shared_ptr<FileSystem> cached_ = WithBlockCache(base_, {10, 30});
};

TEST_F(BlockCacheTest, KeepsTheMostRecentlyUsedBlocks) {
  EXPECT_EQ(Fetches(8, 4), 2);
  EXPECT_EQ(Fetches(25), 1);
  EXPECT_EQ(Fetches(0, 9), 0);
  EXPECT_EQ(Fetches(92, 3), 1);  // This pushes out the block at 10.
  EXPECT_EQ(Fetches(0) + Fetches(20) + Fetches(90), 0);
  EXPECT_EQ(Fetches(10), 1);
  EXPECT_EQ(Fetches(10, 1, "b"), 1);
}

TEST_F(BlockCacheTest, ALargeReadBypassesIt) {
  EXPECT_EQ(Fetches(0), 1);
  EXPECT_EQ(Fetches(5, 90), 1);
  EXPECT_EQ(Fetches(0), 0);
  EXPECT_EQ(Fetches(90), 1);
}

TEST_F(BlockCacheTest, FetchesAnOldBlockAgain) {
  SetMaxAge(absl::Milliseconds(1));
  EXPECT_EQ(Fetches(0), 1);
  absl::SleepFor(absl::Milliseconds(2));
  EXPECT_EQ(Fetches(0), 1);
}

TEST_F(BlockCacheTest, DropsAFilesBlocksWhenItsVersionChanges) {
  EXPECT_EQ(Fetches(0) + Fetches(0, 1, "b"), 2);
  base().version = "2";
  EXPECT_EQ(Fetches(0), 1);
  base().version = "1";
  EXPECT_EQ(Fetches(0), 1);
  EXPECT_EQ(Fetches(0, 1, "b"), 0);
}

TEST_F(BlockCacheTest, ReadersShareAFetchButNotItsFailureOrItsDeadline) {
  std::atomic<bool> released = false;
  base().on_read = [&] {
    const bool is_first = base().reads == 1;
    released.wait(false);
    return is_first ? absl::CancelledError("") : absl::OkStatus();
  };
  {
    std::vector<std::jthread> readers;
    readers.emplace_back([&] { EXPECT_ERROR(Read(0), kCancelled); });
    while (base().reads == 0) std::this_thread::yield();
    for (int i = 0; i < 4; ++i) {
      readers.emplace_back([&, i] { EXPECT_OK(Read(i)); });
    }
    EXPECT_ERROR(Read(0, 1, "a", {absl::Now() + absl::Milliseconds(30)}),
                 kDeadlineExceeded);
    released = true;
    released.notify_all();
  }
  EXPECT_EQ(base().reads, 2);
}

}  // namespace
}  // namespace pardev::testing
