#include "dataset.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/idx.h"

namespace train {
namespace {

namespace ops = pardev::ops;
using pardev::DType;
using pardev::Tensor;

struct IdxFile {
  std::filesystem::path path;
  Tensor tensor;
  pardev::TensorSpec spec;

  template <typename... Parts>
  absl::Status Error(const Parts&... parts) const {
    return absl::InvalidArgumentError(
        absl::StrCat(path.string(), ": ", parts...));
  }
};

absl::StatusOr<IdxFile> Read(const std::filesystem::path& folder,
                             absl::string_view name, pardev::Device& device) {
  IdxFile file;
  PARDEV_ASSIGN_OR_RETURN(file.path, pardev::FindIdx(folder, name));
  PARDEV_ASSIGN_OR_RETURN(file.tensor, pardev::ReadIdx(file.path, device));
  PARDEV_ASSIGN_OR_RETURN(file.spec, file.tensor->spec());
  return file;
}

absl::StatusOr<Tensor> CheckedLabels(const IdxFile& file, int64_t images) {
  if (file.spec.shape.size() != 1 || pardev::IsFloat(file.spec.dtype)) {
    return file.Error("holds ", file.spec.ToString(),
                      ", not a list of integer labels");
  }
  if (file.spec.shape[0] != images) {
    return file.Error("holds ", file.spec.shape[0], " labels for ", images,
                      " images");
  }
  PARDEV_ASSIGN_OR_RETURN(Tensor labels, ops::Cast(*file.tensor->device(),
                                                   file.tensor, DType::kInt64));
  PARDEV_ASSIGN_OR_RETURN(const std::vector<int64_t> values,
                          pardev::ToVector<int64_t>(labels));
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i] < 0 || values[i] >= kClasses) {
      return file.Error("label ", values[i], " of example ", i,
                        " is out of range; the classes are 0 to ",
                        kClasses - 1);
    }
  }
  return labels;
}

// Copies `tensor` once to each device, however often that is listed.
absl::StatusOr<Tensor> Distribute(const Tensor& tensor,
                                  pardev::ParallelDevice& device) {
  std::map<pardev::Device*, Tensor> copies;
  pardev::Tensors parts;
  for (const auto& component : device.replica_devices()) {
    Tensor& copy = copies[component.get()];
    if (copy == nullptr) {
      PARDEV_ASSIGN_OR_RETURN(copy, component->CopyIn(tensor));
    }
    parts.push_back(copy);
  }
  return device.Pack(parts);
}

absl::StatusOr<Examples> LoadExamples(const std::filesystem::path& folder,
                                      absl::string_view split,
                                      pardev::Device& host,
                                      pardev::ParallelDevice& device) {
  PARDEV_ASSIGN_OR_RETURN(
      const IdxFile image_file,
      Read(folder, absl::StrCat(split, "-images-idx3-ubyte"), host));
  PARDEV_ASSIGN_OR_RETURN(const int64_t pixels,
                          pardev::ElementCount(image_file.spec.shape));
  if (image_file.spec.shape.size() < 2 || pixels == 0) {
    return image_file.Error("holds no images, but ",
                            image_file.spec.ToString());
  }
  Examples examples;
  examples.count = image_file.spec.shape[0];
  examples.features = pixels / examples.count;
  PARDEV_ASSIGN_OR_RETURN(const Tensor images,
                          ops::Reshape(host, image_file.tensor,
                                       {examples.count, examples.features}));
  PARDEV_ASSIGN_OR_RETURN(examples.images, Distribute(images, device));

  PARDEV_ASSIGN_OR_RETURN(
      const IdxFile label_file,
      Read(folder, absl::StrCat(split, "-labels-idx1-ubyte"), host));
  PARDEV_ASSIGN_OR_RETURN(const Tensor labels,
                          CheckedLabels(label_file, examples.count));
  PARDEV_ASSIGN_OR_RETURN(examples.labels, Distribute(labels, device));
  return examples;
}

// The mean of evenly spaced images. Pixels that are all positive make SGD
// swing; subtracting this steadies it.
absl::StatusOr<Tensor> Center(pardev::ParallelDevice& device,
                              const Examples& examples) {
  constexpr int64_t kMaxSample = 1000;
  const int64_t size = std::min(kMaxSample, examples.count);
  std::vector<int64_t> rows(size);
  for (int64_t i = 0; i < size; ++i) rows[i] = i * examples.count / size;
  PARDEV_ASSIGN_OR_RETURN(const Tensor indices,
                          pardev::MakeTensor<int64_t>(device, rows));
  PARDEV_ASSIGN_OR_RETURN(Tensor sample,
                          ops::Gather(device, examples.images, indices));
  PARDEV_ASSIGN_OR_RETURN(sample, ops::Cast(device, sample, DType::kFloat32));
  return ops::Mean(device, sample, {0});
}

}  // namespace

absl::StatusOr<Dataset> LoadDataset(const std::filesystem::path& folder,
                                    pardev::Device& host,
                                    pardev::ParallelDevice& device) {
  Dataset data;
  PARDEV_ASSIGN_OR_RETURN(data.train,
                          LoadExamples(folder, "train", host, device));
  PARDEV_ASSIGN_OR_RETURN(data.test,
                          LoadExamples(folder, "t10k", host, device));
  if (data.train.features != data.test.features) {
    return absl::InvalidArgumentError(absl::StrCat(
        folder.string(), ": training images have ", data.train.features,
        " pixels, but test images have ", data.test.features));
  }
  PARDEV_ASSIGN_OR_RETURN(data.train.center, Center(device, data.train));
  data.test.center = data.train.center;
  return data;
}

absl::StatusOr<Batch> GatherBatch(pardev::Replica& replica,
                                  const Examples& examples,
                                  absl::Span<const int64_t> rows) {
  PARDEV_ASSIGN_OR_RETURN(const Tensor indices,
                          pardev::MakeTensor(replica.device(), rows));
  Batch batch;
  PARDEV_ASSIGN_OR_RETURN(batch.labels,
                          ops::Gather(replica, examples.labels, indices));
  PARDEV_ASSIGN_OR_RETURN(const Tensor pixels,
                          ops::Gather(replica, examples.images, indices));
  PARDEV_ASSIGN_OR_RETURN(batch.images,
                          ops::Cast(replica, pixels, DType::kFloat32));
  PARDEV_ASSIGN_OR_RETURN(batch.images,
                          ops::Sub(replica, batch.images, examples.center));
  if (pixels->dtype() == DType::kUint8) {
    PARDEV_ASSIGN_OR_RETURN(const Tensor scale,
                            ops::Fill(replica, {DType::kFloat32}, 1.0 / 255));
    PARDEV_ASSIGN_OR_RETURN(batch.images,
                            ops::Mul(replica, batch.images, scale));
  }
  return batch;
}

}  // namespace train
