#ifndef PARDEV_EXAMPLES_TRAIN_DATASET_H_
#define PARDEV_EXAMPLES_TRAIN_DATASET_H_

#include <cstdint>
#include <filesystem>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace train {

inline constexpr int64_t kClasses = 10;

// Parallel tensors, with one copy for all CPUs and one on each GPU.
struct Examples {
  pardev::Tensor images;  // [count, features], of the file's element type.
  pardev::Tensor labels;  // int64[count], each below kClasses.
  pardev::Tensor center;  // float32[features], near the mean training image.
  int64_t count = 0;
  int64_t features = 0;
};

struct Dataset {
  Examples train;
  Examples test;
};

// Reads and checks the four IDX files in `folder` on `host`, a CPU.
absl::StatusOr<Dataset> LoadDataset(const std::filesystem::path& folder,
                                    pardev::Device& host,
                                    pardev::ParallelDevice& device);

struct Batch {
  pardev::Tensor images;  // float32, less the center; bytes over 255.
  pardev::Tensor labels;
};

absl::StatusOr<Batch> GatherBatch(pardev::Replica& replica,
                                  const Examples& examples,
                                  absl::Span<const int64_t> rows);

}  // namespace train

#endif  // PARDEV_EXAMPLES_TRAIN_DATASET_H_
