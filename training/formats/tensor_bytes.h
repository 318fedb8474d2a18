// Moves a tensor's bytes to and from files, with no copy on a CPU.

#ifndef PARDEV_TRAINING_FORMATS_TENSOR_BYTES_H_
#define PARDEV_TRAINING_FORMATS_TENSOR_BYTES_H_

#include <cstddef>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal {

using ByteSource = absl::FunctionRef<absl::Status(absl::Span<std::byte>)>;
using ByteSink = absl::FunctionRef<absl::Status(absl::Span<const std::byte>)>;

inline TensorSpec BytesSpec(uint64_t size) {
  return {DType::kUint8, {static_cast<int64_t>(size)}};
}

// Makes a tensor on `device` of the bytes that one call of `fill` writes.
absl::StatusOr<Tensor> TensorFromBytes(Device& device, const TensorSpec& spec,
                                       ByteSource fill);

// Calls `use` once with the bytes of `tensor`. Blocks until they are ready.
absl::Status WithBytesOf(const TensorHandle& tensor, ByteSink use);

}  // namespace pardev::internal

#endif  // PARDEV_TRAINING_FORMATS_TENSOR_BYTES_H_
