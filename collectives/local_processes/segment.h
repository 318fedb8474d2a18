// The memory that the processes of a group share. Any of them may stop or die
// at any instruction, and a stray write may damage it. So it holds no lock and
// no pointer, and whoever reads a length or an index from it checks that.

#ifndef PARDEV_COLLECTIVES_LOCAL_PROCESSES_SEGMENT_H_
#define PARDEV_COLLECTIVES_LOCAL_PROCESSES_SEGMENT_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/distributed/message.h"
#include "device_thread/descriptor.h"
#include "device_thread/notifier.h"
#include "device_thread/prefetch.h"

namespace pardev::internal::local {

// Lets a process sleep until another has news for it. The news must be written,
// and looked for after Arm, with sequential consistency.
class Doorbell {
 public:
  uint32_t Arm() { return word_.fetch_or(kArmed) | kArmed; }
  // Blocks for `timeout` at most, unless it has been rung since Arm gave
  // `alarm`.
  void Sleep(uint32_t alarm, absl::Duration timeout);
  void Ring() {
    if ((word_.load() & kArmed) != 0) Wake();
  }

 private:
  static constexpr uint32_t kArmed = 1;

  void Wake();

  std::atomic<uint32_t> word_;  // The rest counts the wake-ups.
};

// Names a vote. Its owner changes it so that a reader never sees a later one
// than is true.
struct VoteMark {
  void Set(uint64_t new_round, uint64_t new_number) {
    if (round.load(std::memory_order_relaxed) != new_round) {
      number.store(0, std::memory_order_release);
      round.store(new_round, std::memory_order_release);
    }
    number.store(new_number, std::memory_order_release);
  }

  std::pair<uint64_t, uint64_t> Get() const {
    return {round.load(), number.load()};
  }

  std::atomic<uint64_t> round;
  std::atomic<uint64_t> number;
};

// What one process shows the others. All of it starts as zero.
struct ProcessState {
  // A robust futex: the id of a thread of the process, which the kernel marks
  // when it dies.
  alignas(kCacheAlignment) std::atomic<uint32_t> life;
  std::atomic<uint32_t> closed;
  std::atomic<uint32_t> cpu;      // Where it last ran, from 1.
  std::atomic<uint32_t> senders;  // How many processes have sent it a message.
  // The last round in which it knew some process to be out of reach.
  std::atomic<uint64_t> suspected_in;

  alignas(kCacheAlignment) Doorbell doorbell;

  alignas(kCacheAlignment) VoteMark agreed;

  // It has come to barrier `step` in the data of this call.
  alignas(kCacheAlignment) VoteMark moving;
  std::atomic<uint64_t> step;
};

// Messages from one process to another.
struct Ring {
  static constexpr uint64_t kCells = 16;

  // Packed, so that the vote on a small call is one cache line.
  struct alignas(kCacheAlignment) Cell {
    std::atomic<uint64_t> stamp;  // A Stamp of links.cc, written last.
    uint64_t round;
    uint64_t number;
    int32_t value;
    uint16_t from;
    uint16_t to;
    std::byte body[distributed::Message::kMaxBodyBytes];
  };

  Cell cells[kCells];
  alignas(kCacheAlignment) std::atomic<uint64_t> taken;
};

// A mapping of that memory. A page is allocated when it is first used.
class Segment {
 public:
  // Each process has so many slots for collectives, and buffers for transfers.
  static constexpr int kSlots = 4;
  static constexpr int kBuffers = 8;
  static constexpr size_t kBufferBytes = 128 << 10;

  struct Layout {
    // For that many processes, which have `ranks` in all, and at most
    // `most_local_ranks` each.
    static Layout For(int processes, int ranks, int most_local_ranks);

    int processes;
    size_t slot_bytes;
  };

  // A sealed file in memory, with no name in any file system.
  static absl::StatusOr<Descriptor> CreateFile(const Layout& layout);

  // Refuses a file that has another size, or could shrink.
  static absl::StatusOr<std::unique_ptr<Segment>> Map(const Descriptor& file,
                                                      const Layout& layout);

  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  int processes() const { return layout_.processes; }
  size_t slot_bytes() const { return layout_.slot_bytes; }

  ProcessState& state(int process) const {
    return At<ProcessState>(0)[process];
  }
  // Whether `from` has used its ring to `to`, and so needs polling.
  std::atomic<uint8_t>& is_linked(int from, int to) const {
    return At<std::atomic<uint8_t>>(offsets_.links)[(to * processes()) + from];
  }
  Ring& ring(int from, int to) const {
    return At<Ring>(offsets_.rings)[(to * processes()) + from];
  }
  std::byte* slot(int process, int index) const {
    return base_ + offsets_.slots +
           (((process * kSlots) + index) * slot_bytes());
  }
  std::byte* buffer(int process, int index) const {
    return base_ + offsets_.buffers +
           (((process * kBuffers) + index) * kBufferBytes);
  }

 private:
  struct Offsets {
    explicit Offsets(const Layout& layout);

    size_t links;
    size_t rings;
    size_t slots;
    size_t buffers;
    size_t end;
  };

  explicit Segment(const Layout& layout) : layout_(layout), offsets_(layout) {}

  template <typename T>
  T* At(size_t offset) const {
    return reinterpret_cast<T*>(base_ + offset);
  }

  const Layout layout_;
  const Offsets offsets_;
  std::byte* base_ = nullptr;
};

// For the only reader of some memory, once it is done: spoils each cache line
// by a write. Whoever fills it next then need not end a sharing of the lines,
// which on an EPYC takes 4 to 30 times as long as the copy itself.
inline void ReleaseLines(std::byte* memory, size_t bytes) {
  for (size_t offset = 0; offset < bytes; offset += kCacheLine)
    memory[offset] = std::byte{0};
}

// For whatever cannot be right in the segment.
absl::Status DamageError();

}  // namespace pardev::internal::local

#endif  // PARDEV_COLLECTIVES_LOCAL_PROCESSES_SEGMENT_H_
