#ifndef PARDEV_TOOLS_RUN_REPLACER_H_
#define PARDEV_TOOLS_RUN_REPLACER_H_

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "collectives/distributed/roster.h"
#include "tools/run/environment.h"
#include "tools/run/failure.h"
#include "tools/run/job.h"

namespace run {

// What --max-replacements and --spares do: holds the roster, and gives the rank
// of a dead or silent process to another. Without them it does nothing.
class Replacer {
 public:
  using Clock = std::chrono::steady_clock;
  // Gives nothing after a failure, which it reports.
  using Spawn = std::function<std::optional<pid_t>(const Identity&)>;

  // `ranks` has the process of each rank. This changes it, and it must outlive
  // this.
  Replacer(const JobOptions& options, std::map<pid_t, int>& ranks, Spawn spawn)
      : options_(options), ranks_(ranks), spawn_(std::move(spawn)) {}
  Replacer(const Replacer&) = delete;
  Replacer& operator=(const Replacer&) = delete;
  ~Replacer();  // Removes the folder.

  // Makes the job's folder, and names it in the environment.
  std::optional<Failure> Open();
  const std::string& folder() const { return folder_; }  // Or empty.

  // That of the first process of `rank`.
  Identity FirstOf(int rank) const;

  // For each child that has been reaped, before `ranks` loses it.
  void OnEnd(pid_t pid, int wait_status);

  // A rank that dies of a signal meant for the whole job is not replaced.
  void OnForward(int signal) { forwarded_.insert(signal); }
  // Time for which the job was suspended is no silence.
  void OnResume() { overdue_since_.reset(); }

  // Answers the ranks that wait, and starts spares. Returns the time after
  // which to call it again, if a signal will not do.
  std::optional<Clock::duration> Review();

  // From now on nobody is replaced. Ends the spares.
  void Close();

 private:
  using Roster = pardev::internal::distributed::Roster;

  struct Spare {
    pid_t pid;
    uint32_t incarnation;
  };

  bool is_open() const { return left_ > 0; }
  void ReplaceIfKilled(pid_t pid, int wait_status);
  void Replace(pid_t pid, const std::string& reason);
  void Kill(pid_t pid, int rank);
  void Spend(const std::string& news);
  void AnswerRanks();
  void ReplaceSilent(const std::set<pid_t>& missing);
  int MissingSpares() const;

  const JobOptions options_;
  std::map<pid_t, int>& ranks_;
  const Spawn spawn_;
  std::string folder_;
  Roster* roster_ = nullptr;
  int left_ = 0;  // Replacements.
  uint32_t incarnations_ = options_.size;
  std::set<int> forwarded_;
  std::set<pid_t> lingering_;

  std::deque<Spare> spares_;  // Oldest first.
  int wanted_spares_ = options_.spares;
  int killed_spares_ = 0;
  Clock::time_point spares_due_;

  // Since when some rank has waited for the next generation.
  std::optional<Clock::time_point> awaited_since_;
  std::optional<Clock::time_point> overdue_since_;
};

}  // namespace run

#endif  // PARDEV_TOOLS_RUN_REPLACER_H_
