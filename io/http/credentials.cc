#include "io/http/credentials.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/types.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "device_thread/descriptor.h"
#include "io/per_process.h"
#include "io/transfer.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/io/file_system.h"

namespace pardev::internal {
namespace {

// Both tools renew what has less than about four minutes left.
constexpr absl::Duration kCredentialAge = absl::Minutes(2);
constexpr absl::Duration kToolTimeout = absl::Minutes(1);

absl::StatusOr<pid_t> StartTool(std::vector<std::string> command, int output) {
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (std::string& word : command) argv.push_back(word.data());
  argv.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  for (const int unused : {STDIN_FILENO, STDERR_FILENO}) {
    posix_spawn_file_actions_addopen(&actions, unused, "/dev/null", O_RDWR, 0);
  }
  pid_t child = 0;
  const int error =
      posix_spawnp(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return absl::ErrnoToStatus(error, "cannot be run");
  return child;
}

absl::StatusOr<std::string> RunTool(const std::vector<std::string>& command,
                                    const IoOptions& io) {
  int ends[2] = {};
  if (pipe2(ends, O_CLOEXEC) != 0) {
    return absl::ErrnoToStatus(errno, "cannot be run");
  }
  const Descriptor output(ends[0]);
  PARDEV_ASSIGN_OR_RETURN(const pid_t child,
                          StartTool(command, Descriptor(ends[1]).descriptor()));
  std::string text;
  int status = 0;  // As it stays if the program ignores SIGCHLD.
  pollfd readable = {.fd = output.descriptor(), .events = POLLIN};
  // A daemon that the tool starts may keep the pipe open.
  for (bool ended = false;;) {
    if (!ended) ended = waitpid(child, &status, WNOHANG) != 0;
    if (!io.Check().ok()) {
      if (!ended) kill(child, SIGKILL);
      if (!ended) TEMP_FAILURE_RETRY(waitpid(child, nullptr, 0));
      return absl::DeadlineExceededError("did not finish");
    }
    const int ready = poll(&readable, 1, ended ? 0 : 5);
    if (ready == 0 && ended) break;
    if (ready <= 0) continue;
    char buffer[4096];
    const ssize_t got = read(readable.fd, buffer, sizeof(buffer));
    if (got > 0) text.append(buffer, got);
    if (got == 0) readable.fd = -1;
  }
  absl::StripAsciiWhitespace(&text);
  if (status == 0 && !text.empty()) return text;
  return absl::UnknownError("failed; run it to see why");
}

struct ToolCache {
  struct Entry {
    ToolOutput output;
    absl::Time time = absl::InfinitePast();
  };

  std::mutex mutex;  // Held while a tool runs.
  std::map<std::string, Entry> entries;
};

}  // namespace

absl::StatusOr<ToolOutput> AskTool(const std::vector<std::string>& command,
                                   bool refused, const IoOptions& io) {
  static auto& caches = *new PerProcess<ToolCache>();
  ToolCache& cache = caches.Get();
  const absl::Time asked = absl::Now();
  std::unique_lock lock(cache.mutex, std::defer_lock);
  while (!lock.try_lock()) {
    PARDEV_RETURN_IF_ERROR(io.Check());
    absl::SleepFor(absl::Milliseconds(1));
  }
  const std::string name = absl::StrJoin(command, " ");
  ToolCache::Entry& entry = cache.entries[absl::StrCat(
      name, " ", FirstVariable({"AWS_PROFILE"}), " ", FirstVariable({"PATH"}))];
  if (entry.time >= (refused ? asked : asked - kCredentialAge)) {
    return entry.output;
  }
  const absl::StatusOr<std::string> text = RunTool(
      command, {std::min(io.deadline, absl::Now() + kToolTimeout), io.stop});
  PARDEV_RETURN_IF_ERROR(io.Check());
  entry.time = absl::Now();
  if (text.ok()) {
    entry.output = {*text};
  } else {
    entry.output.failure =
        absl::StrCat("`", name, "` ", text.status().message());
  }
  return entry.output;
}

}  // namespace pardev::internal
