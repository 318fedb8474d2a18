#include "collectives/local_processes/local_transport.h"

#include <sched.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/local_processes/connect.h"
#include "collectives/local_processes/staged_backend.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::local {

namespace {

// Nobody rings for a death, so a sleeper looks this often.
constexpr absl::Duration kLongestSleep = absl::Milliseconds(2);

}  // namespace

LocalTransport::LocalTransport(std::unique_ptr<Attachment> attachment)
    : Transport(attachment->index(), attachment->segment().processes(),
                own_mutex_),
      attachment_(std::move(attachment)),
      segment_(attachment_->segment()),
      links_(*attachment_),
      pieces_(segment_, *this),
      staging_(*attachment_) {}

void LocalTransport::Send(int process, distributed::MessagePtr message) {
  if (links_.TrySend(process, *message)) {
    Recycle(std::move(message));
  } else {
    links_.SendLater(process, std::move(message));
  }
}

void LocalTransport::SendCopy(int process,
                              const distributed::Message& message) {
  if (!links_.TrySend(process, message))
    links_.SendLater(process, Copy(message));
  ShowCpu();  // While the vote travels.
}

bool LocalTransport::ReceiveVote(int process,
                                 const distributed::Message::Header& own,
                                 distributed::Message& vote) {
  return links_.HasVote(process, own.round, own.number) &&
         links_.Read(process, vote) &&
         vote.header.type == distributed::MessageType::kVote;
}

distributed::MessagePtr LocalTransport::Receive() {
  // So many pieces at most, and then this process's own sends get a turn.
  for (int pieces = 0; pieces < Segment::kBuffers; ++pieces) {
    const int sender = links_.FindSender();
    if (sender < 0) break;
    distributed::MessagePtr message = Compose({});
    if (!links_.Read(sender, *message)) break;
    if (message->header.type < distributed::MessageType::kGoodbye)
      return message;
    if (!pieces_.Accept(message->header)) links_.MarkDamaged();
    Recycle(std::move(message));
  }
  return nullptr;
}

uint32_t LocalTransport::ShowCpu() {
  const auto cpu = static_cast<uint32_t>(sched_getcpu() + 1);
  if (own().cpu.load(std::memory_order_relaxed) != cpu)
    own().cpu.store(cpu, std::memory_order_relaxed);
  return cpu;
}

// A spin would then keep out the very process that it waits for.
bool LocalTransport::SharesCpu() {
  const uint32_t cpu = ShowCpu();
  for (int process = 0; cpu != 0 && process < size(); ++process) {
    if (process != index() &&
        segment_.state(process).cpu.load(std::memory_order_relaxed) == cpu)
      return true;
  }
  return false;
}

void LocalTransport::Pause(Lock& lock, distributed::Waiter& waiter) {
  const bool may_spin = !waiter.alarm && !SharesCpu();
  lock.unlock();
  if (waiter.alarm) {
    own().doorbell.Sleep(*waiter.alarm, kLongestSleep);
    waiter.alarm.reset();
  } else if (!waiter.poller.SpinOnce(may_spin)) {
    waiter.alarm = own().doorbell.Arm();  // The caller looks once more.
  }
  lock.lock();
}

distributed::PeerState LocalTransport::StateOf(int process) const {
  const distributed::PeerState state = attachment_->StateOf(process);
  return state == distributed::PeerState::kAlive || links_.IsDrained(process)
             ? state
             : distributed::PeerState::kAlive;
}

std::optional<int> LocalTransport::FindDeath(uint64_t round,
                                             uint64_t number) const {
  for (int process = 0; process < size(); ++process) {
    if (StateOf(process) == distributed::PeerState::kDead &&
        segment_.state(process).agreed.Get() < std::pair(round, number)) {
      return process;
    }
  }
  return std::nullopt;
}

void LocalTransport::OnAgreement(uint64_t round, uint64_t number) {
  own().agreed.Set(round, number);
  staging_.BeginCall(round, number);
}

void LocalTransport::OnSuspicion(uint64_t round) {
  if (round > own().suspected_in.load()) own().suspected_in.store(round);
}

bool LocalTransport::has_suspect() const {
  const uint64_t round = own().suspected_in.load();
  if (round == 0 || round < own().agreed.round.load()) return false;
  for (int process = 0; process < size(); ++process) {
    const ProcessState& state = segment_.state(process);
    if (state.closed.load() == 0 && state.suspected_in.load() < round)
      return true;
  }
  return false;
}

void LocalTransport::Close() {
  links_.Flush(distributed::MessageType::kNotice);
  attachment_->Close();
}

absl::StatusOr<std::shared_ptr<distributed::Transport>> LocalTransport::Branch(
    distributed::Coordinator& coordinator, const distributed::Membership* group,
    std::optional<BackendKind> backend) {
  if (backend == BackendKind::kMpi) {
    return absl::FailedPreconditionError(
        "cannot use the back end \"mpi\": these processes were not started by "
        "mpirun or srun; leave the back end unset");
  }
  PARDEV_ASSIGN_OR_RETURN(Attempt attempt, TryBranch(coordinator, group));
  PARDEV_RETURN_IF_ERROR(attempt.status);
  return std::move(attempt.transport);
}

std::unique_ptr<Backend> LocalTransport::CreateBackend(
    distributed::Coordinator& coordinator, int rank) {
  return CreateStagedBackend(coordinator, staging_, rank);
}

}  // namespace pardev::internal::local
