#include "tools/run/job.h"

#include <sys/prctl.h>
#include <sys/types.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <ctime>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <variant>

#include "collectives/distributed/roster.h"
#include "tools/run/environment.h"
#include "tools/run/failure.h"
#include "tools/run/processes.h"
#include "tools/run/replacer.h"
#include "tools/run/spawn.h"
#include "tools/run/sweeper.h"

namespace run {
namespace {

using Clock = std::chrono::steady_clock;

// From a failure to SIGTERM, for the peers to report their own errors.
constexpr std::chrono::seconds kTimeToReport{1};
// From that SIGTERM to SIGKILL.
constexpr std::chrono::seconds kTimeToExit{3};
// From a forwarded signal, on which ranks may be saving, to that SIGTERM.
constexpr std::chrono::seconds kTimeToSave{30};
// Only a child's end sends a signal, so an ending job is polled as well.
constexpr std::chrono::milliseconds kEndingPoll{50};

constexpr int kSignalExitBase = 128;
using pardev::internal::distributed::kRosterSignal;

bool AsksToEnd(int signal) {
  return signal == SIGHUP || signal == SIGINT || signal == SIGQUIT ||
         signal == SIGTERM;
}

sigset_t AwaitedSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal :
       {SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM, SIGTSTP,
        SIGUSR1, SIGUSR2, SIGWINCH, kRosterSignal}) {
    sigaddset(&signals, signal);
  }
  return signals;
}

Failure RankFailure(int rank, pid_t pid, int wait_status) {
  return {WIFEXITED(wait_status) ? WEXITSTATUS(wait_status)
                                 : kSignalExitBase + WTERMSIG(wait_status),
          DescribeEnd(rank, pid, wait_status)};
}

class Job {
 public:
  explicit Job(const JobOptions& options) : options_(options) {}

  std::optional<Failure> Run() {
    if (std::optional<Failure> failure = Prepare()) return failure;
    for (int rank = 0; rank < options_.size && !failure_; ++rank) {
      if (const auto pid = Start(replacer_.FirstOf(rank))) ranks_[*pid] = rank;
    }
    while (true) {
      if (failure_) replacer_.Close();
      const std::optional<Clock::duration> next_review = replacer_.Review();
      if (failure_ || ranks_.empty()) {
        const std::set<pid_t> left = Descendants();
        if (left.empty() && ranks_.empty()) return failure_;
        End(left);
      }
      AwaitSignal(kill_at_ ? kEndingPoll : next_review);
    }
  }

 private:
  std::optional<Failure> Prepare() {
    std::signal(SIGCHLD, SIG_DFL);  // If ignored, it would discard statuses.
    sigprocmask(SIG_BLOCK, &awaited_, &first_mask_);
    if (auto failure = SetJobVariables(options_.size)) return failure;
    if (auto failure = replacer_.Open()) return failure;
    if (auto failure = sweeper_.Start(JobMark(), replacer_.folder()))
      return failure;
    inherited_ = Descendants();
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    return std::nullopt;
  }

  // The job fails without a rank, and goes on without a spare.
  std::optional<pid_t> Start(const Identity& identity) {
    auto child = SpawnRank(identity, options_.command, first_mask_);
    if (const pid_t* pid = std::get_if<pid_t>(&child)) {
      sweeper_.Watch(*pid);
      return *pid;
    }
    if (identity.rank) {
      failure_ = std::get<Failure>(std::move(child));
    } else {
      Say(std::get<Failure>(child).message);
    }
    return std::nullopt;
  }

  std::set<pid_t> Descendants() const {
    siginfo_t child;
    if (waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT) != 0) return {};
    return FindTrees([this, self = getpid()](const Process& process) {
      return process.parent == self && !inherited_.contains(process.pid);
    });
  }

  // `limit` is under a second.
  void AwaitSignal(std::optional<std::chrono::nanoseconds> limit) {
    const timespec time = {.tv_nsec = limit ? limit->count() : 0};
    siginfo_t info;
    const int signal = sigtimedwait(&awaited_, &info, limit ? &time : nullptr);
    if (signal == SIGCHLD) {
      Reap(info.si_pid);  // Of several that have ended, this was the first.
      while (Reap(-1)) continue;
    } else if (signal == SIGTSTP) {
      Suspend();
      replacer_.OnResume();
    } else if (signal > 0 && signal != kRosterSignal) {
      replacer_.OnForward(signal);
      Forward(signal);
      if (AsksToEnd(signal)) {
        replacer_.Close();
        Forward(SIGCONT);
        saving_until_ = Clock::now() + kTimeToSave;
      }
    }
  }

  void Forward(int signal) const {
    for (const auto& [pid, rank] : ranks_) {
      // An interactive shell leaves its group.
      if (killpg(pid, signal) != 0) kill(pid, signal);
    }
  }

  // Stops the ranks and this process, until this one is continued.
  void Suspend() const {
    Forward(SIGTSTP);
    sigset_t stop;
    sigemptyset(&stop);
    sigaddset(&stop, SIGTSTP);
    raise(SIGTSTP);
    sigprocmask(SIG_UNBLOCK, &stop, nullptr);
    sigprocmask(SIG_BLOCK, &stop, nullptr);
    Forward(SIGCONT);
  }

  // Returns whether `which`, as waitpid takes it, had ended.
  bool Reap(pid_t which) {
    int status = 0;
    const pid_t pid = waitpid(which, &status, WNOHANG);
    if (pid <= 0) return false;
    inherited_.erase(pid);
    replacer_.OnEnd(pid, status);
    sweeper_.Forget(pid);
    if (const auto rank = ranks_.extract(pid); rank && status != 0)
      OnFailure(rank.mapped(), pid, status);
    return true;
  }

  // Peers can notice that a rank was killed, and exit, before the kernel has
  // done with it. So one that was dying by then takes the place of an exit.
  void OnFailure(int rank, pid_t pid, int status) {
    if (!failure_ && WIFEXITED(status)) {
      for (const auto& [peer, unused] : ranks_) {
        if (IsDying(peer)) suspects_.insert(peer);
      }
    }
    if (!failure_ || (WIFSIGNALED(status) && suspects_.contains(pid))) {
      failure_ = RankFailure(rank, pid, status);
      if (WIFSIGNALED(status)) suspects_.clear();
    }
  }

  // Sends `left` whichever signal is due.
  void End(std::set<pid_t> left) {
    const Clock::time_point now = Clock::now();
    if (!kill_at_) {
      // To many programs, a second signal means to give up saving.
      terminate_at_ = std::max(now + kTimeToReport, saving_until_);
      kill_at_ = *terminate_at_ + kTimeToExit;
    }
    for (const auto& [pid, rank] : ranks_) left.insert(pid);
    if (now >= *kill_at_) {
      // One that has become another user's cannot be ended, or waited for.
      for (const pid_t pid : left) {
        if (kill(pid, SIGKILL) != 0) inherited_.insert(pid);
      }
    } else if (terminate_at_ && now >= *terminate_at_) {
      terminate_at_.reset();
      for (const pid_t pid : left) {
        kill(pid, SIGTERM);
        kill(pid, SIGCONT);
      }
    }
  }

  const JobOptions options_;
  const sigset_t awaited_ = AwaitedSignals();
  sigset_t first_mask_;
  Sweeper sweeper_;
  // Children that are not the job's, such as the tee of `> >(tee log)`.
  std::set<pid_t> inherited_;
  std::map<pid_t, int> ranks_;  // Those not yet reaped.
  Replacer replacer_{options_, ranks_, [this](const Identity& identity) {
                       return Start(identity);
                     }};

  std::optional<Failure> failure_;
  std::set<pid_t> suspects_;
  Clock::time_point saving_until_;
  std::optional<Clock::time_point> terminate_at_;
  std::optional<Clock::time_point> kill_at_;
};

}  // namespace

int RunJob(const JobOptions& options) {
  const std::optional<Failure> failure = Job(options).Run();
  return failure ? failure->Report() : 0;
}

}  // namespace run
