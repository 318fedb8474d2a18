#include "collectives/distributed/roster_member.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "collectives/distributed/launch_environment.h"
#include "collectives/distributed/membership.h"
#include "device_thread/descriptor.h"
#include "device_thread/poller.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::distributed {
namespace {

constexpr absl::string_view kRejoinHint = "; the group can be joined again";

// The launcher itself gives a silent process 5 s.
constexpr absl::Duration kTimeToDecide = absl::Seconds(30);

struct OwnRoster {
  Roster* roster = nullptr;
  uint32_t incarnation = 0;
};

absl::StatusOr<OwnRoster> MapRoster() {
  const char* const folder = std::getenv(kJobFolderVariable);
  const char* const incarnation = std::getenv(kIncarnationVariable);
  OwnRoster own;
  if (folder == nullptr || incarnation == nullptr) return own;
  const std::string path = absl::StrCat(folder, "/", kRosterFile);
  const Descriptor file(open(path.c_str(), O_RDWR | O_CLOEXEC));
  struct stat info = {};
  void* const memory =
      file.is_open() && fstat(file.descriptor(), &info) == 0
          ? mmap(nullptr, sizeof(Roster), PROT_READ | PROT_WRITE, MAP_SHARED,
                 file.descriptor(), 0)
          : MAP_FAILED;
  if (memory == MAP_FAILED) {
    return absl::ErrnoToStatus(
        errno, absl::StrCat("cannot open pardev_run's file ", path));
  }
  own.roster = static_cast<Roster*>(memory);
  if (info.st_size == sizeof(Roster) &&
      own.roster->version == Roster::kVersion &&
      own.roster->size <= Roster::kMaxRanks &&
      absl::SimpleAtoi(incarnation, &own.incarnation) && own.incarnation != 0) {
    return own;
  }
  return absl::FailedPreconditionError(absl::StrCat(
      "cannot understand ", path,
      "; use the pardev_run of the release that this program was built with"));
}

// Its roster is null without such a launcher.
const absl::StatusOr<OwnRoster>& MappedRoster() {
  static const auto* const own = new absl::StatusOr<OwnRoster>(MapRoster());
  return *own;
}

std::optional<int> FindRank(const Roster& roster, uint32_t incarnation) {
  for (int rank = 0; rank < roster.size; ++rank) {
    if (roster.entries[rank].incarnation.load() == incarnation) return rank;
  }
  return std::nullopt;
}

absl::Status ReplacedError() {
  return absl::AbortedError(
      "this process has been replaced by another, and is no longer part of the "
      "job");
}

absl::Status WithoutHint(const absl::Status& error, absl::string_view reason) {
  return {error.code(),
          absl::StrReplaceAll(error.message(), {{kRejoinHint, reason}})};
}

}  // namespace

absl::StatusOr<const RosterMember*> RosterMember::OfThisProcess() {
  PARDEV_ASSIGN_OR_RETURN(const OwnRoster own, MappedRoster());
  if (own.roster == nullptr || !ClaimLaunch()) return nullptr;
  static const auto* const member = new absl::StatusOr<RosterMember>(
      Enter(*own.roster, own.incarnation, IsSpare()));
  PARDEV_RETURN_IF_ERROR(member->status());
  return &**member;
}

bool RosterMember::IsSpare() {
  const OwnRoster own = MappedRoster().value_or(OwnRoster());
  return own.roster != nullptr && std::getenv("RANK") == nullptr &&
         !FindRank(*own.roster, own.incarnation);
}

absl::StatusOr<RosterMember> RosterMember::Enter(Roster& roster,
                                                 uint32_t incarnation,
                                                 bool is_spare) {
  while (true) {
    const uint32_t seen = roster.replacements.load();
    if (const std::optional<int> rank = FindRank(roster, incarnation)) {
      Roster::Entry& entry = roster.entries[*rank];
      if (entry.pid.exchange(getpid()) != getpid())
        entry.joined.store(roster.generation.load());
      return RosterMember(roster, *rank, incarnation);
    }
    if (!is_spare) return ReplacedError();
    roster.AwaitReplacement(seen);
  }
}

absl::Status RosterMember::CheckNotReplaced() const {
  return entry().incarnation.load() == incarnation_ ? absl::OkStatus()
                                                    : ReplacedError();
}

absl::Status RosterMember::Check(uint32_t generation) const {
  PARDEV_RETURN_IF_ERROR(CheckNotReplaced());
  if (roster_->generation.load() != generation) {
    int rank = 0;
    while (rank + 1 < roster_->size &&
           roster_->entries[rank].since.load() <= generation)
      ++rank;
    return absl::UnavailableError(
        absl::StrCat("process ", rank, " has been replaced", kRejoinHint));
  }
  if (generation == 0 || roster_->has_lost_a_rank.load() == 0)
    return absl::OkStatus();
  return absl::FailedPreconditionError(
      "a process was replaced, but another has ended since, so the job cannot "
      "go on");
}

void RosterMember::Request(std::atomic<uint32_t>& word,
                           uint32_t generation) const {
  if (word.exchange(generation) != generation && roster_->launcher > 0)
    kill(roster_->launcher, kRosterSignal);
}

absl::Status RosterMember::Rejoin(const absl::Status& error,
                                  absl::Duration timeout) const {
  PARDEV_RETURN_IF_ERROR(CheckNotReplaced());
  const uint32_t left = generation();
  const bool has_timed_out = absl::IsDeadlineExceeded(error);
  // Any other error may be no more than the result of a peer's leaving.
  if (!has_timed_out && !Membership::IsAbsenceError(error) &&
      !roster_->AnyAwaitsNext() && roster_->generation.load() == left) {
    return error;
  }
  if (has_timed_out) timeout = absl::ZeroDuration();
  Poller poller(Poller::Spin::kNever);
  do {
    // In the reverse of the order in which the launcher writes them.
    const bool is_closed = roster_->is_closed.load() != 0;
    const uint32_t latest = roster_->generation.load();
    PARDEV_RETURN_IF_ERROR(CheckNotReplaced());
    if (latest != left) {
      entry().joined.store(latest);
      return absl::OkStatus();
    }
    if (is_closed) return WithoutHint(error, "");
    Request(entry().awaits, left + 1);
    if (poller.elapsed() >= timeout) Request(entry().overdue, left + 1);
  } while (poller.Pause(timeout + kTimeToDecide));
  return WithoutHint(error, "; and pardev_run does not answer");
}

absl::string_view RejoinHint() {
  const OwnRoster own = MappedRoster().value_or(OwnRoster());
  if (own.roster == nullptr) return "";
  const std::optional<int> rank = FindRank(*own.roster, own.incarnation);
  if (!rank) return "";
  const Roster::Entry& entry = own.roster->entries[*rank];
  const bool can_rejoin = own.roster->is_closed.load() == 0 ||
                          own.roster->generation.load() != entry.joined.load();
  return can_rejoin && entry.pid.load() == getpid() ? kRejoinHint : "";
}

absl::StatusOr<std::shared_ptr<Coordinator>> GenerationConnector::Connect(
    const ProcessGroup& processes, const JoinRequest& request,
    absl::Duration timeout) {
  PARDEV_RETURN_IF_ERROR(fork_guard_.Check());
  std::unique_lock lock(mutex_);
  const uint32_t generation = member_.generation();
  PARDEV_RETURN_IF_ERROR(member_.Check(generation));
  if (connector_ == nullptr || generation != generation_) {
    connector_ = factory_(generation);
    generation_ = generation;
  }
  const std::shared_ptr<Connector> connector = connector_;
  lock.unlock();
  return connector->Connect(processes, request, timeout);
}

}  // namespace pardev::internal::distributed
