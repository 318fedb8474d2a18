#include "collectives/local_processes/staging.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <utility>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "device_thread/notifier.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::local {

namespace {

// A barrier spins so often before it takes the transport's lock.
constexpr int kFirstSpins = 64;

}  // namespace

uint64_t Staging::StepOf(int process) const {
  const ProcessState& state = segment_.state(process);
  return state.moving.Get() == call_ ? state.step.load() : 0;
}

bool Staging::AllHaveCome(int& next) const {
  for (; next < segment_.processes(); ++next) {
    // None can be further ahead than one step.
    if (next != attachment_.index() && StepOf(next) - steps_ > 1) return false;
  }
  return true;
}

absl::Status Staging::CheckMissing(const distributed::Coordinator& coordinator,
                                   int next) const {
  for (int process = next; process < segment_.processes(); ++process) {
    // In this order, since a process may come and then end.
    const bool is_gone = coordinator.transport().StateOf(process) !=
                         distributed::PeerState::kAlive;
    const uint64_t step = StepOf(process);
    if (step > steps_ + 1) return DamageError();
    if (step < steps_ && is_gone) return coordinator.AbsenceError(process);
  }
  return absl::OkStatus();
}

absl::Status Staging::Barrier(distributed::Coordinator& coordinator) {
  ProcessState& own = segment_.state(attachment_.index());
  if (steps_ == 0) {
    own.step.store(0, std::memory_order_release);
    own.moving.Set(call_.first, call_.second);
  }
  own.step.store(++steps_);
  int next = 0;
  if (AllHaveCome(next)) {
    // The last process to come gets here.
    for (int process = 0; process < segment_.processes(); ++process)
      segment_.state(process).doorbell.Ring();
    return absl::OkStatus();
  }
  for (int spins = 0;
       spins < kFirstSpins && coordinator.membership().may_spin(); ++spins) {
    PauseCpu();
    if (AllHaveCome(next)) return absl::OkStatus();
  }
  return coordinator.MoveData([&](distributed::Coordinator::AwaitData await) {
    absl::Status objection;
    PARDEV_RETURN_IF_ERROR(await([&] {
      if (AllHaveCome(next)) return true;
      objection = CheckMissing(coordinator, next);
      return !objection.ok();
    }));
    return objection;
  });
}

absl::Status Staging::AllGather(distributed::Coordinator& coordinator,
                                absl::Span<std::byte> bytes,
                                absl::Span<const int> parts) {
  const int index = attachment_.index();
  const std::byte* const own =
      bytes.data() +
      std::reduce(parts.begin(), parts.begin() + index, size_t{0});
  for (size_t done = 0; std::cmp_less(done, std::ranges::max(parts));
       done += slot_bytes()) {
    const auto size_of = [&](int process) {
      const size_t part = parts[process];
      return done < part ? std::min(part - done, slot_bytes()) : 0;
    };
    const uint64_t piece = BeginPiece();
    if (size_of(index) != 0)
      std::memcpy(Slot(index, piece), own + done, size_of(index));
    PARDEV_RETURN_IF_ERROR(Barrier(coordinator));
    std::byte* part = bytes.data();
    for (int process = 0; process < segment_.processes();
         part += parts[process++]) {
      if (process != index && size_of(process) != 0)
        std::memcpy(part + done, Slot(process, piece), size_of(process));
    }
  }
  return absl::OkStatus();
}

}  // namespace pardev::internal::local
