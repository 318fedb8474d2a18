#ifndef PARDEV_TOOLS_RUN_SWEEPER_H_
#define PARDEV_TOOLS_RUN_SWEEPER_H_

#include <sys/types.h>

#include <optional>
#include <string>

#include "tools/run/failure.h"

namespace run {

// A process that kills what is left of the job if the launcher is killed. It is
// neither the launcher's child nor in its session.
class Sweeper {
 public:
  Sweeper() = default;
  Sweeper(const Sweeper&) = delete;
  Sweeper& operator=(const Sweeper&) = delete;
  // Dismisses the process, and waits for it.
  ~Sweeper();

  // It will kill the processes that have `mark` in their environment or are in
  // a watched process group, and their descendants. Then it will remove
  // `folder`, unless that is empty.
  std::optional<Failure> Start(const std::string& mark,
                               const std::string& folder);

  void Watch(pid_t group) const { Send(group); }
  // Once the id may be given to another process.
  void Forget(pid_t group) const { Send(-group); }

 private:
  void Send(pid_t message) const;

  int socket_ = -1;
};

}  // namespace run

#endif  // PARDEV_TOOLS_RUN_SWEEPER_H_
