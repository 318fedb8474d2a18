#include "pardev/hosts/tensorflow/tensorflow_device.h"

#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "hosts/tensorflow/registration.h"
#include "pardev/parallel_device/parallel_device.h"

namespace pardev {

absl::StatusOr<std::shared_ptr<ParallelDevice>> RegisterTensorFlowDevice(
    TFE_Context* context, int struct_version,
    absl::Span<const std::string> components, ParallelDeviceOptions options) {
  return internal::tf::RegisterAdapter(context, struct_version, components,
                                       std::move(options), {});
}

}  // namespace pardev
