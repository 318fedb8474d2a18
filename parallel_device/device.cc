#include "pardev/parallel_device/device.h"

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "parallel_device/host_bytes.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {

absl::StatusOr<Tensor> Device::CopyIn(const Tensor& tensor) {
  PARDEV_RETURN_IF_ERROR(internal::CheckNotNull(tensor));
  if (tensor->dtype() == DType::kResource) {
    return absl::InvalidArgumentError(
        absl::StrCat("a variable cannot be copied to ", name(),
                     "; read it first, or create it on that device"));
  }
  if (tensor->device().get() == this) return tensor;
  PARDEV_ASSIGN_OR_RETURN(const internal::HostBytes copy,
                          internal::HostBytes::CopyOf(*tensor));
  return CopyFromHost(copy.spec(), copy.bytes());
}

absl::StatusOr<Allocation> Device::Allocate(const TensorSpec& /*spec*/) {
  return absl::UnimplementedError(
      absl::StrCat(name(), " does not hand out raw memory; use CopyFromHost"));
}

}  // namespace pardev
