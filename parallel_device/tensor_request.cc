// TensorRequest, and the calls of Replica that make one.

#include "pardev/parallel_device/tensor_request.h"

#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "device_thread/errors.h"
#include "parallel_device/operands.h"
#include "pardev/collectives/communicator.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/replica.h"

namespace pardev {

struct TensorRequest::Dropped {
  std::mutex mutex;
  std::vector<std::unique_ptr<State>> calls;
};

struct TensorRequest::State {
  // Calls `start(state, communicator)`. Any failure fails the execution.
  template <typename Start>
  static TensorRequest Begin(Replica& replica, Start start) {
    auto state = std::make_unique<State>();
    if (replica.dropped_ == nullptr)
      replica.dropped_ = std::make_shared<Dropped>();
    state->if_dropped = replica.dropped_;
    const absl::Status status = internal::CatchExceptions([&] {
      PARDEV_ASSIGN_OR_RETURN(Communicator* const peers,
                              replica.communicator());
      return start(*state, *peers);
    });
    if (!status.ok()) {
      replica.Fail(status);
      state->results = status;
    }
    return TensorRequest(std::move(state));
  }

  absl::StatusOr<Tensors> results = Tensors();
  std::optional<internal::Operands> operands;  // Of a transfer.
  bool receives = false;
  std::weak_ptr<Dropped> if_dropped;
  std::optional<Request> request;  // Last, so that it ends first.
};

TensorRequest::TensorRequest(std::unique_ptr<State> state)
    : state_(std::move(state)) {}
TensorRequest::TensorRequest(TensorRequest&& other) noexcept = default;
TensorRequest& TensorRequest::operator=(TensorRequest&& other) noexcept {
  TensorRequest taken = std::move(other);
  state_.swap(taken.state_);
  return *this;
}

TensorRequest::~TensorRequest() {
  // Without the memory to keep it, it is cancelled now.
  internal::CatchExceptions([&] {
    if (WaitFor(absl::ZeroDuration())) return absl::OkStatus();
    if (const std::shared_ptr<Dropped> dropped = state_->if_dropped.lock()) {
      const std::scoped_lock lock(dropped->mutex);
      dropped->calls.push_back(std::move(state_));
    }
    return absl::OkStatus();
  }).IgnoreError();
}

void Replica::CancelDropped() {
  if (dropped_ != nullptr) {
    const std::scoped_lock lock(dropped_->mutex);
    for (const auto& call : dropped_->calls) call->request->Cancel();
  }
  for (const std::unique_ptr<Replica>& member : subgroups_)
    member->CancelDropped();
}

absl::StatusOr<Tensors> TensorRequest::Wait() {
  if (state_ == nullptr) {
    return absl::FailedPreconditionError("the request has been moved from");
  }
  if (state_->request) PARDEV_RETURN_IF_ERROR(state_->request->Wait());
  if (state_->receives) {
    PARDEV_ASSIGN_OR_RETURN(Tensor received, state_->operands->TakeResult());
    state_->results = Tensors{std::move(received)};
    state_->receives = false;
  }
  return state_->results;
}

bool TensorRequest::WaitFor(absl::Duration duration) const {
  return state_ == nullptr || !state_->request ||
         state_->request->WaitFor(duration);
}

void TensorRequest::Cancel() const {
  if (state_ != nullptr && state_->request) state_->request->Cancel();
}

int TensorRequest::source() const {
  return state_ != nullptr && state_->request ? state_->request->source()
                                              : kAnySource;
}

TensorRequest Replica::Start(
    absl::AnyInvocable<absl::StatusOr<Tensors>(Replica&)> work) {
  return TensorRequest::State::Begin(*this, [&](TensorRequest::State& state,
                                                Communicator& peers) {
    if (work == nullptr) return absl::InvalidArgumentError("the work is empty");
    state.if_dropped.reset();
    auto run = [this, &state, work = std::move(work)](Communicator&) mutable {
      state.results = work(*this);
      return state.results.status();
    };
    const DeviceTraits& traits = device().traits();
    if (!traits.runs_on_any_thread || traits.cuda_device) return run(peers);
    state.request = peers.Start(std::move(run));
    return absl::OkStatus();
  });
}

TensorRequest Replica::StartAllReduce(const Tensor& input,
                                      Reduction reduction) {
  TensorRequest request =
      Start([input, reduction](Replica& self) -> absl::StatusOr<Tensors> {
        PARDEV_ASSIGN_OR_RETURN(Tensor result,
                                self.AllReduce(input, reduction));
        return Tensors{std::move(result)};
      });
  request.state_->if_dropped = dropped_;
  return request;
}

TensorRequest Replica::StartSend(const Tensor& input, int to, int tag) {
  return TensorRequest::State::Begin(
      *this, [&](TensorRequest::State& state, Communicator& peers) {
        internal::Operands& x = state.operands.emplace(*this, peers);
        PARDEV_RETURN_IF_ERROR(x.SetInput(input));
        state.request = peers.StartSend(x.input(), x.spec(), to, tag);
        return absl::OkStatus();
      });
}

TensorRequest Replica::StartReceive(const TensorSpec& spec, int from, int tag) {
  return TensorRequest::State::Begin(
      *this, [&](TensorRequest::State& state, Communicator& peers) {
    PARDEV_ASSIGN_OR_RETURN(void* const output, state.operands.emplace(*this, peers).AllocateOutput(spec));
        state.request = peers.StartReceive(output, spec, from, tag);
        state.receives = true;
        return absl::OkStatus();
      });
}

}  // namespace pardev
