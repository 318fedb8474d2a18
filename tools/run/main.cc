// Runs a program as several processes of one host.

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <iterator>
#include <string>
#include <string_view>
#include <system_error>

#include "collectives/distributed/roster.h"
#include "tools/run/failure.h"
#include "tools/run/job.h"

namespace run {
namespace {

constexpr int kMaxRanks = pardev::internal::distributed::Roster::kMaxRanks;
constexpr int kMaxReplacements = 1'000'000;

constexpr char kHelp[] = R"(Usage: pardev_run -n N [OPTION...] PROGRAM [ARG...]

Runs N copies of PROGRAM on this host, as the ranks of one job, with torchrun's
variables set. Forwards signals to them, and standard input to rank 0. The first
rank to fail ends the job, and gives it its exit status.

  --max-replacements N  Up to N times, replaces a rank that is killed, or silent
                        past the timeout, while the others keep running. The
                        program must rejoin, as pardev_train does.
  --spares N            Keeps N more copies started, to replace a rank sooner.

  pardev_run -n 2 pardev_train
  pardev_run -n 4 python train.py
  pardev_run -n 3 --max-replacements 9 --spares 1 pardev_train
)";

struct CountFlag {
  std::string_view name;
  int JobOptions::* count;
  int least;
  int most;
};

constexpr CountFlag kFlags[] = {
    {"-n", &JobOptions::size, 1, kMaxRanks},
    {"--max-replacements", &JobOptions::max_replacements, 0, kMaxReplacements},
    {"--spares", &JobOptions::spares, 0, kMaxRanks}};

int Misuse(const std::string& message) {
  return Failure{2, message + "; usage: pardev_run -n N PROGRAM [ARG...]"}
      .Report();
}

bool ParseCount(const std::string& text, const CountFlag& flag, int& count) {
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, count);
  return error == std::errc() && stop == end && count >= flag.least &&
         count <= flag.most;
}

int BadCount(const std::string& text, const CountFlag& flag) {
  return Misuse(std::string(flag.name) + ": \"" + text +
                "\" is not an integer from " + std::to_string(flag.least) +
                " to " + std::to_string(flag.most));
}

int Main(char* const* arguments) {
  JobOptions options;
  while (*arguments != nullptr && **arguments == '-') {
    const std::string word = *arguments++;
    if (word == "--") break;
    if (word == "-h" || word == "--help") {
      std::fputs(kHelp, stdout);
      return 0;
    }
    // As in -n2 and --spares=2.
    const bool is_long = word.starts_with("--");
    const std::string name = word.substr(0, is_long ? word.find('=') : 2);
    const auto* const flag = std::ranges::find(kFlags, name, &CountFlag::name);
    if (flag == std::end(kFlags) || word == "-np")
      return Misuse("unknown option " + word);
    std::string count;
    if (word != name) {
      count = word.substr(name.size() + (is_long ? 1 : 0));
    } else if (*arguments != nullptr) {
      count = *arguments++;
    }
    if (!ParseCount(count, *flag, options.*flag->count))
      return BadCount(count, *flag);
  }
  if (options.spares > 0 && options.max_replacements == 0)
    return Misuse("--spares needs --max-replacements");
  if (options.size == 0) return Misuse("-n is missing");
  if (*arguments == nullptr) return Misuse("the program is missing");
  options.command = arguments;
  return RunJob(options);
}

}  // namespace
}  // namespace run

int main(int, char** argv) { return run::Main(argv + 1); }
