// Exchanges tensors with other libraries through DLPack. Include DLPack's own
// header to look inside the two structs; passing them on needs none.

#ifndef PARDEV_HOSTS_EAGER_DLPACK_H_
#define PARDEV_HOSTS_EAGER_DLPACK_H_

#include "absl/status/statusor.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/tensor.h"

struct DLManagedTensor;
struct DLManagedTensorVersioned;

namespace pardev {

// Makes a tensor on `device` with the values of `source`, in any layout. Takes
// `source` over, even on failure: its deleter is called once, on any thread.
//
// A context's CPU device shares host memory that is row-major and aligned to
// its elements, and no op writes to it. Anything else is copied before this
// returns. CUDA memory needs the context's device for that GPU, and is read
// after the work that `stream`, a cudaStream_t, holds now.
absl::StatusOr<Tensor> FromDLPack(DLManagedTensorVersioned* source,
                                  Device& device, void* stream = nullptr);
absl::StatusOr<Tensor> FromDLPack(DLManagedTensor* source, Device& device,
                                  void* stream = nullptr);

struct DLPackOptions {
  // For a tensor on a GPU, the cudaStream_t on which the consumer will use it.
  // Unless it is null, the deleter has its thread's later work on that GPU wait
  // for all of the GPU's streams, so this one may be destroyed before.
  void* stream = nullptr;
  // Exports a copy, even where the memory could be shared.
  bool copy = false;
  // Exports a copy in host memory of a tensor that lives elsewhere.
  bool to_host = false;
};

// Exports `tensor`. The caller calls the result's deleter once, on any thread.
//
// A tensor of a CPU or a GPU shares its memory, so a consumer that writes
// changes the tensor; memory that came in read-only goes out so. That blocks
// only while NCCL has work under way that the tensor may rely on, and fails if
// that is aborted. Any other tensor is copied as by CopyToHost.
absl::StatusOr<DLManagedTensorVersioned*> ToDLPack(
    const Tensor& tensor, const DLPackOptions& options = {});

// The same, for consumers that predate DLPack 1.0. That struct cannot say
// "read-only", so such memory is copied.
absl::StatusOr<DLManagedTensor*> ToLegacyDLPack(
    const Tensor& tensor, const DLPackOptions& options = {});

}  // namespace pardev

#endif  // PARDEV_HOSTS_EAGER_DLPACK_H_
