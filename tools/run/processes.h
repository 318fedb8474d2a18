// What /proc tells of processes.

#ifndef PARDEV_TOOLS_RUN_PROCESSES_H_
#define PARDEV_TOOLS_RUN_PROCESSES_H_

#include <sys/types.h>

#include <functional>
#include <optional>
#include <set>
#include <string>

namespace run {

struct Process {
  pid_t pid = 0;
  pid_t parent = 0;
  pid_t group = 0;
  bool stopped = false;
  bool dying = false;   // Or dead.
  int wait_status = 0;  // Of one that is dying, once the kernel shows it.
};

// Nothing if it has gone.
std::optional<Process> ReadProcess(pid_t pid);

// The processes that `is_root` picks, and all their descendants.
std::set<pid_t> FindTrees(const std::function<bool(const Process&)>& is_root);

bool IsDying(pid_t pid);

// Of this process.
bool IsDescendant(pid_t pid);

// Whether `pid` was started with `entry`, a NAME=VALUE, in its environment.
bool WasStartedWith(pid_t pid, const std::string& entry);

}  // namespace run

#endif  // PARDEV_TOOLS_RUN_PROCESSES_H_
