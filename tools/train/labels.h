#ifndef PARDEV_TOOLS_TRAIN_LABELS_H_
#define PARDEV_TOOLS_TRAIN_LABELS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tools/train/arrays.h"

namespace train {

// Each example's class.
struct Labels {
  std::vector<int64_t> train;
  std::vector<int64_t> test;
  int64_t classes = 0;
  // Set if the two parts may number their classes differently.
  std::string warning;
};

// From numbers, or from one-hot rows. Refuses what cannot be a class.
absl::StatusOr<Labels> LabelsOf(const Array& train, const Array& test);

}  // namespace train

#endif  // PARDEV_TOOLS_TRAIN_LABELS_H_
