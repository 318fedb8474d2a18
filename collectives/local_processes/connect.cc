#include "collectives/local_processes/connect.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "collectives/distributed/join.h"
#include "collectives/distributed/root_connector.h"
#include "collectives/distributed/roster_member.h"
#include "collectives/local_processes/attachment.h"
#include "collectives/local_processes/segment.h"
#include "device_thread/errors.h"
#include "device_thread/interruptible_wait.h"
#include "device_thread/poller.h"
#include "pardev/collectives/communicator.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::local {

namespace {

using distributed::Coordinator;
using distributed::Membership;
using MaybeAttachment = absl::StatusOr<std::unique_ptr<Attachment>>;

// How long a name or a place may stay taken by a group that is just ending its
// start.
constexpr absl::Duration kNameReleaseTime = absl::Seconds(1);

// How long a process waits for a branch's memory before it rejoins the others.
constexpr absl::Duration kHandOverSlice = absl::Milliseconds(100);

// A status as it travels.
struct Outcome {
  static Outcome Of(const absl::Status& status, bool tries_again) {
    Outcome outcome = {status.raw_code(), tries_again};
    status.message().copy(outcome.message, sizeof(outcome.message));
    return outcome;
  }

  absl::Status status() const {
    return {static_cast<absl::StatusCode>(code),
            {message, strnlen(message, sizeof(message))}};
  }

  int32_t code;
  uint8_t tries_again;
  char message[251];
};

uint64_t RandomName() {
  std::random_device random;
  return uint64_t{random()} << 32 | random();
}

absl::Status CheckProcessCount(int count) {
  if (count <= kMaxDevices) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("there are ", count,
                   " processes; the limit for shared memory is ", kMaxDevices));
}

// Process 0 offers the segment, and the others join.
MaybeAttachment Attach(uint64_t name, const Membership& group,
                       absl::Duration timeout) {
  PARDEV_RETURN_IF_ERROR(CheckProcessCount(group.processes()));

  const auto layout = Segment::Layout::For(group.processes(), group.ranks(),
                                           group.most_local_ranks());
  return CatchExceptions([&] {
    return group.index() == 0
               ? Attachment::Offer(name, layout)
               : Attachment::Join(name, layout, group.index(), timeout);
  });
}

std::shared_ptr<Coordinator> MakeRoot(std::unique_ptr<Attachment> attachment,
                                      Membership group) {
  return std::make_shared<Coordinator>(
      std::make_shared<LocalTransport>(std::move(attachment)),
      std::move(group));
}

absl::Status LateError(absl::Duration timeout, absl::string_view missing) {
  return absl::DeadlineExceededError(
      absl::StrCat("joining the other processes timed out after ",
                   absl::FormatDuration(timeout), " waiting for ", missing,
                   "; every process must join, as one user and on one host "
                   "(between hosts, use mpirun or srun)",
                   distributed::RejoinHint()));
}

// Forms a group through a store. Each other process sets a fresh number, which
// process 0 echoes with the segment's name, so that no stale value is believed.
class StoreHandshake {
 public:
  StoreHandshake(Store& store, const Membership& group, absl::Duration timeout)
      : store_(store), group_(group), timeout_(timeout) {}

  MaybeAttachment Lead() {
    const uint64_t name = RandomName();
    MaybeAttachment attachment = Attach(name, group_, timeout_);
    absl::Status verdict = attachment.status();
    verdict.Update(AwaitResults(name, verdict));
    PARDEV_RETURN_IF_ERROR(store_.Set(Key("verdict", name), Encode(verdict)));
    PARDEV_RETURN_IF_ERROR(verdict);
    return attachment;
  }

  MaybeAttachment Follow() {
    const uint64_t nonce = RandomName();
    PARDEV_RETURN_IF_ERROR(
        store_.Set(Key("hello", group_.index()), absl::StrCat(nonce)));
    PARDEV_ASSIGN_OR_RETURN(const std::string offer,
                            FromLeader(Key("offer", nonce)));
    uint64_t name = 0;
    if (!absl::SimpleAtoi(offer, &name)) return ForeignValueError();
    MaybeAttachment attachment = Attach(name, group_, timeout_);
    PARDEV_RETURN_IF_ERROR(store_.Set(ResultKey(name, group_.index()),
                                      Encode(attachment.status())));
    // Process 0 may have come later, and its timeout names who is missing.
    timeout_ += kNameReleaseTime;
    PARDEV_ASSIGN_OR_RETURN(const std::string verdict,
                            FromLeader(Key("verdict", name)));
    PARDEV_RETURN_IF_ERROR(Decode(verdict));
    return attachment;
  }

 private:
  static std::string Key(absl::string_view kind, const absl::AlphaNum& id) {
    return absl::StrCat("pardev/", kind, "/", id);
  }

  static std::string ResultKey(uint64_t name, int process) {
    return Key("result", absl::StrCat(name, "/", process));
  }

  static absl::Status ForeignValueError() {
    return absl::DataLossError(
        "the store has returned a value that pardev did not set");
  }

  static std::string Encode(const absl::Status& status) {
    return absl::StrCat(status.raw_code(), " ",
                        status.message().substr(0, 900));
  }

  static absl::Status Decode(absl::string_view text) {
    const std::pair<absl::string_view, absl::string_view> parts =
        absl::StrSplit(text, absl::MaxSplits(' ', 1));
    int code = 0;
    if (!absl::SimpleAtoi(parts.first, &code)) return ForeignValueError();
    return {static_cast<absl::StatusCode>(code), parts.second};
  }

  absl::StatusOr<std::string> FromLeader(const std::string& key) {
    absl::StatusOr<std::string> value = store_.Get(key, timeout_);
    if (absl::IsDeadlineExceeded(value.status()))
      return LateError(timeout_, "process 0");
    return value;
  }

  // "" if it is not set.
  absl::StatusOr<std::string> Peek(const std::string& key) {
    absl::StatusOr<std::string> value = store_.Get(key, absl::ZeroDuration());
    if (absl::IsDeadlineExceeded(value.status())) return "";
    return value;
  }

  // Makes the offers meanwhile. Updates `verdict` with each result.
  absl::Status AwaitResults(uint64_t name, absl::Status& verdict) {
    std::map<int, std::string>
        answered;  // Of those that are missing: their last hello.
    for (int process = 1; process < group_.processes(); ++process)
      answered[process];
    Poller poller(Poller::Spin::kNever);
    do {
      for (auto entry = answered.begin(); entry != answered.end();) {
        auto& [process, last_hello] = *entry;
        PARDEV_ASSIGN_OR_RETURN(const std::string result,
                                Peek(ResultKey(name, process)));
        if (!result.empty()) {
          const absl::Status status = Decode(result);
          if (!status.ok())
            verdict.Update(
                WithContext(status, absl::StrCat("process ", process)));
          entry = answered.erase(entry);
          continue;
        }
        PARDEV_ASSIGN_OR_RETURN(const std::string hello,
                                Peek(Key("hello", process)));
        if (std::exchange(last_hello, hello) != hello) {
          PARDEV_RETURN_IF_ERROR(
              store_.Set(Key("offer", hello), absl::StrCat(name)));
        }
        ++entry;
      }
      if (answered.empty()) return absl::OkStatus();
    } while (poller.Pause(timeout_));
    std::vector<std::string> missing;
    missing.reserve(answered.size());
    for (const auto& entry : answered)
      missing.push_back(absl::StrCat("process ", entry.first));
    return LateError(timeout_, ListFirstFew(missing));
  }

  Store& store_;
  const Membership& group_;
  absl::Duration timeout_;
};

// An error from `check`, if there is one, ends this wait and the root's.
absl::StatusOr<std::shared_ptr<Coordinator>> MeetByName(
    const std::string& job, int index, int size, absl::Duration timeout,
    const std::function<absl::Status()>& check) {
  PARDEV_RETURN_IF_ERROR(CheckProcessCount(size));
  Membership group = Membership::OnThisHost(index, size);
  const uint64_t name = std::hash<std::string>()(job);
  const Clock::time_point start = Clock::now();
  for (Poller poller(Poller::Spin::kNever);;) {
    const Clock::time_point attempted = Clock::now();
    MaybeAttachment attachment =
        Attach(name, group, std::max(timeout, kNameReleaseTime));
    if (attachment.ok()) {
      std::shared_ptr<Coordinator> root =
          MakeRoot(*std::move(attachment), std::move(group));
      root->set_liveness_check(check);
      return root;
    }
    if (check) PARDEV_RETURN_IF_ERROR(check());
    PARDEV_RETURN_IF_ERROR(WaitWatcher::Ask());
    const absl::Status& status = attachment.status();
    const bool is_late =
        absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
    if (absl::IsAlreadyExists(status)) {
      if (absl::FromChrono(Clock::now() - start) > kNameReleaseTime)
        return status;
    } else if (!is_late) {
      return status;
    }
    // The poller would take one long attempt for a stop of this process.
    if (absl::FromChrono(Clock::now() - attempted) >= timeout ||
        !poller.Pause(timeout)) {
      return is_late ? LateError(timeout, "process 0") : status;
    }
  }
}

}  // namespace

absl::StatusOr<std::shared_ptr<Coordinator>> ConnectByName(
    const std::string& job, int index, int size, absl::Duration timeout) {
  return MeetByName(job, index, size, timeout, nullptr);
}

std::shared_ptr<distributed::Connector> ConnectorIn(
    const distributed::RosterMember& member, uint32_t generation,
    const std::string& name, int index, int size) {
  const char* const id = std::getenv("PARDEV_JOB_ID");
  const std::string job =
      absl::StrCat(id != nullptr ? id : "", "/", generation, "/", name);
  return std::make_shared<distributed::RootConnector>(
      distributed::RootConnector::Options{
          .connect_root = [=](absl::Duration timeout) {
            return MeetByName(job, index, size, timeout,
                              [=] { return member.Check(generation); });
          }});
}

absl::StatusOr<std::shared_ptr<Coordinator>> ConnectByStore(
    Store& store, int index, int size, absl::Duration timeout) {
  PARDEV_RETURN_IF_ERROR(CheckProcessCount(size));
  Membership group = Membership::OnThisHost(index, size);
  StoreHandshake handshake(store, group, timeout);
  PARDEV_ASSIGN_OR_RETURN(std::unique_ptr<Attachment> attachment, index == 0 ? handshake.Lead() : handshake.Follow());
  std::shared_ptr<Coordinator> root =
      MakeRoot(std::move(attachment), std::move(group));
  // Any process may remove the store once it has returned.
  root->Begin(0, "", std::max(timeout, distributed::kSetUpTimeout));
  PARDEV_RETURN_IF_ERROR(root->Barrier("joining the other processes"));
  return root;
}

absl::StatusOr<Attempt> TryBranch(Coordinator& parent,
                                  const Membership* group) {
  const absl::Duration timeout = parent.timeout();
  const bool leads = group != nullptr && group->index() == 0;
  const uint64_t own_name = RandomName();
  MaybeAttachment attachment = nullptr;
  if (leads) attachment = Attach(own_name, *group, timeout);
  PARDEV_ASSIGN_OR_RETURN(const std::vector<uint64_t> names,
                          parent.FromAll(attachment.ok() ? own_name : 0));
  // If the first process has failed, its reason is the one to report.
  bool joins =
      group != nullptr && !leads && names[group->ParentIndexOf(0)] != 0;
  // Only the parent's waits can name a process that has stopped or died. So
  // nobody waits long outside them, and one of them follows any failure.
  std::vector<Outcome> outcomes;
  const Clock::time_point start = Clock::now();
  do {
    if (joins) {
      const bool has_time = absl::FromChrono(Clock::now() - start) < timeout;
      attachment =
          Attach(names[group->ParentIndexOf(0)], *group, kHandOverSlice);
      joins = has_time && absl::IsDeadlineExceeded(attachment.status());
    }
    PARDEV_ASSIGN_OR_RETURN(
        outcomes, parent.FromAll(Outcome::Of(attachment.status(), joins)));
  } while (std::ranges::any_of(outcomes, &Outcome::tries_again));
  for (int process = 0; process < parent.membership().processes(); ++process) {
    const absl::Status status = outcomes[process].status();
    if (status.ok()) continue;
    PARDEV_RETURN_IF_ERROR(parent.FromAll(0).status());
    return Attempt{WithContext(status, parent.membership().Describe(process))};
  }
  if (group == nullptr) return Attempt();
  if (*attachment == nullptr) return DamageError();
  return Attempt{.transport =
                     std::make_shared<LocalTransport>(*std::move(attachment))};
}

}  // namespace pardev::internal::local
