#include "parallel_device/host_bytes.h"

#include <cstddef>
#include <new>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal {

absl::StatusOr<HostBytes> HostBytes::Allocate(TensorSpec spec) {
  HostBytes result;
  PARDEV_ASSIGN_OR_RETURN(result.size_, spec.ByteSize());
  result.data_.reset(new (std::nothrow) std::byte[result.size_]);
  if (result.data_ == nullptr) {
    return absl::ResourceExhaustedError(absl::StrCat("no host memory for the ",
                                                     result.size_, " bytes of ",
                                                     spec.ToString()));
  }
  result.spec_ = std::move(spec);
  return result;
}

absl::StatusOr<HostBytes> HostBytes::CopyOf(const TensorHandle& tensor) {
  PARDEV_ASSIGN_OR_RETURN(TensorSpec spec, tensor.spec());
  PARDEV_ASSIGN_OR_RETURN(HostBytes result, Allocate(std::move(spec)));
  PARDEV_RETURN_IF_ERROR(tensor.CopyToHost(result.bytes()));
  return result;
}

absl::Status CheckNotNull(const Tensor& tensor) {
  if (tensor != nullptr) return absl::OkStatus();
  return absl::InvalidArgumentError("a tensor is null");
}

}  // namespace pardev::internal
