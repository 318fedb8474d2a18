// The arrive-or-cancel protocol. tests/protocol/ holds a model of it.

#ifndef PARDEV_COLLECTIVES_RENDEZVOUS_H_
#define PARDEV_COLLECTIVES_RENDEZVOUS_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "collectives/call.h"
#include "device_thread/notifier.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"
#include "pardev/collectives/tensor_spec.h"

namespace pardev::internal {

// Where ranks post their calls, numbered from 1. Nothing here waits.
//
// A rank arrives by a compare-and-swap on its own slot, and Close marks every
// slot so that no later swap succeeds. Each rank therefore either arrives or
// never will, and all ranks come to the same decision: a call goes ahead
// exactly if everyone arrived. Only then may a rank read its peers' slots.
//
// Odd and even calls use different slots. A rank that posts call n + 2 has seen
// everyone arrive at n + 1, so nobody still reads its slot for n.
class Rendezvous {
 public:
  // What a back end may post beside the signature: pointers, or small data.
  static constexpr size_t kPayloadBytes = 2048;

  enum class SlotState : uint8_t { kArrived, kExpected, kClosed };

  explicit Rendezvous(int size) : ranks_(size) {}

  // Writes the signature, and returns the 8-byte aligned place for the payload.
  // Allocates only for details.
  std::byte* Post(int rank, uint64_t number, const Signature& signature);

  // Publishes what was posted, or returns false if Close came first. A rank had
  // better not read its slot afterwards: a peer's read moves it to that cache.
  bool Arrive(int rank, uint64_t number) {
    uint64_t previous = number > 2 ? (number - 2) << 1 : 0;
    return SlotOf(rank, number)
        .state.compare_exchange_strong(previous, number << 1);
  }

  // A hint that `rank` will post call `number`, on about `bytes` of data.
  void PrefetchSlot(int rank, uint64_t number, size_t bytes) const;

  SlotState StateOf(int rank, uint64_t number) const {
    const uint64_t state = SlotOf(rank, number).state.load();
    if (state >> 1 == number) return SlotState::kArrived;
    return (state & kClosedBit) != 0 ? SlotState::kClosed
                                     : SlotState::kExpected;
  }

  // From any thread.
  void Close();

  // What a rank posted.
  Signature SignatureOf(int rank, uint64_t number) const;
  const std::byte* PayloadOf(int rank, uint64_t number) const;

  // Whether `rank` posted the header and shape of `signature`.
  bool HasPosted(int rank, uint64_t number, const Signature& signature) const;

 private:
  static constexpr uint64_t kClosedBit = 1;

  struct Header {
    static Header Of(const Signature& signature) {
      return {signature.kind, signature.dtype, signature.reduction,
              static_cast<uint8_t>(signature.shape.size()), signature.peer};
    }
    bool operator==(const Header&) const = default;

    CallKind kind;
    DType dtype;
    Reduction reduction;
    uint8_t dimensions;
    int32_t peer;
  };

  // Packed, so that a small call reaches its peers as one cache line.
  struct alignas(kCacheAlignment) Slot {
    size_t SignatureWords() const {
      return header.dimensions + (Gathers(header.kind) ? 2 : 0);
    }

    std::atomic<uint64_t> state = 0;  // The call's number << 1 | kClosedBit.
    Header header = {};
    // The shape, a gather's first and total rows, and the payload.
    int64_t words[kMaxRank + 2 + (kPayloadBytes / sizeof(int64_t))] = {};
    std::vector<int64_t> details;
  };

  struct RankSlots {
    Slot slots[2];
  };

  Slot& SlotOf(int rank, uint64_t number) {
    return ranks_[rank].slots[number & 1];
  }
  const Slot& SlotOf(int rank, uint64_t number) const {
    return ranks_[rank].slots[number & 1];
  }

  std::vector<RankSlots> ranks_;
};

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_RENDEZVOUS_H_
