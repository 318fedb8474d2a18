// What pardev_train prints.

#ifndef PARDEV_TOOLS_TRAIN_REPORT_H_
#define PARDEV_TOOLS_TRAIN_REPORT_H_

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace train {

struct EpochReport {
  int epoch = 0;        // Counted from 1.
  double loss = 0;      // The mean over the epoch's training examples.
  double accuracy = 0;  // On the test set.
  double samples_per_second = 0;
  int64_t skipped_steps = 0;  // So far, for a gradient that was not finite.
};

// Prints one line on stdout, if `is_due`, which is asked right before the
// write. Fails if it cannot be written.
absl::Status PrintEpoch(const EpochReport& report, bool json,
                        absl::FunctionRef<bool()> is_due);

// Prints one line on stderr.
void PrintMessage(absl::string_view message);

// Shows an epoch's progress on stderr, if that is a terminal, until destroyed.
class ProgressBar {
 public:
  ProgressBar(int epoch, int epochs);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void Update(int64_t done, int64_t total);

  // Makes way for a line that another thread prints.
  static void Erase();

 private:
  int epoch_;
  int epochs_;
  bool visible_;
  int64_t shown_percent_ = -1;
};

}  // namespace train

#endif  // PARDEV_TOOLS_TRAIN_REPORT_H_
