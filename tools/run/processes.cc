#include "tools/run/processes.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/types.h>
#include <unistd.h>

#include <cstdlib>
#include <functional>
#include <optional>
#include <set>
#include <sstream>
#include <string>
#include <vector>

namespace run {
namespace {

// The kernel's PF_EXITING and PF_SIGNALED.
constexpr unsigned kDyingFlags = 0x4 | 0x400;

// Of /proc/PID/stat, from 1.
constexpr int kFlagsField = 9;
constexpr int kExitCodeField = 52;

// Empty if the process has gone.
std::string ReadProcFile(pid_t pid, const char* name) {
  const std::string path = "/proc/" + std::to_string(pid) + "/" + name;
  const int file = open(path.c_str(), O_RDONLY);
  if (file < 0) return "";
  std::string text;
  char block[4096];
  for (ssize_t count; (count = read(file, block, sizeof block)) > 0;) {
    text.append(block, count);
  }
  close(file);
  return text;
}

std::vector<Process> ListProcesses() {
  std::vector<Process> processes;
  DIR* const folder = opendir("/proc");
  if (folder == nullptr) return processes;
  while (const dirent* entry = readdir(folder)) {
    const auto pid =
        static_cast<pid_t>(std::strtol(entry->d_name, nullptr, 10));
    if (pid <= 0) continue;
    if (const auto process = ReadProcess(pid)) processes.push_back(*process);
  }
  closedir(folder);
  return processes;
}

}  // namespace

std::optional<Process> ReadProcess(pid_t pid) {
  const std::string text = ReadProcFile(pid, "stat");
  std::istringstream fields(text.substr(text.rfind(')') + 1));
  Process process = {.pid = pid};
  char state = 0;
  int unused = 0;
  unsigned flags = 0;
  fields >> state >> process.parent >> process.group >> unused >> unused >>
      unused >> flags;
  if (!fields) return std::nullopt;
  process.dying = state == 'Z' || (flags & kDyingFlags) != 0;
  process.stopped = state == 'T' || state == 't';
  std::string skipped;
  for (int field = kFlagsField + 1; field < kExitCodeField; ++field)
    fields >> skipped;
  fields >> process.wait_status;
  return process;
}

std::set<pid_t> FindTrees(const std::function<bool(const Process&)>& is_root) {
  const std::vector<Process> processes = ListProcesses();
  std::set<pid_t> found;
  for (const Process& process : processes) {
    if (is_root(process)) found.insert(process.pid);
  }
  for (size_t known = 0; known != found.size();) {
    known = found.size();
    for (const Process& process : processes) {
      if (found.contains(process.parent)) found.insert(process.pid);
    }
  }
  return found;
}

bool IsDying(pid_t pid) { return ReadProcess(pid).value_or(Process()).dying; }

bool IsDescendant(pid_t pid) {
  while (pid > 0) {
    pid = ReadProcess(pid).value_or(Process()).parent;
    if (pid == getpid()) return true;
  }
  return false;
}

bool WasStartedWith(pid_t pid, const std::string& entry) {
  return ('\0' + ReadProcFile(pid, "environ")).find('\0' + entry + '\0') !=
         std::string::npos;
}

}  // namespace run
