#include "gpu/buffer.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "gpu/launch_counts.h"
#include "gpu/runtime.h"
#include "gpu/stream.h"
#include "gpu/waiting.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::cuda {

// One allocation from CUDA.
struct Block {
  struct User {
    std::shared_ptr<Stream> stream;
    // While the block is cached: the end of this stream's work on it.
    uint64_t fence = 0;
  };

  Block(int ordinal, void* data, size_t size)
      : ordinal(ordinal), data(data), size(size) {}

  const int ordinal;
  void* const data;
  const size_t size;

  std::mutex mutex;
  // The writer, then the streams that have read since.
  absl::InlinedVector<User, 2> users;
  Stream::Position written_at = 0;
  absl::Duration timeout;  // The writer's.
};

namespace {

// How long an allocation waits for the GPUs before it gives up on the cache.
constexpr absl::Duration kReleaseTimeout = absl::Seconds(10);

// No GPU is this large, and rounding up anything smaller cannot overflow.
constexpr size_t kMaxBytes = size_t{1} << 50;

// Eight sizes for each power of two, so that at most an eighth is wasted.
size_t RoundUp(size_t bytes) {
  const size_t step = std::max<size_t>(512, std::bit_floor(bytes) / 8);
  return (bytes + step - 1) / step * step;
}

// The blocks of one GPU.
class Pool {
 public:
  // Pools are never destroyed, so a Buffer may be released at any time.
  static Pool& Of(int ordinal) {
    static std::mutex mutex;
    static auto* const pools = new std::map<int, Pool>;
    thread_local Pool* last = nullptr;
    if (last == nullptr || last->ordinal_ != ordinal) {
      const std::lock_guard lock(mutex);
      last = &pools->try_emplace(ordinal, ordinal).first->second;
    }
    return *last;
  }

  explicit Pool(int ordinal) : ordinal_(ordinal) {}

  absl::StatusOr<Block*> Take(Stream& stream, size_t size) {
    if (Block* block = TakeCached(stream, size)) return block;
    absl::StatusOr<Block*> block = Reserve(size);
    if (!absl::IsResourceExhausted(block.status())) return block;
    // If that fails, there is still no memory, which is the error to report.
    Release(kReleaseTimeout).IgnoreError();
    return Reserve(size);
  }

  void Put(Block* block) {
    for (Block::User& user : block->users) user.fence = user.stream->Fence();
    const std::lock_guard lock(mutex_);
    use_.in_use -= block->size;
    Shelve(block);
  }

  Block* Find(const void* address) {
    const auto* byte = static_cast<const char*>(address);
    const std::lock_guard lock(mutex_);
    auto next = blocks_.upper_bound(byte);
    if (next == blocks_.begin()) return nullptr;
    const auto& [start, block] = *--next;
    return byte < start + block->size ? block.get() : nullptr;
  }

  absl::Status Release(absl::Duration timeout) {
    std::vector<Block*> released;
    {
      const std::lock_guard lock(mutex_);
      for (const auto& [key, shelf] : std::exchange(shelves_, {})) {
        released.insert(released.end(), shelf.begin(), shelf.end());
      }
    }
    if (released.empty()) return absl::OkStatus();
    // cudaFree waits for this GPU and its peers, with no deadline.
    const DeviceScope scope(ordinal_);
    absl::Status status = scope.status();
    const auto free_all = [&] {
      for (Block* block : released) {
        const std::unique_ptr<Block> owned = Forget(block);
        status.Update(Check(cudaFree(owned->data), "freeing GPU memory"));
      }
    };
    if (status.ok() && WhileAllStreamsAreIdle(timeout, free_all)) return status;
    const std::lock_guard lock(mutex_);
    for (Block* block : released) Shelve(block);
    PARDEV_RETURN_IF_ERROR(status);
    return absl::DeadlineExceededError(absl::StrCat(
        "cannot free the cache of gpu:", ordinal_, " while a GPU is busy"));
  }

  MemoryUse use() {
    const std::lock_guard lock(mutex_);
    return use_;
  }

  void set_limit(size_t bytes) {
    const std::lock_guard lock(mutex_);
    limit_ = bytes;
  }

 private:
  // A size, and the one stream that has used the blocks, or 0 for several.
  using ShelfKey = std::pair<size_t, uintptr_t>;

  static uintptr_t Id(const Stream& stream) {
    return reinterpret_cast<uintptr_t>(&stream);
  }

  static bool IsFreeFor(const Block& block, const Stream& stream) {
    return std::ranges::all_of(block.users, [&](const Block::User& user) {
      return user.stream.get() == &stream || user.stream->HasPassed(user.fence);
    });
  }

  void Shelve(Block* block) {
    const bool shared = block->users.size() > 1;
    shelves_[{block->size, shared ? 0 : Id(*block->users[0].stream)}].push_back(
        block);
  }

  // A stream's own blocks are safe in stream order. It takes another's only
  // when that work has ended, so that memory never makes streams wait.
  Block* TakeCached(const Stream& stream, size_t size) {
    const std::lock_guard lock(mutex_);
    const auto take = [&](std::vector<Block*>& shelf, auto place) {
      Block* block = *place;
      shelf.erase(place);
      use_.in_use += size;
      return block;
    };
    const auto own = shelves_.find({size, Id(stream)});
    if (own != shelves_.end() && !own->second.empty()) {
      return take(own->second, own->second.end() - 1);
    }
    auto other = shelves_.lower_bound({size, 0});
    while (other != shelves_.end() && other->first.first == size) {
      std::vector<Block*>& shelf = other->second;
      if (shelf.empty()) {
        other = shelves_.erase(other);
        continue;
      }
      // One stream's blocks become free in order, so the oldest tells.
      const auto end =
          other->first.second == 0 ? shelf.end() : shelf.begin() + 1;
      const auto free = std::find_if(shelf.begin(), end, [&](Block* block) {
        return IsFreeFor(*block, stream);
      });
      if (free != end) return take(shelf, free);
      ++other;
    }
    return nullptr;
  }

  absl::StatusOr<Block*> Reserve(size_t size) {
    const DeviceScope scope(ordinal_);
    PARDEV_RETURN_IF_ERROR(scope.status());
    AwaitPeerLaunches();
    std::unique_lock lock(mutex_);
    const std::string action =
        absl::StrCat("allocating ", size, " bytes on gpu:", ordinal_,
                     ", where ", use_.in_use, " are in use");
    if (use_.reserved + size > limit_) {
      return absl::ResourceExhaustedError(
          absl::StrCat(action, ": the limit is ", limit_));
    }
    use_.reserved += size;
    lock.unlock();
    void* data = nullptr;
    const cudaError_t error = cudaMalloc(&data, size);
    lock.lock();
    if (error != cudaSuccess) {
      use_.reserved -= size;
      return ErrorAsStatus(error, action);
    }
    use_.in_use += size;
    std::unique_ptr<Block>& block = blocks_[static_cast<const char*>(data)];
    block = std::make_unique<Block>(ordinal_, data, size);
    return block.get();
  }

  std::unique_ptr<Block> Forget(const Block* block) {
    const std::lock_guard lock(mutex_);
    use_.reserved -= block->size;
    return std::move(
        blocks_.extract(static_cast<const char*>(block->data)).mapped());
  }

  const int ordinal_;
  std::mutex mutex_;
  std::map<const char*, std::unique_ptr<Block>> blocks_;
  std::map<ShelfKey, std::vector<Block*>> shelves_;
  MemoryUse use_;
  size_t limit_ = std::numeric_limits<size_t>::max();
};

Block* FindBlock(const Stream& stream, const void* address) {
  return address == nullptr ? nullptr
                            : Pool::Of(stream.ordinal()).Find(address);
}

// These four need the block's mutex, once it is shared.
void SetWriter(Block& block, Stream& stream, Stream::Position position) {
  if (block.users.size() != 1 || block.users[0].stream.get() != &stream) {
    block.users = {{stream.shared_from_this()}};
  }
  block.written_at = position;
  block.timeout = ThreadTimeout();
}

absl::Status StatusOf(const Block& block) {
  return block.users[0].stream->StatusAt(block.written_at);
}

absl::Status FollowWriter(Block& block, Stream& stream) {
  for (const Block::User& user : block.users) {
    if (user.stream.get() == &stream) return StatusOf(block);
  }
  absl::Status status =
      stream.WaitFor(*block.users[0].stream, block.written_at);
  // After a failed write the stream has still been ordered, and a caller that
  // cannot report errors may go on to use the memory.
  if (status.ok() || !StatusOf(block).ok()) {
    block.users.push_back({stream.shared_from_this()});
  }
  return status;
}

absl::Status FollowUsers(const Block& block, Stream& stream) {
  for (const Block::User& user : block.users) {
    // What is overwritten may be garbage.
    PARDEV_RETURN_IF_ERROR(stream.WaitFor(*user.stream, /*needed=*/0));
  }
  return absl::OkStatus();
}

absl::Status WriteBlock(Block& block, Stream& stream) {
  const std::lock_guard lock(block.mutex);
  PARDEV_RETURN_IF_ERROR(FollowUsers(block, stream));
  SetWriter(block, stream, stream.position());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Buffer> Buffer::Allocate(Stream& stream, size_t bytes) {
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  Buffer buffer;
  if (bytes == 0) return buffer;
  if (bytes > kMaxBytes) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "cannot allocate ", bytes, " bytes on gpu:", stream.ordinal()));
  }
  PARDEV_ASSIGN_OR_RETURN(
      Block* const block,
      Pool::Of(stream.ordinal()).Take(stream, RoundUp(bytes)));
  SetWriter(*block, stream, stream.position());
  buffer.block_.reset(block);
  buffer.data_ = block->data;
  buffer.size_ = bytes;
  return buffer;
}

absl::Status Buffer::Read(Stream& stream) const {
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  if (block_ == nullptr) return absl::OkStatus();
  const std::lock_guard lock(block_->mutex);
  return FollowWriter(*block_, stream);
}

absl::Status Buffer::Write(Stream& stream) const {
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  return block_ == nullptr ? absl::OkStatus() : WriteBlock(*block_, stream);
}

absl::Status Buffer::Update(Stream& stream) const {
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  if (block_ == nullptr) return absl::OkStatus();
  const std::lock_guard lock(block_->mutex);
  PARDEV_RETURN_IF_ERROR(FollowWriter(*block_, stream));
  PARDEV_RETURN_IF_ERROR(FollowUsers(*block_, stream));
  // In this order, a failure of the old value is either seen or inherited.
  const Stream::Position position = stream.position();
  PARDEV_RETURN_IF_ERROR(StatusOf(*block_));
  SetWriter(*block_, stream, position);
  return absl::OkStatus();
}

absl::Status Buffer::status() const {
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  if (block_ == nullptr) return absl::OkStatus();
  const std::lock_guard lock(block_->mutex);
  return StatusOf(*block_);
}

absl::Duration Buffer::timeout() const {
  if (block_ == nullptr || !CheckNotForked().ok()) return kDefaultTimeout;
  const std::lock_guard lock(block_->mutex);
  return block_->timeout;
}

void Buffer::Recycle::operator()(Block* block) const {
  if (CheckNotForked().ok()) Pool::Of(block->ordinal).Put(block);
}

absl::Status NoteWrite(Stream& stream, const void* address) {
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  Block* const block = FindBlock(stream, address);
  return block == nullptr ? absl::OkStatus() : WriteBlock(*block, stream);
}

absl::Status RecheckInput(const Stream& stream, const void* input) {
  // Otherwise a failure of the input has yet to arrive.
  if (!stream.ever_failed()) return absl::OkStatus();
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  Block* const block = FindBlock(stream, input);
  if (block == nullptr) return absl::OkStatus();
  const std::lock_guard lock(block->mutex);
  return StatusOf(*block);
}

absl::StatusOr<Stream::Position> BeginUse(Stream& stream, const void* input,
                                          const void* output) {
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  if (Block* const block = FindBlock(stream, input)) {
    const std::lock_guard lock(block->mutex);
    PARDEV_RETURN_IF_ERROR(FollowWriter(*block, stream));
  }
  if (Block* const block = FindBlock(stream, output)) {
    const std::lock_guard lock(block->mutex);
    PARDEV_RETURN_IF_ERROR(FollowUsers(*block, stream));
  }
  const Stream::Position position = stream.Advance();
  PARDEV_RETURN_IF_ERROR(RecheckInput(stream, input));
  return position;
}

void CommitUse(Stream& stream, const void* output, Stream::Position position) {
  if (Block* const block = FindBlock(stream, output)) {
    const std::lock_guard lock(block->mutex);
    SetWriter(*block, stream, position);
  }
}

bool IsPooled(int ordinal, const void* address) {
  return CheckNotForked().ok() && Pool::Of(ordinal).Find(address) != nullptr;
}

MemoryUse GetMemoryUse(int ordinal) {
  return CheckNotForked().ok() ? Pool::Of(ordinal).use() : MemoryUse{};
}

void SetMemoryLimit(int ordinal, size_t bytes) {
  if (CheckNotForked().ok()) Pool::Of(ordinal).set_limit(bytes);
}

absl::Status ReleaseCachedMemory(int ordinal, absl::Duration timeout) {
  PARDEV_RETURN_IF_ERROR(CheckNotForked());
  return Pool::Of(ordinal).Release(timeout);
}

}  // namespace pardev::internal::cuda
