#include "collectives/mpi/transfer.h"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "collectives/call.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/distributed/matcher.h"
#include "collectives/mpi/data_channel.h"
#include "collectives/mpi/library.h"
#include "device_thread/fork_guard.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::mpi {
namespace {

// Moves the data of a send or a receive, one piece after another.
class Leg {
 public:
  Leg(const Coordinator& coordinator, const Call* call, Scratch& scratch)
      : coordinator_(coordinator),
        call_(call),
        scratch_(scratch),
        piece_(PieceBytes(coordinator.membership())),
        finished_(call == nullptr) {
    if (call != nullptr) scratch.Reserve(std::min(call->bytes, piece_));
  }
  Leg(const Leg&) = delete;
  Leg& operator=(const Leg&) = delete;

  ~Leg() {
    if (moving_ != 0) Abandon(std::exchange(scratch_, {}));
  }

  bool finished() const { return finished_; }

  // Whether it got any further.
  absl::StatusOr<bool> Advance(const distributed::TransferSide& side,
                               Handle communicator) {
    if (finished_ || !side.matched) return false;
    const Library& mpi = MpiTransport::Of(coordinator_).library();
    const bool sends = call_->kind == CallKind::kSend;
    if (moving_ != 0) {
      PARDEV_ASSIGN_OR_RETURN(const bool completed, mpi.Test(request_));
      if (!completed) return false;
      if (!sends) std::memcpy(call_->output + done_, scratch_.data(), moving_);
      done_ += moving_;
    }
    moving_ = std::min(call_->bytes - done_, piece_);
    finished_ = moving_ == 0;
    if (finished_) return true;

    const int process = coordinator_.membership().ProcessOf(call_->peer);
    const auto count = static_cast<int>(moving_);
    if (sends) std::memcpy(scratch_.data(), call_->input + done_, moving_);
    const int result =
        sends ? mpi.isend(scratch_.data(), count, mpi.byte, process, side.tag,
                          communicator, &request_)
              : mpi.irecv(scratch_.data(), count, mpi.byte, process, side.tag,
                          communicator, &request_);
    PARDEV_RETURN_IF_ERROR(mpi.Check(result, "starting a transfer"));
    return true;
  }

 private:
  const Coordinator& coordinator_;
  const Call* const call_;
  Scratch& scratch_;
  const size_t piece_;
  bool finished_;
  size_t done_ = 0;
  size_t moving_ = 0;  // The bytes of the request.
  Handle request_ = 0;
};

}  // namespace

absl::Status Transfer(Coordinator& coordinator, int rank, const Call* send,
                      const Call* receive, TransferScratch& scratch) {
  Leg outgoing(coordinator, send, scratch.outgoing);
  Leg incoming(coordinator, receive, scratch.incoming);
  const Handle channel = MpiTransport::Of(coordinator).communicator();
  return coordinator.Transfer(
      rank, send, receive,
      [&](const distributed::TransferSides& sides)
          -> absl::StatusOr<Coordinator::Step> {
        PARDEV_ASSIGN_OR_RETURN(const bool received,
                                incoming.Advance(sides.receive, channel));
        PARDEV_ASSIGN_OR_RETURN(const bool sent,
                                outgoing.Advance(sides.send, channel));
        if (incoming.finished() && outgoing.finished())
          return Coordinator::Step::kDone;
        return received || sent ? Coordinator::Step::kMoved
                                : Coordinator::Step::kWaiting;
      });
}

}  // namespace pardev::internal::mpi
