// Reads IDX, the format of MNIST and Fashion-MNIST.

#ifndef PARDEV_TRAINING_IDX_H_
#define PARDEV_TRAINING_IDX_H_

#include <filesystem>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {

// Reads an IDX file, gzip or plain whatever its name, into a tensor on `device`
// with the file's element type and shape. Blocks. The header is checked against
// what the file holds before the tensor is allocated, so gzip is unpacked
// twice. From a pipe, memory grows with the bytes that arrive.
//
// Every error names the file. DATA_LOSS if it is truncated, corrupt or longer
// than its header says; INVALID_ARGUMENT if it is not IDX.
absl::StatusOr<Tensor> ReadIdx(const std::filesystem::path& file,
                               Device& device);

// Finds the file that `name`, such as "train-images-idx3-ubyte", stands for in
// `folder`. It may have ".gz" appended, and ".idx" in place of "-idx".
// NOT_FOUND if there is none.
absl::StatusOr<std::filesystem::path> FindIdx(
    const std::filesystem::path& folder, absl::string_view name);

}  // namespace pardev

#endif  // PARDEV_TRAINING_IDX_H_
