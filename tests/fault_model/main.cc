// Runs random programs with injected faults on random parallel devices, and
// compares them with a sequential reference. See CONTRIBUTING.md.

#include <malloc.h>
#include <unistd.h>

#include <cfenv>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "pardev/hosts/eager/context.h"
#include "tests/fault_model/child.h"
#include "tests/fault_model/kernels.h"
#include "tests/fault_model/program.h"
#include "tests/fault_model/trial.h"
#include "tests/support/opaque_device.h"
#include "tests/support/process_state.h"

namespace pardev::fault_model {
namespace {

constexpr int kProgramsPerSeed = 40;
// A seed takes milliseconds. SIGALRM ends a hang before a timeout can hide it.
constexpr unsigned kHangSeconds = 120;

// What a leak of a few bytes per fault would exceed in a long run. The resident
// size also holds what malloc keeps for its threads.
constexpr int64_t kHeapGrowthLimit = 1 << 20;
constexpr int64_t kResidentGrowthLimit = 32 << 20;

struct Usage {
  static Usage Measure() {
    // Joined threads linger in /proc for a moment.
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    const struct mallinfo2 heap = mallinfo2();
    int64_t total_pages = 0;
    int64_t resident_pages = 0;
    std::ifstream("/proc/self/statm") >> total_pages >> resident_pages;
    return {std::distance(
                std::filesystem::directory_iterator("/proc/self/task"), {}),
            static_cast<int64_t>(heap.uordblks + heap.hblkhd),
            resident_pages * getpagesize()};
  }

  std::string ToString() const {
    return absl::StrCat(threads, " threads, ", heap_bytes >> 10,
                        " KiB of heap, ", resident_bytes >> 10,
                        " KiB resident");
  }

  int64_t threads;
  int64_t heap_bytes;
  int64_t resident_bytes;
};

class Campaign {
 public:
  Campaign()
      : context_(
            Context::Create({.memory_limit = 1 << 30, .cache_limit = 16 << 10})
                .value()),
        inner_(ParallelDevice::Create({Cpu(0), Cpu(1)}).value()),
        lasting_(ParallelDevice::Create({inner_, Cpu(2)}).value()) {}

  // A quarter of the seeds share one device, to show what builds up in it.
  void RunSeed(uint64_t seed) {
    alarm(kHangSeconds);
    Random random(seed);
    LimitToAvx2(Happens(random, 2, "seeds limited to AVX2"));
    std::optional<testing::SignalStorm> storm;
    if (Happens(random, 3, "seeds under signals")) {
      storm.emplace(absl::Microseconds(200 + random.Below(800)));
    }
    if (Happens(random, 10, "devices without threads")) CheckWithoutThreads();
    if (Happens(random, 10, "child processes") && !ChildEndsCleanly(seed)) {
      std::cerr << "seed " << seed << ": the child process failed\n";
      std::_Exit(EXIT_FAILURE);
    }
    const std::shared_ptr<ParallelDevice> device =
        random.OneIn(4) ? lasting_ : DrawDevice(random, 1 + random.Below(16));
    std::deque<std::unique_ptr<Trial>> pending;
    for (int i = 0; i < kProgramsPerSeed; ++i) {
      constexpr int kRoundings[] = {FE_TONEAREST, FE_UPWARD, FE_DOWNWARD,
                                    FE_TOWARDZERO};
      std::optional<testing::OddFloatMode> mode;
      if (Happens(random, 4, "programs in another floating-point mode")) {
        mode.emplace(kRoundings[random.Below(std::size(kRoundings))]);
      }
      auto trial = std::make_unique<Trial>(
          *device, *inner_, DrawProgram(random, device->size()),
          absl::StrCat("seed ", seed, ", program ", i));
      if (random.OneIn(2)) {
        trial->Start();
        pending.push_back(std::move(trial));
      } else {
        random.OneIn(5) ? trial->RunOpByOp() : trial->Run();
        Count(*trial);
      }
      Meddle(random, *device, pending);
    }
    for (const std::unique_ptr<Trial>& trial : pending) {
      trial->Join();
      Count(*trial);
    }
  }

  int64_t faults() const { return faults_; }

  void Report() const {
    std::cout << programs_ << " programs, " << faults_ << " faults\n";
    for (const auto& [name, count] : by_kind_) {
      std::cout << "  " << name << ": " << count << '\n';
    }
    for (const auto& [name, count] : conditions_) {
      std::cout << count << ' ' << name << '\n';
    }
  }

 private:
  bool Happens(Random& random, int one_in, const char* condition) {
    const bool happens = random.OneIn(one_in);
    if (happens) ++conditions_[condition];
    return happens;
  }

  // No new device can be made, and an old one works.
  void CheckWithoutThreads() {
    const testing::NoNewThreads limit;
    if (absl::IsResourceExhausted(
            ParallelDevice::Create({Cpu(0), Cpu(1)}).status()) &&
        lasting_->Run(CheckFloatSum).ok() && lasting_->Synchronize().ok()) {
      return;
    }
    std::cerr << "a limit on threads had the wrong effect\n";
    std::_Exit(EXIT_FAILURE);
  }

  std::shared_ptr<Device> Cpu(int index) {
    return context_->FindDevice(absl::StrCat("cpu:", index)).value();
  }

  // Components may be nested, repeated or opaque.
  std::shared_ptr<ParallelDevice> DrawDevice(Random& random, int replicas) {
    std::vector<std::shared_ptr<Device>> components;
    while (replicas > 0) {
      const int index = random.Below(12);
      if (random.OneIn(8)) {
        const int nested = 1 + random.Below(replicas);
        components.push_back(DrawDevice(random, nested));
        replicas -= nested;
        continue;
      }
      components.push_back(random.OneIn(8)
                               ? std::make_shared<testing::OpaqueDevice>(
                                     absl::StrCat("OPAQUE:", index), Cpu(index))
                               : Cpu(index));
      --replicas;
    }
    return ParallelDevice::Create(components,
                                  {.max_pending = 1 + random.Below(8)})
        .value();
  }

  // Cancels, drops or joins pending executions, in any order.
  void Meddle(Random& random, ParallelDevice& device,
              std::deque<std::unique_ptr<Trial>>& pending) {
    while (!pending.empty() && (pending.size() > 4 || random.OneIn(2))) {
      const auto chosen = pending.begin() + random.Below(std::ssize(pending));
      Trial& trial = **chosen;
      if (random.OneIn(30)) {
        for (const auto& other : pending) other->AllowCancellation();
        device.CancelAll();
      } else if (random.OneIn(6)) {
        std::this_thread::sleep_for(
            std::chrono::microseconds(random.Below(50)));
        trial.Cancel();
      }
      random.OneIn(20) ? trial.Drop() : trial.Join();
      Count(trial);
      pending.erase(chosen);
    }
  }

  // Only a fault that struck, and was reported, counts.
  void Count(const Trial& trial) {
    ++programs_;
    if (trial.stopped_process()) ++conditions_["stops of the process"];
    if (!trial.failed()) return;
    ++faults_;
    ++by_kind_[trial.cancelled() ? "cancellation" : FaultName(trial.fault())];
  }

  const std::unique_ptr<Context> context_;
  const std::shared_ptr<ParallelDevice> inner_;
  const std::shared_ptr<ParallelDevice> lasting_;
  int64_t programs_ = 0;
  int64_t faults_ = 0;
  std::map<std::string, int64_t> by_kind_;
  std::map<std::string, int64_t> conditions_;
};

int Main(int argc, char** argv) {
  uint64_t first_seed = 0;
  int64_t faults = 3000;
  bool check_memory = false;
  CLI::App app("Runs seeds in order until enough injected faults have struck.");
  app.add_option("--seed", first_seed, "The first seed")->capture_default_str();
  app.add_option("--faults", faults, "When to stop")->capture_default_str();
  app.add_flag("--check-memory", check_memory,
               "Fail if memory grows after the first tenth of the run");
  bool is_child = false;
  app.add_flag("--child", is_child, "Run the child process of the first seed");
  CLI11_PARSE(app, argc, argv);

  if (is_child) RunChild(first_seed);
  PrepareKernels();
  Campaign campaign;
  uint64_t seed = first_seed;
  while (campaign.faults() * 10 < faults) campaign.RunSeed(seed++);
  const Usage early = Usage::Measure();
  while (campaign.faults() < faults) campaign.RunSeed(seed++);
  const Usage late = Usage::Measure();

  std::cout << "seeds " << first_seed << " to " << seed - 1 << ": ";
  campaign.Report();
  std::cout << "after a tenth: " << early.ToString() << '\n'
            << "at the end: " << late.ToString() << '\n';
  const bool memory_grew =
      late.heap_bytes > early.heap_bytes + kHeapGrowthLimit ||
      late.resident_bytes > early.resident_bytes + kResidentGrowthLimit;
  if (late.threads > early.threads || (check_memory && memory_grew)) {
    std::cerr << "memory or threads grew\n";
    return EXIT_FAILURE;
  }
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace pardev::fault_model

int main(int argc, char** argv) {
  return pardev::fault_model::Main(argc, argv);
}
