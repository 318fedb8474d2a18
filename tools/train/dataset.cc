#include "tools/train/dataset.h"

#include <zlib.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/parallel_tensor.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "tools/train/arrays.h"
#include "tools/train/labels.h"

namespace train {
namespace {

namespace ops = pardev::ops;
using pardev::DType;
using pardev::Tensor;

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

template <typename T>
absl::StatusOr<Tensor> Distribute(const std::vector<T>& values,
                                  pardev::Device& host,
                                  pardev::ParallelDevice& device) {
  PARDEV_ASSIGN_OR_RETURN(const Tensor tensor,
                          pardev::MakeTensor<T>(host, values));
  return Distribute(tensor, device);
}

std::string Fingerprint(const Array& inputs,
                        const std::vector<int64_t>& labels) {
  const size_t bytes =
      inputs.rows * inputs.width * pardev::ElementSize(inputs.spec.dtype);
  uLong crc =
      crc32_z(0, static_cast<const Bytef*>(inputs.tensor->data()), bytes);
  crc = crc32_z(crc, reinterpret_cast<const Bytef*>(labels.data()),
                labels.size() * sizeof(int64_t));
  return absl::StrFormat("%s[%d, %d] with CRC %08x",
                         pardev::DTypeName(inputs.spec.dtype), inputs.rows,
                         inputs.width, crc);
}

absl::StatusOr<Examples> MakeExamples(const Array& inputs,
                                      const std::vector<int64_t>& labels,
                                      bool fingerprint,
                                      pardev::ParallelDevice& device) {
  pardev::Device& host = *inputs.tensor->device();
  Examples examples = {.count = inputs.rows};
  if (fingerprint) examples.fingerprint = Fingerprint(inputs, labels);
  PARDEV_ASSIGN_OR_RETURN(examples.labels, Distribute(labels, host, device));
  PARDEV_ASSIGN_OR_RETURN(
      const Tensor table,
      ops::Reshape(host, inputs.tensor, {inputs.rows, inputs.width}));
  PARDEV_ASSIGN_OR_RETURN(examples.inputs, Distribute(table, device));
  return examples;
}

// The mean of evenly spaced examples. Inputs that are all positive make SGD
// swing; subtracting this steadies it.
absl::StatusOr<std::vector<double>> Center(const Array& inputs, DType dtype) {
  constexpr int64_t kMaxSample = 1000;
  pardev::Device& host = *inputs.tensor->device();
  const int64_t size = std::min(kMaxSample, inputs.rows);
  std::vector<int64_t> rows(size);
  for (int64_t i = 0; i < size; ++i) rows[i] = i * inputs.rows / size;
  PARDEV_ASSIGN_OR_RETURN(const Tensor indices,
                          pardev::MakeTensor<int64_t>(host, rows));
  PARDEV_ASSIGN_OR_RETURN(Tensor sample,
                          ops::Gather(host, inputs.tensor, indices));
  PARDEV_ASSIGN_OR_RETURN(sample, ops::Cast(host, sample, dtype));
  PARDEV_ASSIGN_OR_RETURN(sample, ops::Mean(host, sample, {0}));
  PARDEV_ASSIGN_OR_RETURN(sample, ops::Cast(host, sample, DType::kFloat64));
  return pardev::ToVector<double>(sample);
}

struct Scaling {
  // Whether float32 would spend over 10 of its 24 bits on some column's
  // distance from 0, as with timestamps or coordinates.
  bool IsFarFromZero() const {
    for (size_t i = 0; i < center.size(); ++i) {
      if (std::abs(center[i]) * scales[i] > 1024) return true;
    }
    return false;
  }

  DType dtype;  // In which the center is subtracted.
  std::vector<double> center;
  std::vector<float> scales;
};

absl::StatusOr<Scaling> ScalingIn(DType dtype, const Array& inputs) {
  Scaling scaling = {dtype};
  PARDEV_ASSIGN_OR_RETURN(scaling.center, Center(inputs, dtype));
  PARDEV_ASSIGN_OR_RETURN(scaling.scales, ScalesOf(inputs, scaling.center));
  return scaling;
}

absl::StatusOr<Scaling> ScalingFor(const DataFlags& flags,
                                   const Array& inputs) {
  if (!flags.scales) {
    PARDEV_RETURN_IF_ERROR(CheckFinite(inputs));
    return Scaling{DType::kFloat32, std::vector<double>(inputs.width),
                   std::vector<float>(inputs.width, 1)};
  }
  PARDEV_ASSIGN_OR_RETURN(Scaling scaling, ScalingIn(DType::kFloat32, inputs));
  if (!scaling.IsFarFromZero()) return scaling;
  return ScalingIn(DType::kFloat64, inputs);
}

}  // namespace

absl::StatusOr<Dataset> LoadDataset(const DataFlags& flags, bool fingerprints,
                                    pardev::Device& host,
                                    pardev::ParallelDevice& device) {
  PARDEV_ASSIGN_OR_RETURN(const Arrays arrays, ReadArrays(flags, host));
  PARDEV_ASSIGN_OR_RETURN(const Labels labels,
                          LabelsOf(arrays.train_y, arrays.test_y));
  Dataset data = {.features = arrays.train_x.width,
                  .classes = labels.classes,
                  .warning = labels.warning,
                  .shares_one_scale = SharesOneScale(arrays.train_x)};
  PARDEV_ASSIGN_OR_RETURN(data.train, MakeExamples(arrays.train_x, labels.train,
                                                   fingerprints, device));
  PARDEV_ASSIGN_OR_RETURN(data.test, MakeExamples(arrays.test_x, labels.test,
                                                  fingerprints, device));

  PARDEV_ASSIGN_OR_RETURN(const Scaling scaling,
                          ScalingFor(flags, arrays.train_x));
  PARDEV_RETURN_IF_ERROR(CheckFinite(arrays.test_x));
  PARDEV_ASSIGN_OR_RETURN(Tensor center,
                          pardev::MakeTensor<double>(host, scaling.center));
  PARDEV_ASSIGN_OR_RETURN(center, ops::Cast(host, center, scaling.dtype));
  PARDEV_ASSIGN_OR_RETURN(data.center, Distribute(center, device));
  PARDEV_ASSIGN_OR_RETURN(data.scale, Distribute(scaling.scales, host, device));
  return data;
}

absl::StatusOr<Dataset> MoveDataset(Dataset data,
                                    pardev::ParallelDevice& device) {
  for (Tensor* tensor :
       {&data.train.inputs, &data.train.labels, &data.test.inputs,
        &data.test.labels, &data.center, &data.scale}) {
    PARDEV_ASSIGN_OR_RETURN(
        *tensor,
        Distribute(pardev::ParallelTensor::From(*tensor)->replicas()[0],
                   device));
  }
  return data;
}

absl::StatusOr<Batch> GatherBatch(pardev::Replica& replica, const Dataset& data,
                                  const Examples& examples,
                                  absl::Span<const int64_t> rows) {
  PARDEV_ASSIGN_OR_RETURN(const Tensor indices,
                          pardev::MakeTensor(replica.device(), rows));
  Batch batch;
  PARDEV_ASSIGN_OR_RETURN(batch.labels,
                          ops::Gather(replica, examples.labels, indices));
  PARDEV_ASSIGN_OR_RETURN(Tensor x,
                          ops::Gather(replica, examples.inputs, indices));
  PARDEV_ASSIGN_OR_RETURN(batch.inputs,
                          ScaleInputs(replica, data, std::move(x)));
  return batch;
}

absl::StatusOr<Tensor> ScaleInputs(pardev::Replica& replica,
                                   const Dataset& data, Tensor rows) {
  PARDEV_ASSIGN_OR_RETURN(rows, ops::Cast(replica, rows, data.center->dtype()));
  PARDEV_ASSIGN_OR_RETURN(rows, ops::Sub(replica, rows, data.center));
  PARDEV_ASSIGN_OR_RETURN(rows, ops::Cast(replica, rows, DType::kFloat32));
  return ops::Mul(replica, rows, data.scale);
}

}  // namespace train
