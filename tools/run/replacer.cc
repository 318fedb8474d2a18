#include "tools/run/replacer.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/types.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <iterator>
#include <map>
#include <new>
#include <optional>
#include <set>
#include <string>
#include <system_error>

#include "collectives/distributed/roster.h"
#include "tools/run/failure.h"
#include "tools/run/processes.h"

namespace run {
namespace {

namespace distributed = pardev::internal::distributed;

// From one rank's timeout until those that have not heard of it are silent.
constexpr std::chrono::seconds kTimeToRejoin{5};
// A spare that was starting would take CPUs from the recovery.
constexpr std::chrono::milliseconds kSpareDelay{250};
constexpr std::chrono::milliseconds kShortestPoll{1};
constexpr std::chrono::milliseconds kLongestPoll{50};

}  // namespace

Replacer::~Replacer() {
  std::error_code ignored;
  if (!folder_.empty()) std::filesystem::remove_all(folder_, ignored);
}

std::optional<Failure> Replacer::Open() {
  unsetenv(distributed::kJobFolderVariable);  // Those of an outer job.
  unsetenv(distributed::kIncarnationVariable);
  if (options_.max_replacements == 0) return std::nullopt;
  const char* const chosen = getenv("TMPDIR");
  const std::string parent =
      chosen != nullptr && *chosen != 0 ? chosen : "/tmp";
  std::string name = std::filesystem::absolute(parent) / "pardev_run.XXXXXX";
  if (mkdtemp(name.data()) == nullptr)
    return Failure::Cannot("make a folder in " + parent);
  folder_ = name;
  // Never released. It keeps systemd's cleaner away from a job of many days.
  flock(open(folder_.c_str(), O_RDONLY | O_CLOEXEC), LOCK_SH);

  const std::string path = folder_ + "/" + distributed::kRosterFile;
  const int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (file >= 0) errno = posix_fallocate(file, 0, sizeof(Roster));
  if (errno != 0) return Failure::Cannot("write " + path);
  void* const memory = mmap(nullptr, sizeof(Roster), PROT_READ | PROT_WRITE,
                            MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) return Failure::Cannot("map " + path);
  close(file);
  roster_ = new (memory) Roster{.size = options_.size, .launcher = getpid()};
  for (int rank = 0; rank < options_.size; ++rank)
    roster_->entries[rank].incarnation.store(FirstOf(rank).incarnation);
  left_ = options_.max_replacements;
  setenv(distributed::kJobFolderVariable, folder_.c_str(), 1);
  return std::nullopt;
}

Identity Replacer::FirstOf(int rank) const {
  return {rank, roster_ != nullptr ? static_cast<uint32_t>(rank) + 1 : 0};
}

void Replacer::OnEnd(pid_t pid, int wait_status) {
  if (roster_ == nullptr) return;
  if (std::erase_if(spares_, [pid](Spare spare) { return spare.pid == pid; })) {
    Say(DescribeEnd(std::nullopt, pid, wait_status));
    killpg(pid, SIGKILL);
    // Another would only end in the same way.
    if (WIFEXITED(wait_status) || ++killed_spares_ > options_.max_replacements)
      --wanted_spares_;
    spares_due_ = Clock::now() + kSpareDelay;
  }
  if (ranks_.contains(pid)) ReplaceIfKilled(pid, wait_status);
  if (!ranks_.contains(pid)) return;
  Close();
  if (wait_status != 0 || roster_->entries[ranks_.at(pid)].joined.load() !=
                              roster_->generation.load()) {
    roster_->has_lost_a_rank.store(1);
  }
}

void Replacer::ReplaceIfKilled(pid_t pid, int wait_status) {
  // After SIGPIPE, nobody would read another's output either.
  if (!is_open() || !WIFSIGNALED(wait_status) ||
      WTERMSIG(wait_status) == SIGPIPE ||
      forwarded_.contains(WTERMSIG(wait_status))) {
    return;
  }
  Replace(pid, DescribeEnd(ranks_.at(pid), pid, wait_status));
}

void Replacer::Replace(pid_t pid, const std::string& reason) {
  const int rank = ranks_.extract(pid).mapped();
  Kill(pid, rank);
  std::optional<pid_t> newcomer;
  const bool has_spare = !spares_.empty();
  if (has_spare) {
    newcomer = spares_.front().pid;
    roster_->Replace(rank, spares_.front().incarnation);
    spares_.pop_front();
  } else {
    roster_->Replace(rank, ++incarnations_);
    newcomer = spawn_({rank, incarnations_});
  }
  if (!newcomer) {
    Say(reason);
    roster_->has_lost_a_rank.store(1);
    Close();
    return;
  }
  ranks_[*newcomer] = rank;
  Spend(reason + (has_spare ? "; a spare" : "; a new process") + " (pid " +
        std::to_string(*newcomer) + ") takes its place");
}

// From here on, the process runs no further instruction of its own.
void Replacer::Kill(pid_t pid, int rank) {
  // A wrapper may have started the program, in another process group.
  for (const pid_t victim : {roster_->entries[rank].pid.load(), pid}) {
    if (IsDescendant(victim) && kill(victim, SIGKILL) == 0)
      lingering_.insert(victim);
  }
  killpg(pid, SIGKILL);
  roster_->lingering.store(lingering_.size());
}

void Replacer::Spend(const std::string& news) {
  Say(news + "; replacements left: " + std::to_string(--left_));
  awaited_since_.reset();
  overdue_since_.reset();
  spares_due_ = Clock::now() + kSpareDelay;
  if (left_ == 0) Close();
}

std::optional<Replacer::Clock::duration> Replacer::Review() {
  if (roster_ == nullptr) return std::nullopt;
  if (is_open() && roster_->AnyAwaitsNext()) AnswerRanks();
  std::erase_if(lingering_, [](pid_t pid) { return kill(pid, 0) != 0; });
  roster_->lingering.store(lingering_.size());
  while (MissingSpares() > 0 && Clock::now() >= spares_due_) {
    const std::optional<pid_t> pid = spawn_({std::nullopt, ++incarnations_});
    if (pid) spares_.push_back({*pid, incarnations_});
    if (!pid) --wanted_spares_;
  }
  if (is_open() && awaited_since_) {
    return std::clamp<Clock::duration>((Clock::now() - *awaited_since_) / 8,
                                       kShortestPoll, kLongestPoll);
  }
  if (MissingSpares() > 0 || !lingering_.empty()) return kLongestPoll;
  return std::nullopt;
}

int Replacer::MissingSpares() const {
  return std::min(wanted_spares_, left_) - static_cast<int>(spares_.size());
}

void Replacer::AnswerRanks() {
  if (!awaited_since_) awaited_since_ = Clock::now();
  const uint32_t next = roster_->generation.load() + 1;
  std::set<pid_t> missing;
  for (const auto& [pid, rank] : ranks_) {
    if (!roster_->AwaitsNext(rank)) missing.insert(pid);
    if (!overdue_since_ && roster_->entries[rank].overdue.load() == next)
      overdue_since_ = Clock::now();
  }
  if (missing.empty()) {
    ++roster_->generation;
    Spend("a rank was late, but all have come back");
    return;
  }
  // SIGCHLD comes only once the kernel has freed the process's memory.
  for (const pid_t pid : missing) {
    const Process process = ReadProcess(pid).value_or(Process());
    if (process.dying) ReplaceIfKilled(pid, process.wait_status);
  }
  if (is_open() && overdue_since_) ReplaceSilent(missing);
}

void Replacer::ReplaceSilent(const std::set<pid_t>& missing) {
  const bool may_come = Clock::now() - *overdue_since_ < kTimeToRejoin;
  for (const pid_t pid : missing) {
    const pid_t inner = roster_->entries[ranks_.at(pid)].pid.load();
    const Process program =
        ReadProcess(inner > 0 ? inner : pid).value_or(Process());
    // One that is exiting will decide by its status.
    if (IsDying(pid) || (may_come && !program.stopped)) return;
  }
  if (std::ssize(missing) > left_) {
    Say(std::to_string(missing.size()) +
        " ranks are silent; replacements left: " + std::to_string(left_));
    Close();
  }
  for (const pid_t pid : missing) {
    if (!is_open()) return;
    Replace(pid, NameOf(ranks_.at(pid), pid) +
                     " was silent past the timeout, and has been killed");
  }
}

void Replacer::Close() {
  if (roster_ == nullptr) return;
  left_ = 0;
  roster_->is_closed.store(1);
  for (const Spare& spare : spares_) killpg(spare.pid, SIGKILL);
  spares_.clear();
}

}  // namespace run
