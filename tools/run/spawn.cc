#include "tools/run/spawn.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/types.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <string>
#include <string_view>
#include <variant>

#include "tools/run/environment.h"
#include "tools/run/failure.h"

namespace run {
namespace {

// As in a shell.
constexpr int kNotExecutable = 126;
constexpr int kNotFound = 127;

// Without its #! line, execvp would give even an executable one to the shell.
bool NeedsPython(const std::string& program) {
  if (!program.ends_with(".py")) return false;
  const int file = open(program.c_str(), O_RDONLY | O_NONBLOCK);
  if (file < 0) return false;
  char start[2];
  const bool names_interpreter = read(file, start, sizeof start) == 2 &&
                                 std::string_view(start, 2) == "#!";
  close(file);
  return !names_interpreter || access(program.c_str(), X_OK) != 0;
}

Failure ExecFailure(const std::string& program, int error) {
  std::string cause = std::strerror(error);
  if (error == ENOENT && program.find('/') == std::string::npos) {
    cause = "it is not on PATH";
    if (access(program.c_str(), F_OK) == 0) cause += "; write ./" + program;
  } else if (error == ENOENT && access(program.c_str(), F_OK) == 0) {
    cause = "its interpreter is missing";
  }
  return {error == ENOENT ? kNotFound : kNotExecutable,
          "cannot run " + program + ": " + cause};
}

// A terminal stops those of its session that read it from outside the
// foreground group, but not one that has given it up.
void LeaveJobControl() {
  setpgid(0, 0);
  const int terminal = open("/dev/tty", O_RDONLY | O_NONBLOCK);
  if (terminal < 0) return;
  ioctl(terminal, TIOCNOTTY);
  close(terminal);
}

// Returns only on a failure, with errno set.
void BecomeRank(const Identity& identity, char* const* command,
                const sigset_t& mask, pid_t launcher) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != launcher) raise(SIGKILL);
  LeaveJobControl();
  if (identity.rank != 0) {
    close(STDIN_FILENO);
    if (open("/dev/null", O_RDONLY) < 0) return;
  }
  SetOwnVariables(identity);
  // Drops a Ctrl-Z from before the change of group: the launcher, which is to
  // forward it, first waits for the exec.
  std::signal(SIGTSTP, std::signal(SIGTSTP, SIG_IGN));
  sigprocmask(SIG_SETMASK, &mask, nullptr);
  execvp(command[0], command);
}

}  // namespace

std::variant<pid_t, Failure> SpawnRank(const Identity& identity,
                                       char* const* command,
                                       const sigset_t& mask) {
  const std::string program = command[0];
  if (NeedsPython(program)) {
    return Failure{kNotExecutable, program +
                                       " is not a program; write `python " +
                                       program + "` in its place"};
  }
  int errors[2];
  if (pipe2(errors, O_CLOEXEC) != 0) return Failure::Cannot("open a pipe");
  const pid_t launcher = getpid();
  const pid_t child = fork();
  if (child == 0) {
    BecomeRank(identity, command, mask, launcher);
    const int error = errno;
    _exit(write(errors[1], &error, sizeof error) < 0 ? kNotExecutable : 0);
  }
  std::variant<pid_t, Failure> result = child;
  if (child < 0) result = Failure::Cannot("start " + NameOf(identity.rank));
  close(errors[1]);
  if (int error = 0; read(errors[0], &error, sizeof error) > 0) {
    waitpid(child, nullptr, 0);
    result = ExecFailure(program, error);
  }
  close(errors[0]);
  return result;
}

}  // namespace run
