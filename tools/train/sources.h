// Finds and reads the files that --data and --predict name.

#ifndef PARDEV_TOOLS_TRAIN_SOURCES_H_
#define PARDEV_TOOLS_TRAIN_SOURCES_H_

#include "absl/status/statusor.h"
#include "pardev/parallel_device/device.h"
#include "tools/train/arrays.h"
#include "tools/train/flags.h"

namespace train {

// Reads IDX files, or a safetensors file, on `host`, a CPU. The arrays are of
// real types, and otherwise unchecked.
absl::StatusOr<Arrays> ReadDataFiles(const DataFlags& data,
                                     pardev::Device& host);

// The same for examples without labels: one IDX file, the test inputs of a data
// set, or the only tensor of a file.
absl::StatusOr<Array> ReadInputs(const DataFlags& data, pardev::Device& host);

}  // namespace train

#endif  // PARDEV_TOOLS_TRAIN_SOURCES_H_
