#include "pardev/parallel_device/host_values.h"

#include <cstddef>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "parallel_device/host_bytes.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal {

absl::StatusOr<size_t> CountToRead(const Tensor& tensor, DType dtype) {
  PARDEV_RETURN_IF_ERROR(CheckNotNull(tensor));
  PARDEV_ASSIGN_OR_RETURN(const TensorSpec spec, tensor->spec());
  PARDEV_ASSIGN_OR_RETURN(const size_t bytes, spec.ByteSize());
  if (spec.dtype != dtype) {
    return absl::InvalidArgumentError(absl::StrCat(
        "cannot read ", spec.ToString(), " as ", DTypeName(dtype)));
  }
  return bytes / ElementSize(dtype);
}

absl::Status ReadScalar(const Tensor& tensor, DType dtype, void* value) {
  PARDEV_ASSIGN_OR_RETURN(const size_t count, CountToRead(tensor, dtype));
  if (count != 1) {
    return absl::InvalidArgumentError(absl::StrCat(
        "cannot read ", count, " elements as a scalar; use ToVector"));
  }
  return tensor->CopyToHost(
      {static_cast<std::byte*>(value), ElementSize(dtype)});
}

}  // namespace pardev::internal
