// Reads the four arrays of a data set, and makes sense of their values.

#ifndef PARDEV_TOOLS_TRAIN_ARRAYS_H_
#define PARDEV_TOOLS_TRAIN_ARRAYS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/tensor.h"
#include "tools/train/flags.h"

namespace train {

// A tensor in host memory, as its file had it.
struct Array {
  template <typename... Parts>
  absl::Status Error(const Parts&... parts) const {
    return absl::InvalidArgumentError(absl::StrCat(origin, ": ", parts...));
  }

  std::string origin;  // What errors call it.
  pardev::Tensor tensor;
  pardev::TensorSpec spec;
  int64_t rows = 0;   // Its first dimension.
  int64_t width = 0;  // The elements in a row; 0 if it has none.
};

struct Arrays {
  Array train_x;
  Array train_y;
  Array test_x;
  Array test_y;
};

// Reads them on `host`, a CPU. They are not empty, and their shapes fit
// together.
absl::StatusOr<Arrays> ReadArrays(const DataFlags& data, pardev::Device& host);

void ReadRow(const Array& array, int64_t row, std::vector<double>& values);

// Whether all columns are scaled alike, as those of images are.
bool SharesOneScale(const Array& inputs);

// For each column, the factor that brings its distance from `center` within 1.
// Refuses a value that is not finite.
absl::StatusOr<std::vector<float>> ScalesOf(const Array& inputs,
                                            const std::vector<double>& center);

// Refuses a value that is not finite as a float32.
absl::Status CheckFinite(const Array& inputs);

}  // namespace train

#endif  // PARDEV_TOOLS_TRAIN_ARRAYS_H_
