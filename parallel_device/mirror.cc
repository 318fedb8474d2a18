#include "parallel_device/mirror.h"

#include <algorithm>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "parallel_device/host_bytes.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal {

bool AllBelongTo(const ParallelDevice& device,
                 absl::Span<const Tensor> inputs) {
  return std::all_of(inputs.begin(), inputs.end(), [&](const Tensor& input) {
    return input != nullptr && input->device().get() == &device;
  });
}

absl::StatusOr<Tensors> MirrorInputs(ParallelDevice& device,
                                     absl::Span<const Tensor> inputs) {
  Tensors mirrored(inputs.begin(), inputs.end());
  for (Tensor& input : mirrored) {
    PARDEV_RETURN_IF_ERROR(CheckNotNull(input));
    if (input->device().get() == &device) continue;
    if (device.options().strict) return NotPackedError(device, input);
    PARDEV_ASSIGN_OR_RETURN(input, device.CopyIn(input));
  }
  return mirrored;
}

absl::Status NotPackedError(const ParallelDevice& device, const Tensor& input) {
  const absl::StatusOr<Shape> shape = input->shape();
  return absl::InvalidArgumentError(absl::StrCat(
      "the strict device ", device.name(), " got an input that lives on ",
      input->device()->name(), " (", input->Summary(),
      ", shape=", shape.ok() ? ShapeString(*shape) : "?",
      ", dtype=", DTypeName(input->dtype()),
      "). First pack non-parallel tensors for each device"));
}

}  // namespace pardev::internal
