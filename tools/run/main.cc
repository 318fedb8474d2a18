// Runs a program as several processes of one host.

#include <charconv>
#include <cstdio>
#include <string>
#include <system_error>

#include "tools/run/failure.h"
#include "tools/run/job.h"

namespace run {
namespace {

constexpr int kMaxRanks = 1024;

constexpr char kHelp[] = R"(Usage: pardev_run -n N PROGRAM [ARG...]

Runs N copies of PROGRAM on this host, as the ranks of one job, with torchrun's
variables set. Forwards signals to them, and standard input to rank 0. The first
rank to fail ends the job, and gives it its exit status.

  pardev_run -n 2 pardev_train
  pardev_run -n 4 python train.py
)";

int Misuse(const std::string& message) {
  return Failure{2, message + "; usage: pardev_run -n N PROGRAM [ARG...]"}
      .Report();
}

bool ParseCount(const std::string& text, int& count) {
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, count);
  return error == std::errc() && stop == end && count >= 1 &&
         count <= kMaxRanks;
}

int Main(char* const* arguments) {
  JobOptions options;
  while (*arguments != nullptr && **arguments == '-') {
    const std::string flag = *arguments++;
    if (flag == "--") break;
    if (flag == "-h" || flag == "--help") {
      std::fputs(kHelp, stdout);
      return 0;
    }
    if (!flag.starts_with("-n") || flag == "-np") {
      return Misuse("unknown option " + flag);
    }
    std::string count = flag.substr(2);
    if (count.empty() && *arguments != nullptr) count = *arguments++;
    if (!ParseCount(count, options.size)) {
      return Misuse("-n: \"" + count + "\" is not an integer from 1 to " +
                    std::to_string(kMaxRanks));
    }
  }
  if (options.size == 0) return Misuse("-n is missing");
  if (*arguments == nullptr) return Misuse("the program is missing");
  options.command = arguments;
  return RunJob(options);
}

}  // namespace
}  // namespace run

int main(int, char** argv) { return run::Main(argv + 1); }
