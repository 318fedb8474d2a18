#include "tools/run/sweeper.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/types.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <system_error>

#include "tools/run/failure.h"
#include "tools/run/processes.h"

namespace run {
namespace {

constexpr pid_t kDismissal = 0;

void Sweep(int launcher, const std::string& mark, const std::string& folder) {
  std::set<pid_t> groups;
  for (pid_t message; read(launcher, &message, sizeof message) > 0;) {
    if (message == kDismissal) return;
    if (message > 0) groups.insert(message);
    if (message < 0) groups.erase(-message);
  }
  const auto in_job = [&](const Process& process) {
    return groups.contains(process.group) || WasStartedWith(process.pid, mark);
  };
  // Again and again, since a process may fork before it is hit.
  std::set<pid_t> killed;
  for (bool more = true; more;) {
    more = false;
    for (const pid_t pid : FindTrees(in_job)) {
      if (killed.insert(pid).second) more |= kill(pid, SIGKILL) == 0;
    }
  }
  std::error_code ignored;
  if (!folder.empty()) std::filesystem::remove_all(folder, ignored);
}

}  // namespace

Sweeper::~Sweeper() {
  if (socket_ < 0) return;
  Send(kDismissal);
  char none = 0;
  recv(socket_, &none, sizeof none, 0);
  close(socket_);
}

std::optional<Failure> Sweeper::Start(const std::string& mark,
                                      const std::string& folder) {
  // The kernel sweeps after the first process of a container.
  if (getpid() == 1) return std::nullopt;
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) {
    return Failure::Cannot("open a socket");
  }
  const pid_t child = fork();
  if (child == 0) {
    close(ends[0]);
    setsid();
    prctl(PR_SET_NAME, "pardev_sweeper");  // For `killall pardev_run` to miss.
    const pid_t sweeper = fork();
    if (sweeper == 0) Sweep(ends[1], mark, folder);
    _exit(sweeper < 0 ? errno : 0);
  }
  socket_ = ends[0];
  close(ends[1]);
  if (int status = 0; child > 0 && waitpid(child, &status, 0) == child) {
    if (status == 0) return std::nullopt;
    errno = WEXITSTATUS(status);
  }
  return Failure::Cannot("start a process");
}

void Sweeper::Send(pid_t message) const {
  if (socket_ >= 0) send(socket_, &message, sizeof message, MSG_NOSIGNAL);
}

}  // namespace run
