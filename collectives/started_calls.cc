#include "collectives/started_calls.h"

#include <memory>
#include <mutex>
#include <stop_token>
#include <utility>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "collectives/endpoint.h"
#include "collectives/local_group.h"
#include "collectives/remote_peers.h"
#include "device_thread/errors.h"
#include "pardev/collectives/request.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev {
namespace internal {
namespace {

// Whose queue the calling thread serves.
thread_local const StartedCalls* served_queue = nullptr;

}  // namespace

RequestState::RequestState(LocalGroup& group)
    : group_(group.weak_from_this()) {}

RequestState::RequestState(Endpoint& endpoint, const Call& call)
    : group_(endpoint.group().weak_from_this()),
      endpoint_(&endpoint),
      shape_(call.shape.begin(), call.shape.end()),
      call_(call),
      transfer_{&call_, endpoint.rank(), /*blocking=*/false} {
  call_.shape = shape_;
}

void RequestState::Complete(const absl::Status& status) {
  status_ = status;
  finished_.store(true);
  on_finished_.NotifyAll();
}

absl::Status RequestState::Wait() {
  if (finished()) return status_;
  PARDEV_RETURN_IF_ERROR(fork_guard_.Check());
  if (endpoint_ == nullptr) {
    on_finished_.Wait([&] { return finished(); });
  } else if (const std::scoped_lock lock(waiting_); !finished()) {
    Complete(endpoint_->Finish({&transfer_}));
  }
  return status_;
}

bool RequestState::WaitFor(absl::Duration duration) {
  if (finished() || fork_guard_.forked()) return true;
  if (endpoint_ != nullptr) {
    if (const std::unique_lock lock(waiting_, std::try_to_lock); lock) {
      // After a failure, the buffer is in use until the transfer has been
      // withdrawn.
      if (!finished() && endpoint_->WaitFor(transfer_, duration))
        Complete(endpoint_->Finish({&transfer_}));
      return finished();
    }
  }
  return on_finished_.Wait([&] { return finished(); }, duration);
}

void RequestState::Cancel() {
  if (finished() || transfer_.state == PendingTransfer::State::kDone) return;
  if (const std::shared_ptr<LocalGroup> group = group_.lock()) {
    group
        ->Abort(CatchExceptions([] {
          return absl::CancelledError(
              "a started call was cancelled, or dropped unfinished");
        }))
        .IgnoreError();
  }
}

void StartedCalls::Destroy(std::unique_ptr<StartedCalls>& calls) {
  if (calls == nullptr) return;
  if (calls->fork_guard_.forked()) {
    Abandon(std::move(calls));
    return;
  }
  {
    const std::scoped_lock lock(calls->mutex_);
    for (const auto& request : calls->requests_) request->Cancel();
  }
  calls->FinishAll();
  calls = nullptr;  // Only now, since queued calls read it.
}

void StartedCalls::Keep(std::shared_ptr<RequestState> request) {
  const std::scoped_lock lock(mutex_);
  if (requests_.size() == requests_.capacity()) {
    std::erase_if(requests_, [](const auto& old) { return old->finished(); });
    requests_.reserve(2 * requests_.size());
  }
  requests_.push_back(std::move(request));
}

std::shared_ptr<RequestState> StartedCalls::Queue(
    absl::AnyInvocable<absl::Status()> work) {
  LocalGroup& group = endpoint_.group();
  auto request = std::make_shared<RequestState>(group);
  const absl::Status queued = CatchExceptions([&] {
    PARDEV_RETURN_IF_ERROR(group.status());
    if (queue_ == nullptr) {
      PARDEV_ASSIGN_OR_RETURN(queue_,
                              DeviceThread::Create({.name = "pardev:calls"}));
    }
    Keep(request);
    return queue_->StartExecute(
        [this, &group, request,
         work = std::move(work)](const std::stop_token&) mutable {
          served_queue = this;
          absl::Status status = group.status();
          if (status.ok()) status = CatchExceptions(work);
          work = nullptr;
          request->Complete(status.ok() ? status : group.Abort(status));
          return absl::OkStatus();
        },
        absl::InfiniteDuration());  // Each call before it has a timeout.
  });
  if (!queued.ok()) request->Complete(group.Abort(queued));
  return request;
}

std::shared_ptr<RequestState> StartedCalls::StartTransfer(const Call& call) {
  auto request = std::make_shared<RequestState>(endpoint_, call);
  if (fork_guard_.forked()) return request;
  Keep(request);
  absl::Status status = CatchExceptions([&] {
    PARDEV_RETURN_IF_ERROR(
        endpoint_.StartTransfer(request->call_, request->transfer_));
    return request->transfer_.state == PendingTransfer::State::kDone
               ? absl::OkStatus()
               : DriveTransfers();
  });
  if (status.ok()) return request;
  status = endpoint_.group().Abort(status);
  if (request->transfer_.state == PendingTransfer::State::kIdle)
    request->Complete(status);
  return request;
}

absl::Status StartedCalls::DriveTransfers() {
  RemotePeers* const others = endpoint_.group().others();
  if (others == nullptr || driver_is_due_.exchange(true))
    return absl::OkStatus();
  const std::scoped_lock lock(mutex_);
  if (driver_ == nullptr) {
    PARDEV_ASSIGN_OR_RETURN(driver_,
                            DeviceThread::Create({.name = "pardev:sends"}));
  }
  return driver_->StartExecute([this, others](const std::stop_token& stop) {
    driver_is_due_.store(false);
    const absl::Status status = CatchExceptions([&] {
      others->DriveTransfers(stop);
      return absl::OkStatus();
    });
    return status.ok() ? status : endpoint_.group().Abort(status);
  });
}

void StartedCalls::AwaitQueue() {
  if (served_queue == this || queue_ == nullptr) return;
  queue_->Join(absl::InfiniteDuration()).IgnoreError();
}

void StartedCalls::FinishAll() {
  if (fork_guard_.forked()) return;
  AwaitQueue();
  std::vector<std::shared_ptr<RequestState>> requests;
  {
    const std::scoped_lock lock(mutex_);
    requests.swap(requests_);
  }
  // A failure has aborted the group.
  for (const auto& request : requests) request->Wait().IgnoreError();
}

}  // namespace internal

Request::Request(std::shared_ptr<internal::RequestState> state)
    : state_(std::move(state)) {}

Request::Request(Request&& other) noexcept = default;

Request& Request::operator=(Request&& other) noexcept {
  Request taken = std::move(other);
  state_.swap(taken.state_);
  return *this;
}

Request::~Request() {
  if (state_ == nullptr || state_->finished()) return;
  Cancel();
  Wait().IgnoreError();
}

absl::Status Request::Wait() const {
  return state_ != nullptr
             ? state_->Wait()
             : absl::FailedPreconditionError("the request has been moved from");
}

bool Request::WaitFor(absl::Duration duration) const {
  return state_ == nullptr || state_->WaitFor(duration);
}

void Request::Cancel() const {
  if (state_ != nullptr) state_->Cancel();
}

int Request::source() const {
  return state_ != nullptr ? state_->source() : kAnySource;
}

}  // namespace pardev
