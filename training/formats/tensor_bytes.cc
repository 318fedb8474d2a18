#include "training/formats/tensor_bytes.h"

#include <cstddef>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "parallel_device/host_bytes.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal {

absl::StatusOr<Tensor> TensorFromBytes(Device& device, const TensorSpec& spec,
                                       ByteSource fill) {
  // A bool in a file may be any byte, which CopyFromHost deals with.
  if (device.traits().host_memory && spec.dtype != DType::kBool) {
    PARDEV_ASSIGN_OR_RETURN(const size_t size, spec.ByteSize());
    PARDEV_ASSIGN_OR_RETURN(Allocation result, device.Allocate(spec));
    PARDEV_RETURN_IF_ERROR(fill({static_cast<std::byte*>(result.data), size}));
    return std::move(result.tensor);
  }
  PARDEV_ASSIGN_OR_RETURN(const HostBytes staged, HostBytes::Allocate(spec));
  PARDEV_RETURN_IF_ERROR(fill(staged.bytes()));
  return device.CopyFromHost(spec, staged.bytes());
}

absl::Status WithBytesOf(const TensorHandle& tensor, ByteSink use) {
  if (tensor.device()->traits().host_memory && tensor.data() != nullptr) {
    PARDEV_ASSIGN_OR_RETURN(const TensorSpec spec, tensor.spec());
    PARDEV_ASSIGN_OR_RETURN(const size_t size, spec.ByteSize());
    return use({static_cast<const std::byte*>(tensor.data()), size});
  }
  PARDEV_ASSIGN_OR_RETURN(const HostBytes copy, HostBytes::CopyOf(tensor));
  return use(copy.bytes());
}

}  // namespace pardev::internal
