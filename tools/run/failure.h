#ifndef PARDEV_TOOLS_RUN_FAILURE_H_
#define PARDEV_TOOLS_RUN_FAILURE_H_

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <string>

namespace run {

// Why pardev_run ends with a status other than 0.
struct Failure {
  // Of a system call that has just set errno.
  static Failure Cannot(const std::string& action) {
    const char* const cause = std::strerror(errno);
    return {1, "cannot " + action + ": " + cause};
  }

  // Prints the message, and returns the status.
  int Report() const {
    std::fprintf(stderr, "pardev_run: %s\n", message.c_str());
    return status;
  }

  int status;
  std::string message;
};

}  // namespace run

#endif  // PARDEV_TOOLS_RUN_FAILURE_H_
