#ifndef PARDEV_COLLECTIVES_LOCAL_PROCESSES_STAGING_H_
#define PARDEV_COLLECTIVES_LOCAL_PROCESSES_STAGING_H_

#include <cstddef>
#include <cstdint>
#include <utility>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/local_processes/attachment.h"
#include "collectives/local_processes/segment.h"

namespace pardev::internal::local {

// The slots through which the data of an agreed call moves, piece by piece, and
// the barrier between its steps. For the one thread that moves it.
//
// All processes take the same steps. Three slots take turns, so that all
// can read a piece while the next two are written. No barrier ends a call: the
// next one's vote shows that all are done, even a process that was left behind.
class Staging {
 public:
  explicit Staging(const Attachment& attachment)
      : attachment_(attachment), segment_(attachment.segment()) {}

  void BeginCall(uint64_t round, uint64_t number) {
    call_ = {round, number};
    steps_ = pieces_ = 0;
  }

  size_t slot_bytes() const { return segment_.slot_bytes(); }
  uint64_t BeginPiece() { return pieces_++; }
  std::byte* Slot(int process, uint64_t piece) const {
    return segment_.slot(process, static_cast<int>(piece % kTurns));
  }
  // One more, which takes no turn. Once in a call, the processes may share it
  // out as they like.
  std::byte* SpareSlot(int process) const {
    return segment_.slot(process, kTurns);
  }

  // Blocks until every process has come to it, as Coordinator::MoveData does.
  absl::Status Barrier(distributed::Coordinator& coordinator);

  // Transport::AllGather.
  absl::Status AllGather(distributed::Coordinator& coordinator,
                         absl::Span<std::byte> bytes,
                         absl::Span<const int> parts);

 private:
  static constexpr int kTurns = Segment::kSlots - 1;

  // 0 if it has not come to this call's data.
  uint64_t StepOf(int process) const;
  // Moves `next` past the processes that have come.
  bool AllHaveCome(int& next) const;
  absl::Status CheckMissing(const distributed::Coordinator& coordinator,
                            int next) const;

  const Attachment& attachment_;
  const Segment& segment_;
  std::pair<uint64_t, uint64_t> call_;
  uint64_t steps_ = 0;
  uint64_t pieces_ = 0;
};

}  // namespace pardev::internal::local

#endif  // PARDEV_COLLECTIVES_LOCAL_PROCESSES_STAGING_H_
