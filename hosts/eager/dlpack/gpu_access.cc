#include "hosts/eager/dlpack/gpu_access.h"

#include <cstddef>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gpu/driver.h"
#include "gpu/event.h"
#include "gpu/runtime.h"
#include "gpu/stream.h"
#include "gpu/transfer.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::dlpack {

absl::Status CopyOnGpu(int ordinal, void* to, const void* from, size_t bytes) {
  PARDEV_ASSIGN_OR_RETURN(cuda::Stream* const stream,
                          cuda::CurrentStream(ordinal));
  PARDEV_RETURN_IF_ERROR(cuda::Copy(*stream, to, from, bytes));
  return stream->Synchronize();
}

absl::Status AwaitAbortableWork(int ordinal) {
  PARDEV_ASSIGN_OR_RETURN(cuda::Stream* const stream,
                          cuda::CurrentStream(ordinal));
  return stream->MayYetFail() ? stream->Synchronize() : absl::OkStatus();
}

absl::Status OrderAfterAllStreams(int ordinal) {
  PARDEV_ASSIGN_OR_RETURN(cuda::Stream* const stream,
                          cuda::CurrentStream(ordinal));
  const cuda::DeviceScope scope(ordinal);
  PARDEV_RETURN_IF_ERROR(scope.status());
  PARDEV_ASSIGN_OR_RETURN(const cuda::Event event,
                          cuda::Event::Create(ordinal));
  PARDEV_RETURN_IF_ERROR(cuda::Check(
      cuda::driver::RecordAllStreams(event.get()), "recording an event"));
  return stream->WaitFor(event);
}

absl::StatusOr<std::shared_ptr<void>> AskProducerOn(
    int ordinal, absl::FunctionRef<void(void* stream)> ask) {
  PARDEV_ASSIGN_OR_RETURN(cuda::Stream* const stream,
                          cuda::CurrentStream(ordinal));
  const cuda::DeviceScope scope(ordinal);
  PARDEV_RETURN_IF_ERROR(scope.status());
  ask(stream->get());
  stream->CountEntry();
  return std::shared_ptr<void>(stream->shared_from_this(), stream->get());
}

}  // namespace pardev::internal::dlpack
