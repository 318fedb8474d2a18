// A ParallelDevice as a custom eager device of TensorFlow.

#ifndef PARDEV_HOSTS_TENSORFLOW_TENSORFLOW_DEVICE_H_
#define PARDEV_HOSTS_TENSORFLOW_TENSORFLOW_DEVICE_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/parallel_device/parallel_device.h"

struct TFE_Context;

namespace pardev {

// Registers a parallel device in `context` under `options.name`, a full name
// such as "/job:localhost/replica:0/task:0/device:CUSTOM:0". Any op or function
// placed there runs on all `components`: local or remote devices of the
// context, or devices that this call has registered in it.
//
// The device runs the ops "PardevPack", "PardevUnpack", "PardevDeviceIds",
// "PardevCollective" and "PardevReplica" itself; see docs/tensorflow.md.
//
// Pass TensorFlow's TFE_CUSTOM_DEVICE_VERSION as `struct_version`; one that
// pardev does not know is FAILED_PRECONDITION. TensorFlow's functions are those
// of the library that the process has loaded already.
//
// The context owns the device. The result is for asking about it and for
// CancelAll; it may be dropped, and may outlive the context.
absl::StatusOr<std::shared_ptr<ParallelDevice>> RegisterTensorFlowDevice(
    TFE_Context* context, int struct_version,
    absl::Span<const std::string> components, ParallelDeviceOptions options);

}  // namespace pardev

#endif  // PARDEV_HOSTS_TENSORFLOW_TENSORFLOW_DEVICE_H_
