#ifndef PARDEV_HOSTS_TENSORFLOW_REGISTRATION_H_
#define PARDEV_HOSTS_TENSORFLOW_REGISTRATION_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "hosts/tensorflow/adapter.h"
#include "hosts/tensorflow/c_api.h"
#include "pardev/parallel_device/parallel_device.h"

namespace pardev::internal::tf {

// RegisterTensorFlowDevice, with hooks.
absl::StatusOr<std::shared_ptr<ParallelDevice>> RegisterAdapter(
    TFE_Context* context, int struct_version,
    absl::Span<const std::string> components, ParallelDeviceOptions options,
    Hooks hooks);

}  // namespace pardev::internal::tf

#endif  // PARDEV_HOSTS_TENSORFLOW_REGISTRATION_H_
