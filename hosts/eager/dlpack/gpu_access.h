// What DLPack needs of a GPU. Everything is on the calling thread's stream
// there.

#ifndef PARDEV_HOSTS_EAGER_DLPACK_GPU_ACCESS_H_
#define PARDEV_HOSTS_EAGER_DLPACK_GPU_ACCESS_H_

#include <cstddef>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace pardev::internal::dlpack {

// Blocks until done.
absl::Status CopyOnGpu(int ordinal, void* to, const void* from, size_t bytes);

// Blocks if NCCL may yet abort work that the stream's results rely on, since
// nothing could then tell another library.
absl::Status AwaitAbortableWork(int ordinal);

// Makes later work wait for what every stream of the GPU holds now, pardev's or
// not. Does not block.
absl::Status OrderAfterAllStreams(int ordinal);

// Calls `ask` with the GPU current, and with the cudaStream_t before whose
// later work a producer is to order its own. The result keeps that stream
// alive.
absl::StatusOr<std::shared_ptr<void>> AskProducerOn(
    int ordinal, absl::FunctionRef<void(void* stream)> ask);

}  // namespace pardev::internal::dlpack

#endif  // PARDEV_HOSTS_EAGER_DLPACK_GPU_ACCESS_H_
