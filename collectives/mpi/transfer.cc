#include "collectives/mpi/transfer.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "device_thread/fork_guard.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::mpi {
namespace {

constexpr size_t kMostSpareBuffers = 4;

// Moves one piece after another.
class MpiMover final : public distributed::Mover {
 public:
  MpiMover(const Library& library, const Envelope& envelope, const Call& call,
           TransferMemory& memory)
      : mpi_(library), envelope_(envelope), call_(call), memory_(memory) {
    memory.spare.reserve(kMostSpareBuffers);
    if (!memory.spare.empty()) {
      scratch_ = std::move(memory.spare.back());
      memory.spare.pop_back();
    }
    scratch_.Reserve(std::min(call.bytes, memory.piece_bytes));
  }

  ~MpiMover() override {
    if (moving_ != 0) {
      Abandon(std::move(scratch_));
    } else if (memory_.spare.size() < kMostSpareBuffers) {
      memory_.spare.push_back(std::move(scratch_));
    }
  }

  bool finished() const override { return done_ == call_.bytes; }

  absl::StatusOr<bool> Advance() override {
    PARDEV_RETURN_IF_ERROR(status_);
    if (finished()) return false;
    const bool sends = call_.kind == CallKind::kSend;
    if (moving_ != 0) {
      const absl::StatusOr<bool> completed = mpi_.Test(request_);
      status_ = completed.status();
      if (!completed.value_or(false)) return completed;
      if (!sends) std::memcpy(call_.output + done_, scratch_.data(), moving_);
      done_ += moving_;
    }
    moving_ = std::min(call_.bytes - done_, memory_.piece_bytes);
    if (finished()) return true;
    const auto count = static_cast<int>(moving_);
    const auto& [communicator, process, tag] = envelope_;
    if (sends) std::memcpy(scratch_.data(), call_.input + done_, moving_);
    status_ =
        mpi_.Check(sends ? mpi_.isend(scratch_.data(), count, mpi_.byte,
                                      process, tag, communicator, &request_)
                         : mpi_.irecv(scratch_.data(), count, mpi_.byte,
                                      process, tag, communicator, &request_),
                   "starting a transfer");
    PARDEV_RETURN_IF_ERROR(status_);
    return true;
  }

 private:
  const Library& mpi_;
  const Envelope envelope_;
  const Call& call_;
  TransferMemory& memory_;
  Scratch scratch_;
  absl::Status status_;
  size_t done_ = 0;
  size_t moving_ = 0;  // The bytes of the request.
  Handle request_ = 0;
};

}  // namespace

std::unique_ptr<distributed::Mover> CreateMpiMover(const Library& library,
                                                   const Envelope& envelope,
                                                   const Call& call,
                                                   TransferMemory& memory) {
  return std::make_unique<MpiMover>(library, envelope, call, memory);
}

}  // namespace pardev::internal::mpi
