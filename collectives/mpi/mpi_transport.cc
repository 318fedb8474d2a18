#include "collectives/mpi/mpi_transport.h"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <random>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "collectives/distributed/message.h"
#include "collectives/local_processes/connect.h"
#include "collectives/mpi/copier.h"
#include "collectives/mpi/data_channel.h"
#include "collectives/mpi/library.h"
#include "collectives/mpi/mpi_backend.h"
#include "collectives/mpi/session.h"
#include "device_thread/interruptible_wait.h"
#include "device_thread/stopwatch.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::mpi {
namespace {

constexpr int kMessageTag = 0;  // Transfers use the others.

}  // namespace

uint32_t NewNonce() {
  return static_cast<uint32_t>(Clock::now().time_since_epoch().count());
}

MpiTransport::MpiTransport(Session& session, Handle communicator,
                           const Membership& membership, uint32_t nonce)
    : Transport(membership.index(), membership.processes(), session.mutex()),
      session_(session),
      library_(session.library()),
      communicator_(communicator),
      nonce_(nonce),
      transfer_memory_{.piece_bytes = PieceBytes(membership)},
      left_(size()),
      suspicions_heard_(size()) {}

absl::Status MpiTransport::CheckOpen() const {
  return session_.ended() ? Session::EndedError() : absl::OkStatus();
}

void MpiTransport::Send(int process, MessagePtr message) {
  if (!status_.ok() || left_[process]) return;
  const auto size = static_cast<int>(message->size());
  Sending& sending = sending_.emplace_back(Sending{std::move(message)});
  sending.message->header.nonce = nonce_;
  sending.message->header.source = index();
  status_ = library_.Check(
      library_.isend(sending.message.get(), size, library_.byte, process,
                     kMessageTag, communicator_, &sending.request),
      "sending a message");
}

bool MpiTransport::HasCompleted(Handle& request) {
  if (!status_.ok()) return false;
  const absl::StatusOr<bool> completed = library_.Test(request);
  if (!completed.ok()) status_ = completed.status();
  return completed.value_or(false);
}

void MpiTransport::RetireSends() {
  std::erase_if(sending_, [&](Sending& sending) {
    if (!HasCompleted(sending.request)) return false;
    Recycle(std::move(sending.message));
    return true;
  });
}

MessagePtr MpiTransport::Receive() {
  while (status_.ok()) {
    if (incoming_ == nullptr) {
      incoming_ = Compose({});
      status_ =
          library_.Check(library_.irecv(incoming_.get(), sizeof(Message),
                                        library_.byte, library_.any_source,
                                        kMessageTag, communicator_, &receive_),
                         "receiving a message");
    }
    // Only now, since MPI would copy a message that came with no receive
    // posted.
    if (!sending_.empty()) RetireSends();
    if (!HasCompleted(receive_)) break;
    MessagePtr message = std::move(incoming_);
    if (message->header.nonce != nonce_) continue;
    if (message->header.peer_suspected != 0) {
      OnSuspicion(message->header.round);
      uint64_t& heard = suspicions_heard_[message->header.source];
      heard = std::max(heard, message->header.round);
    }
    if (message->header.type != MessageType::kGoodbye) return message;
    left_[message->header.source] = true;
  }
  return nullptr;
}

bool MpiTransport::has_suspect() const {
  return suspected_in_ >= trusted_in_ &&
         std::ranges::any_of(distances(), [&](int distance) {
           const int process = Behind(distance);
           return !left_[process] && suspicions_heard_[process] < suspected_in_;
         });
}

bool MpiTransport::HasSent(MessageType type) {
  if (!sending_.empty()) RetireSends();
  return std::ranges::none_of(sending_, [type](const Sending& sending) {
    return sending.message->header.type == type;
  });
}

void MpiTransport::SayGoodbye() {
  if (std::exchange(closed_, true)) return;
  // Those that have left still listen for this.
  std::vector<bool> left = std::exchange(left_, std::vector<bool>(size()));
  SendToNeighbours(*Compose({.type = MessageType::kGoodbye}));
  left_ = std::move(left);
  RetireSends();
}

void MpiTransport::Close() {
  if (session_.ended()) return;
  // Data of a failed call could reach the next communicator in its place.
  if (has_data_communicator() && !unfreeable_)
    library_.comm_free(&data_->handle);
  SayGoodbye();
  session_.ReleaseClosedTransports();
}

bool MpiTransport::Drain() {
  while (Receive() != nullptr) {
  }
  return !status_.ok() || (sending_.empty() &&
                           std::ranges::all_of(distances(), [&](int distance) {
                             return left_[Behind(distance)];
                           }));
}

bool MpiTransport::Release() {
  if (!status_.ok()) return false;
  if (incoming_ != nullptr) {
    library_.cancel(&receive_);
    if (!HasCompleted(receive_)) return false;
  }
  if (!sending_.empty()) return false;
  if (!unfreeable_) library_.comm_free(&communicator_);
  return true;
}

absl::Status MpiTransport::AwaitRequests(Coordinator::AwaitData await,
                                         absl::Span<Handle> requests) {
  absl::Status error;
  PARDEV_RETURN_IF_ERROR(await([&] {
    for (; !requests.empty(); requests.remove_prefix(1)) {
      const absl::StatusOr<bool> completed = library_.Test(requests.front());
      error = completed.status();
      if (!completed.value_or(false)) return !error.ok();
    }
    return true;
  }));
  return error;
}

absl::Status MpiTransport::AwaitCopy(Coordinator::AwaitData await,
                                     Copier::Copy& copy) {
  absl::Cleanup give_up = [&] { copy.given_up = true; };
  PARDEV_RETURN_IF_ERROR(
      await([&] { return session_.copier().Test(copy).value_or(true); }));
  std::move(give_up).Cancel();
  return copy.made.status();
}

// Every process makes the same number of copies in the end, so they pair up
// however often some have stopped waiting for one.
absl::Status MpiTransport::RenewDataCommunicator(int generation,
                                                 Coordinator::AwaitData await) {
  while (data_generation_ < generation || !has_data_communicator()) {
    if (data_ == nullptr || has_data_communicator()) {
      data_ = session_.copier().Start(communicator_);
      ++data_generation_;
    }
    PARDEV_RETURN_IF_ERROR(AwaitCopy(await, *data_));
  }
  return absl::OkStatus();
}

absl::Status MpiTransport::Perform(
    Coordinator& coordinator, int requests,
    absl::FunctionRef<int(Handle, Handle*)> start) {
  return coordinator.MoveData([&](Coordinator::AwaitData await) {
    PARDEV_RETURN_IF_ERROR(
        RenewDataCommunicator(coordinator.generation(), await));
    Handle handles[kMaxRequests] = {};
    PARDEV_RETURN_IF_ERROR(
        library_.Check(start(data_->handle, handles), "moving data"));
    return AwaitRequests(await, {handles, static_cast<size_t>(requests)});
  });
}

absl::Status MpiTransport::AllGather(Coordinator& coordinator,
                                     absl::Span<std::byte> bytes,
                                     absl::Span<const int> parts) {
  DataChannel channel(coordinator);
  channel.out().Lay(size(), [&](int process) { return parts[process]; });
  std::ranges::copy(bytes, channel.out()[0]);
  PARDEV_RETURN_IF_ERROR(channel.AllGather());
  std::copy_n(channel.out()[0], bytes.size(), bytes.begin());
  return absl::OkStatus();
}

std::unique_ptr<distributed::Mover> MpiTransport::CreateMover(const Call& call,
                                                              int process,
                                                              int channel) {
  return CreateMpiMover(library_, {communicator_, process, channel}, call,
                        transfer_memory_);
}

std::unique_ptr<Backend> MpiTransport::CreateBackend(Coordinator& coordinator,
                                                     int rank) {
  return CreateMpiBackend(coordinator, rank);
}

absl::StatusOr<std::shared_ptr<distributed::Transport>> MpiTransport::Branch(
    Coordinator& coordinator, const Membership* group,
    std::optional<BackendKind> backend) {
  if (backend != BackendKind::kMpi) {
    PARDEV_ASSIGN_OR_RETURN(const local::Attempt attempt,
                            local::TryBranch(coordinator, group));
    if (attempt.status.ok()) {
      const Lock lock = Acquire();
      if (!session_.ended()) session_.ReleaseClosedTransports();
      if (group != nullptr) session_.Watch(attempt.transport);
      return attempt.transport;
    }
    if (backend == BackendKind::kSharedMemory) return attempt.status;
  }
  PARDEV_ASSIGN_OR_RETURN(const std::vector<uint32_t> nonces,
                          coordinator.FromAll(NewNonce()));
  PARDEV_ASSIGN_OR_RETURN(const Handle communicator,
                          MakeCommunicator(coordinator, group, nonces[0]));
  if (group == nullptr) return nullptr;
  auto transport =
      std::make_shared<MpiTransport>(session_, communicator, *group, nonces[0]);
  const Lock lock = Acquire();
  PARDEV_RETURN_IF_ERROR(CheckOpen());
  session_.ReleaseClosedTransports();
  session_.Adopt(transport);
  return transport;
}

absl::StatusOr<Handle> MpiTransport::MakeCommunicator(Coordinator& coordinator,
                                                      const Membership* group,
                                                      uint32_t seed) {
  bool is_copy = group != nullptr && group->processes() == size();
  for (int process = 0; is_copy && process < size(); ++process)
    is_copy = group->ParentIndexOf(process) == process;
  if (!is_copy) return Split(coordinator, group, seed);
  std::shared_ptr<Copier::Copy> copy;
  PARDEV_RETURN_IF_ERROR(
      coordinator.MoveData([&](Coordinator::AwaitData await) {
        copy = session_.copier().Start(data_->handle);
        return AwaitCopy(await, *copy);
      }));
  return copy->handle;
}

void MpiTransport::ResumeCopies(bool& paused) {
  const Lock lock = Acquire();
  if (std::exchange(paused, false) && !session_.ended())
    session_.copier().Resume();
}

// Every process tries to pause its copies. Unless all can, they resume, and try
// again together after a random time, whose range grows. `paused` says whether
// this one is left paused.
absl::Status MpiTransport::PauseCopiesEverywhere(Coordinator& coordinator,
                                                 uint32_t seed, bool& paused) {
  enum class Answer : uint8_t { kOutOfTime, kNotYet, kPaused };
  const absl::Duration timeout = coordinator.timeout();
  Stopwatch stopwatch(timeout);
  std::minstd_rand random(seed);
  for (absl::Duration range = absl::Milliseconds(2);;
       range = std::min(2 * range, kWaitSlice)) {
    const absl::Duration waited = stopwatch.Elapsed();
    {
      const Lock lock = Acquire();
      paused = !session_.ended() && session_.copier().TryPause();
    }
    Answer own = paused ? Answer::kPaused : Answer::kNotYet;
    if (waited > timeout) own = Answer::kOutOfTime;
    const auto answers = coordinator.FromAll(own);
    // The others may have gone on to the barrier, where they wait for a notice.
    if (!answers.ok()) return coordinator.GiveUpOnFailure(answers.status());
    const Answer worst = std::ranges::min(*answers);
    if (worst == Answer::kPaused) return absl::OkStatus();
    ResumeCopies(paused);
    if (worst == Answer::kOutOfTime) {
      return absl::DeadlineExceededError(
          "a split timed out waiting for MPI to make another group's "
          "communicator; find what holds that group up or, if it has failed, "
          "create a new device");
    }
    absl::SleepFor(range * std::uniform_real_distribution()(random));
    PARDEV_RETURN_IF_ERROR(coordinator.GiveUpOnFailure(WaitWatcher::Ask()));
  }
}

// MPI has no split that does not block, so all must enter it or none. A process
// may give up in a meeting that the others then complete. So they meet once
// more, and nobody who has come to that barrier gives up.
absl::StatusOr<Handle> MpiTransport::Split(Coordinator& coordinator,
                                           const Membership* group,
                                           uint32_t seed) {
  bool paused = false;
  const absl::Cleanup resume = [&] { ResumeCopies(paused); };
  PARDEV_RETURN_IF_ERROR(PauseCopiesEverywhere(coordinator, seed, paused));
  Handle result = 0;
  const auto split = [&](Coordinator::AwaitData await) {
    session_.BeginSplit();
    const absl::Cleanup end = [&] { session_.EndSplit(); };
    Handle barrier = 0;
    PARDEV_RETURN_IF_ERROR(library_.Check(
        library_.ibarrier(data_->handle, &barrier), "splitting"));
    // A process that exits sends no notice, only its goodbye.
    const auto first_to_leave = [&] {
      return static_cast<int>(std::ranges::find(left_, true) - left_.begin());
    };
    const auto await_while_all_stay = [&](absl::FunctionRef<bool()> done) {
      return await([&] { return done() || first_to_leave() < size(); });
    };
    PARDEV_RETURN_IF_ERROR(AwaitRequests(await_while_all_stay, {&barrier, 1}));
    if (first_to_leave() < size())
      return coordinator.AbsenceError(first_to_leave());
    const int color = group == nullptr ? kUndefined : group->ParentIndexOf(0);
    const int key = group == nullptr ? 0 : group->index();
    return library_.Check(
        library_.comm_split(data_->handle, color, key, &result), "splitting");
  };
  PARDEV_RETURN_IF_ERROR(coordinator.MoveData(split, /*may_give_up=*/false));
  return result;
}

}  // namespace pardev::internal::mpi
