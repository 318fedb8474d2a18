#ifndef PARDEV_TOOLS_TRAIN_DATASET_H_
#define PARDEV_TOOLS_TRAIN_DATASET_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "tools/train/flags.h"

namespace train {

// Saved with the model, so that it can be applied to other data.
inline constexpr char kCenterName[] = "input.center";
inline constexpr char kScaleName[] = "input.scale";

// Parallel tensors, with one copy for all CPUs and one on each GPU.
struct Examples {
  pardev::Tensor inputs;  // [count, features], of the file's element type.
  pardev::Tensor labels;  // int64[count].
  int64_t count = 0;
  // Tells them from other examples. Empty unless it was asked for.
  std::string fingerprint;
};

struct Dataset {
  Examples train;
  Examples test;
  int64_t features = 0;
  int64_t classes = 0;
  std::string warning;  // Or empty.
  bool shares_one_scale = false;
  // The model sees (input - center) * scale. Both are float32[features], but
  // the center is float64 if the data lies far from 0 for its spread.
  pardev::Tensor center;
  pardev::Tensor scale;
};

// Reads and checks the data on `host`, a CPU. Involves no other process.
absl::StatusOr<Dataset> LoadDataset(const DataFlags& flags, bool fingerprints,
                                    pardev::Device& host,
                                    pardev::ParallelDevice& device);

// The same data for another device, which shares its memory where it can.
absl::StatusOr<Dataset> MoveDataset(Dataset data,
                                    pardev::ParallelDevice& device);

struct Batch {
  pardev::Tensor inputs;  // float32, centered and scaled.
  pardev::Tensor labels;
};

// `examples` are one part of `data`.
absl::StatusOr<Batch> GatherBatch(pardev::Replica& replica, const Dataset& data,
                                  const Examples& examples,
                                  absl::Span<const int64_t> rows);

// Makes rows of the data's own type into the model's inputs.
absl::StatusOr<pardev::Tensor> ScaleInputs(pardev::Replica& replica,
                                           const Dataset& data,
                                           pardev::Tensor rows);

}  // namespace train

#endif  // PARDEV_TOOLS_TRAIN_DATASET_H_
