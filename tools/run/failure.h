#ifndef PARDEV_TOOLS_RUN_FAILURE_H_
#define PARDEV_TOOLS_RUN_FAILURE_H_

#include <sys/types.h>
#include <sys/wait.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <optional>
#include <string>

namespace run {

inline void Say(const std::string& message) {
  std::fprintf(stderr, "pardev_run: %s\n", message.c_str());
}

inline std::string NameOf(std::optional<int> rank) {
  return rank ? "rank " + std::to_string(*rank) : "a spare";
}

inline std::string NameOf(std::optional<int> rank, pid_t pid) {
  return NameOf(rank) + " (pid " + std::to_string(pid) + ")";
}

inline std::string DescribeEnd(std::optional<int> rank, pid_t pid,
                               int wait_status) {
  if (WIFEXITED(wait_status)) {
    return NameOf(rank, pid) + " exited with status " +
           std::to_string(WEXITSTATUS(wait_status));
  }
  const int signal = WTERMSIG(wait_status);
  return NameOf(rank, pid) + " was killed by signal " + std::to_string(signal) +
         " (" + strsignal(signal) + ")";
}

// Why pardev_run ends with a status other than 0.
struct Failure {
  // Of a system call that has just set errno.
  static Failure Cannot(const std::string& action) {
    const char* const cause = std::strerror(errno);
    return {1, "cannot " + action + ": " + cause};
  }

  // Prints the message, and returns the status.
  int Report() const {
    Say(message);
    return status;
  }

  int status;
  std::string message;
};

}  // namespace run

#endif  // PARDEV_TOOLS_RUN_FAILURE_H_
