// Reads IDX, the format of MNIST and Fashion-MNIST. A file or a folder
// is a path or a URL, as docs/storage.md describes. Every call blocks.

#ifndef PARDEV_TRAINING_IDX_H_
#define PARDEV_TRAINING_IDX_H_

#include <filesystem>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "pardev/io/file_system.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {

// Reads an IDX file, gzip or plain whatever its name, into a tensor on `device`
// with the file's element type and shape. The header is checked against
// what the file holds before the tensor is allocated, so gzip is unpacked
// twice. From a pipe, memory grows with the bytes that arrive.
//
// Every error names the file. DATA_LOSS if it is truncated, corrupt or longer
// than its header says; INVALID_ARGUMENT if it is not IDX.
absl::StatusOr<Tensor> ReadIdx(const std::filesystem::path& file,
                               Device& device);
absl::StatusOr<Tensor> ReadIdx(const std::filesystem::path& file,
                               Device& device, const IoOptions& io);

// Finds the file that `name`, such as "train-images-idx3-ubyte", stands for in
// `folder`. It may have ".gz" appended, and ".idx" in place of "-idx".
// NOT_FOUND if there is none.
absl::StatusOr<std::filesystem::path> FindIdx(
    const std::filesystem::path& folder, absl::string_view name);

struct IdxSet {
  std::filesystem::path train_images;
  std::filesystem::path train_labels;
  std::filesystem::path test_images;
  std::filesystem::path test_labels;
};

// Finds a data set whose files are named as those of MNIST, EMNIST or QMNIST.
// `place` is their folder, one up to two levels above it, or what their paths
// begin with, such as "raw/emnist-digits". NOT_FOUND names a missing file, and
// INVALID_ARGUMENT lists the sets if there are several.
absl::StatusOr<IdxSet> FindIdxSet(const std::filesystem::path& place,
                                  const IoOptions& io = {});

}  // namespace pardev

#endif  // PARDEV_TRAINING_IDX_H_
