// The linker puts these between pardev_train and the library, for
// tests/python/test_replacement.py. FAULTS lists what strikes, as
// INCARNATION:POINT:COUNT:ACTION. The count is of the process's steps, or at
// "transfer" of its broadcasts. It is killed, stops, or "misses" a barrier that
// the others pass.

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstddef>
#include <cstdlib>
#include <string>
#include <tuple>

#include "absl/status/status.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "collectives/shared_memory/reduce_kernel.h"
#include "hosts/eager/cpu/training_loops.h"
#include "pardev/collectives/communicator.h"

namespace pardev::internal {
namespace {

std::atomic<int> steps = 0;
std::atomic<int> broadcasts = 0;
std::atomic<bool> is_reducing = false;

// True if the process is to miss the result.
bool Strike(const char* point, int count) {
  const char* const faults = std::getenv("FAULTS");
  const char* const incarnation = std::getenv("PARDEV_INCARNATION");
  if (faults == nullptr || incarnation == nullptr) return false;
  const auto is_due = [&](const char* action) {
    return absl::StrContains(
        absl::StrCat(" ", faults),
        absl::StrCat(" ", incarnation, ":", point, ":", count, ":", action));
  };
  if (is_due("kill")) std::raise(SIGKILL);
  if (is_due("stop")) std::raise(SIGSTOP);
  return is_due("miss");
}

}  // namespace

// Declares the library's function as Real`name`, and begins its stand-in.
#define PARDEV_WRAP(result, name, symbol, ...)             \
  result Real##name(__VA_ARGS__) asm("__real_" symbol);    \
  result Wrapped##name(__VA_ARGS__) asm("__wrap_" symbol); \
  result Wrapped##name(__VA_ARGS__)

PARDEV_WRAP(
    absl::Status, AllReduce,
    "_ZN6pardev12Communicator9AllReduceEPKvPvRKNS_10TensorSpecENS_9ReductionE",
    Communicator* self, const void* input, void* output, const TensorSpec& spec,
    Reduction reduction) {
  // Only the gradient is so large.
  if (spec.ByteSize().value_or(0) < 4096)
    return RealAllReduce(self, input, output, spec, reduction);
  Strike("before", ++steps);
  is_reducing = true;
  absl::Status status = RealAllReduce(self, input, output, spec, reduction);
  is_reducing = false;
  Strike("after", steps);
  return status;
}

// The gradient of a sharded optimizer.
PARDEV_WRAP(absl::Status, ReduceScatter,
            "_ZN6pardev12Communicator13ReduceScatterEPKvPvRKNS_10TensorSpecENS_"
            "9ReductionE",
            Communicator* self, const void* input, void* output,
            const TensorSpec& spec, Reduction reduction) {
  Strike("before", ++steps);
  return RealReduceScatter(self, input, output, spec, reduction);
}

PARDEV_WRAP(void, Reduce,
            "_ZN6pardev8internal14ReduceElementsERKNS0_15ReduceArgumentsE",
            const ReduceArguments& arguments) {
  RealReduce(arguments);
  if (is_reducing) Strike("inside", steps);
}

// A step's first is the one between the update's checks and its writes.
PARDEV_WRAP(absl::Status, Barrier, "_ZN6pardev12Communicator7BarrierEv",
            Communicator* self) {
  static std::atomic<int> last_step = 0;
  absl::Status status = RealBarrier(self);
  if (access("model", F_OK) == 0) Strike("saved", steps);
  if (last_step.exchange(steps) != steps && Strike("barrier", steps))
    return absl::UnavailableError("a process has died");
  return status;
}

PARDEV_WRAP(const cpu::AllTrainingLoops&, Loops,
            "_ZN6pardev8internal3cpu17BestTrainingLoopsEv") {
  static const cpu::AllTrainingLoops loops = [] {
    cpu::AllTrainingLoops copy = RealLoops();
    // Adam's, which is called for one variable after another.
    std::get<0>(copy).update[2] = [](auto... arguments) {
      std::get<0>(RealLoops()).update[2](arguments...);
      Strike("update", steps);
    };
    return copy;
  }();
  return loops;
}

PARDEV_WRAP(absl::Status, Broadcast,
            "_ZN6pardev12Communicator9BroadcastEPKvPvRKNS_10TensorSpecEi",
            Communicator* self, const void* input, void* output,
            const TensorSpec& spec, int root) {
  Strike("transfer", ++broadcasts);
  return RealBroadcast(self, input, output, spec, root);
}

}  // namespace pardev::internal
