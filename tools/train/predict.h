#ifndef PARDEV_TOOLS_TRAIN_PREDICT_H_
#define PARDEV_TOOLS_TRAIN_PREDICT_H_

#include "absl/status/statusor.h"
#include "tools/train/flags.h"

namespace train {

// What --predict does: prints each example's class and probabilities on stdout.
// Under a launcher, only the first process does. Returns the exit status.
absl::StatusOr<int> Predict(const Flags& flags);

}  // namespace train

#endif  // PARDEV_TOOLS_TRAIN_PREDICT_H_
