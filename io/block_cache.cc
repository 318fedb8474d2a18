#include "pardev/io/block_cache.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "device_thread/errors.h"
#include "device_thread/interruptible_wait.h"
#include "io/buffers.h"
#include "io/per_process.h"
#include "io/transfer.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/io/file_system.h"

namespace pardev {
namespace {

using Block = std::shared_ptr<const std::vector<std::byte>>;

// Thread-safe.
class BlockTable {
 public:
  absl::StatusOr<Block> Get(const std::string& url, const FileReader& file,
                            uint64_t offset, const BlockCacheOptions& options,
                            const IoOptions& io) {
    const Key key = {url, file.info().version, offset};
    std::unique_lock lock(mutex_);
    for (auto found = entries_.find(key); found != entries_.end();
         found = entries_.find(key)) {
      Entry& entry = found->second;
      if (entry.block == nullptr) {
        // If that fetch fails, perhaps by its own deadline, this one is next.
        fetched_.wait_for(lock, ToChronoNanoseconds(internal::kWaitSlice));
        PARDEV_RETURN_IF_ERROR(io.Check());
      } else if (absl::FromChrono(Clock::now() - entry.time) >
                 options.max_age) {
        Erase(found);
      } else {
        by_use_.splice(by_use_.end(), by_use_, entry.place);
        return entry.block;
      }
    }
    const auto mine = entries_.emplace(key, Entry()).first;
    lock.unlock();
    absl::StatusOr<Block> block =
        internal::CatchExceptions([&]() -> absl::StatusOr<Block> {
          auto bytes = std::make_shared<std::vector<std::byte>>(
              std::min(options.block_bytes, file.info().size - offset));
          PARDEV_RETURN_IF_ERROR(
              file.Read(offset, {absl::MakeSpan(*bytes)}, io));
          return Block(std::move(bytes));
        });
    lock.lock();
    fetched_.notify_all();
    if (!block.ok()) {
      entries_.erase(mine);
      return block;
    }
    mine->second = {*block, Clock::now(),
                    by_use_.insert(by_use_.end(), &mine->first)};
    bytes_ += (*block)->size();
    while (bytes_ > options.max_bytes) Erase(entries_.find(*by_use_.front()));
    return block;
  }

  // Drops the file's blocks, apart from those of `kept_version`.
  void Drop(const std::string& url, const std::string& kept_version = "") {
    const std::scoped_lock lock(mutex_);
    auto next = entries_.lower_bound({url, "", 0});
    while (next != entries_.end() && std::get<0>(next->first) == url) {
      const auto entry = next++;
      if (entry->second.block && std::get<1>(entry->first) != kept_version) {
        Erase(entry);
      }
    }
  }

 private:
  using Clock = std::chrono::steady_clock;
  // The URL, the version and the offset.
  using Key = std::tuple<std::string, std::string, uint64_t>;
  struct Entry {
    Block block;  // Null while it is fetched; only its fetcher erases it then.
    Clock::time_point time;
    std::list<const Key*>::iterator place;
  };

  void Erase(std::map<Key, Entry>::iterator entry) {
    bytes_ -= entry->second.block->size();
    by_use_.erase(entry->second.place);
    entries_.erase(entry);
  }

  std::mutex mutex_;
  std::condition_variable fetched_;
  std::map<Key, Entry> entries_;
  std::list<const Key*> by_use_;  // The least recently used is first.
  size_t bytes_ = 0;
};

struct Cache {
  BlockCacheOptions options;
  internal::PerProcess<BlockTable> table;
};

class CachedReader final : public FileReader {
 public:
  CachedReader(std::shared_ptr<Cache> cache, std::string url,
               std::unique_ptr<FileReader> base)
      : cache_(std::move(cache)),
        url_(std::move(url)),
        base_(std::move(base)) {}

  const FileInfo& info() const override { return base_->info(); }

  absl::Status Read(uint64_t offset, ReadBuffers buffers,
                    const IoOptions& io) const override {
    const BlockCacheOptions& options = cache_->options;
    const uint64_t count = internal::TotalSize(buffers);
    if (count >= std::min(options.block_bytes, options.max_bytes)) {
      return base_->Read(offset, buffers, io);
    }
    PARDEV_RETURN_IF_ERROR(io.Check());
    PARDEV_RETURN_IF_ERROR(internal::CheckRange(info(), offset, buffers));
    internal::BufferCursor cursor(buffers);
    for (const uint64_t end = offset + count; offset < end;) {
      const uint64_t skipped = offset % options.block_bytes;
      PARDEV_ASSIGN_OR_RETURN(
          const Block block,
          cache_->table.Get().Get(url_, *base_, offset - skipped, options, io));
      const auto bytes =
          absl::MakeConstSpan(*block).subspan(skipped, end - offset);
      if (bytes.empty()) return internal::ChangedWhileReadError();
      cursor.Fill(bytes);
      offset += bytes.size();
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::shared_ptr<const std::byte>> Map(
      const IoOptions& io) const override {
    return base_->Map(io);
  }

  void DropCache() const override {
    cache_->table.Get().Drop(url_);
    base_->DropCache();
  }

 private:
  std::shared_ptr<Cache> cache_;
  std::string url_;
  std::unique_ptr<FileReader> base_;
};

class CachedFileSystem final : public FileSystem {
 public:
  CachedFileSystem(std::shared_ptr<FileSystem> base,
                   const BlockCacheOptions& options)
      : base_(std::move(base)) {
    cache_->options = options;
  }

  absl::StatusOr<std::unique_ptr<FileReader>> Open(
      const std::string& url, const IoOptions& io) override {
    absl::StatusOr<std::unique_ptr<FileReader>> file = base_->Open(url, io);
    cache_->table.Get().Drop(url, file.ok() ? (*file)->info().version : "");
    if (!file.ok()) return file;
    return std::make_unique<CachedReader>(cache_, url, *std::move(file));
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& url,
                                                const IoOptions& io) override {
    return base_->List(url, io);
  }

  absl::Status Delete(const std::string& url, const IoOptions& io) override {
    cache_->table.Get().Drop(url);
    return base_->Delete(url, io);
  }

  absl::StatusOr<std::string> Write(const std::string& url,
                                    WriteBuffers contents,
                                    const WriteOptions& options) override {
    cache_->table.Get().Drop(url);
    return base_->Write(url, contents, options);
  }

  absl::Status CheckWritable(const std::string& url,
                             const IoOptions& io) override {
    return base_->CheckWritable(url, io);
  }

 private:
  std::shared_ptr<FileSystem> base_;
  std::shared_ptr<Cache> cache_ = std::make_shared<Cache>();
};

}  // namespace

std::shared_ptr<FileSystem> WithBlockCache(std::shared_ptr<FileSystem> base,
                                           const BlockCacheOptions& options) {
  return std::make_shared<CachedFileSystem>(std::move(base), options);
}

}  // namespace pardev
