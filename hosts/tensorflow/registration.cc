#include "hosts/tensorflow/registration.h"

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "collectives/distributed/join.h"
#include "device_thread/errors.h"
#include "hosts/tensorflow/adapter.h"
#include "hosts/tensorflow/c_api.h"
#include "hosts/tensorflow/component.h"
#include "hosts/tensorflow/custom_ops.h"
#include "hosts/tensorflow/device_registry.h"
#include "hosts/tensorflow/replica_runner.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/parallel_device.h"

namespace pardev::internal::tf {
namespace {

template <typename Copy>
TFE_TensorHandle* ReportCopy(TSL_Status* status, Copy copy) {
  absl::StatusOr<Handle> handle = CatchExceptions(copy);
  return Report(handle.status(), status) ? handle->release() : nullptr;
}

TFE_TensorHandle* CopyOn(TFE_Context* /*context*/, TFE_TensorHandle* handle,
                         TSL_Status* status, void* adapter) {
  return ReportCopy(
      status, [&] { return static_cast<Adapter*>(adapter)->CopyOn(handle); });
}

TFE_TensorHandle* CopyOff(TFE_Context* /*context*/, TFE_TensorHandle* handle,
                          const char* target, TSL_Status* status,
                          void* adapter) {
  return ReportCopy(status, [&] {
    return static_cast<Adapter*>(adapter)->CopyOff(handle, target);
  });
}

void Execute(const TFE_Op* op, int* count, TFE_TensorHandle** outputs,
             TSL_Status* status, void* adapter) {
  Report(CatchExceptions([&] {
           return static_cast<Adapter*>(adapter)->Execute(op, count, outputs);
         }),
         status);
}

constexpr DeviceCallbacks kDeviceCallbacks = {
    .copy_on = CopyOn,
    .copy_off = CopyOff,
    .execute = Execute,
    .destroy = [](void* adapter) { delete static_cast<Adapter*>(adapter); }};

absl::StatusOr<std::shared_ptr<ParallelDevice>> CreateDevice(
    TFE_Context* context, absl::Span<const std::string> names,
    ParallelDeviceOptions options) {
  const SynchronousScope scope(context);
  std::vector<std::shared_ptr<Device>> components;
  for (const std::string& name : names) {
    components.push_back(DeviceRegistry::Get().Find(context, name));
    if (components.back() != nullptr) continue;
    auto component = Component::Create(context, name);
    if (!component.ok()) {
      return distributed::RefuseToJoin(options.processes, component.status(),
                                       options.timeout);
    }
    components.back() = *std::move(component);
  }
  return ParallelDevice::Create(std::move(components), std::move(options));
}

}  // namespace

absl::StatusOr<std::shared_ptr<ParallelDevice>> RegisterAdapter(
    TFE_Context* context, int struct_version,
    absl::Span<const std::string> components, ParallelDeviceOptions options,
    Hooks hooks) {
  if (struct_version != kStructVersion) {
    return absl::FailedPreconditionError(absl::StrCat(
        "this TensorFlow has version ", struct_version,
        " of TFE_CustomDevice, but pardev knows only version ", kStructVersion,
        "; upgrade pardev, or use TensorFlow 2.19 to 2.22"));
  }
  if (context == nullptr) {
    return absl::InvalidArgumentError("the TFE_Context is null");
  }
  if (options.name.empty()) {
    return absl::InvalidArgumentError(
        "set options.name to the device's full name, such as "
        "/job:localhost/replica:0/task:0/device:CUSTOM:0");
  }
  PARDEV_RETURN_IF_ERROR(BindApi());
  PARDEV_RETURN_IF_ERROR(RegisterCustomOps());
  PARDEV_ASSIGN_OR_RETURN(
      std::shared_ptr<ParallelDevice> device,
      CreateDevice(context, components, std::move(options)));
  const CallStatus call;
  // TensorFlow deletes the adapter, even if this fails.
  api.TFE_RegisterCustomDevice(context, kDeviceCallbacks,
                               device->name().c_str(),
                               new Adapter(context, device, hooks), call.get());
  PARDEV_RETURN_IF_ERROR(call.status());
  DeviceRegistry::Get().Add(context, device);
  return device;
}

}  // namespace pardev::internal::tf
