// Turns SIGINT and SIGTERM into a stop that all replicas make at the same step.

#ifndef PARDEV_TOOLS_TRAIN_SIGNALS_H_
#define PARDEV_TOOLS_TRAIN_SIGNALS_H_

#include <chrono>
#include <cstdint>

#include "absl/status/statusor.h"
#include "pardev/parallel_device/replica.h"

namespace train {

// From now on a signal is only noted. Another, a second or more later, ends the
// process at once.
void CatchSignals();

// Once nothing is left to save: lets a first signal end the process again.
void StopCatchingSignals();

// One replica's watch for a signal to any process.
class SignalPoll {
 public:
  // Every replica calls it before each step, and all get the same result: the
  // signal, or 0. Asking is a collective and drains a GPU's queue, so the
  // replicas agree to ask about 20 times a second.
  absl::StatusOr<int> Next(pardev::Replica& replica);

 private:
  int64_t interval_ = 1;  // In steps.
  int64_t steps_left_ = 1;
  std::chrono::steady_clock::time_point last_ =
      std::chrono::steady_clock::now();
};

}  // namespace train

#endif  // PARDEV_TOOLS_TRAIN_SIGNALS_H_
