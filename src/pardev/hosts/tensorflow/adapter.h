// TensorFlow's custom device callbacks, answered by a ParallelDevice.

#ifndef PARDEV_HOSTS_TENSORFLOW_ADAPTER_H_
#define PARDEV_HOSTS_TENSORFLOW_ADAPTER_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/hosts/tensorflow/c_api.h"
#include "pardev/hosts/tensorflow/parallel_handle.h"
#include "pardev/parallel_device/parallel_device.h"

namespace pardev::internal::tf {

// What a language binding may add. Either may be null.
struct Hooks {
  // Polled on the calling thread while an op blocks. True makes it CANCELLED.
  bool (*interrupted)() = nullptr;
  UnevenShapeHook on_uneven = nullptr;
};

// RegisterTensorFlowDevice, with hooks.
absl::StatusOr<std::shared_ptr<ParallelDevice>> RegisterAdapter(
    TFE_Context* context, int struct_version,
    absl::Span<const std::string> components, ParallelDeviceOptions options,
    Hooks hooks);

}  // namespace pardev::internal::tf

#endif  // PARDEV_HOSTS_TENSORFLOW_ADAPTER_H_
