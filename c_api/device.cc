// The embedded runtime, and what any device does.

#include "pardev/parallel_device/device.h"

#include <cstddef>
#include <memory>

#include "c_api/boundary.h"
#include "c_api/handles.h"
#include "pardev/c/pardev.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/hosts/eager/gpu.h"

struct pardev_context {  // NOLINT(readability-identifier-naming)
  std::unique_ptr<pardev::Context> context;
};

namespace pardev::internal::c {

extern "C" {

pardev_error* pardev_context_create(const pardev_context_options* options,
                                    pardev_context** context) {
  return Guard([&] {
    const pardev_context_options known = Read(options, "options");
    ContextOptions chosen;
    if (known.memory_limit != 0) chosen.memory_limit = known.memory_limit;
    if (known.cache_limit != 0) chosen.cache_limit = known.cache_limit;
    Need(context, "context");
    *context = new pardev_context{Value(Context::Create(chosen))};
  });
}

pardev_error* pardev_context_find_device(pardev_context* context,
                                         const char* name,
                                         pardev_device** device) {
  return Guard([&] {
    Need(device, "device");
    *device = new pardev_device{Value(
        Need(context, "context")->context->FindDevice(Need(name, "name")))};
  });
}

void pardev_context_destroy(pardev_context* context) { delete context; }

pardev_error* pardev_gpu_count(int* count) {
  return Guard([&] {
    Need(count, "count");
    *count = GpuCount();
  });
}

pardev_error* pardev_device_get_info(const pardev_device* device,
                                     pardev_device_info* info) {
  return Guard([&] {
    pardev_device_info result = {
        .name = Need(device, "device")->device->name().c_str()};
    if (const ParallelDevice* const parallel = device->parallel) {
      result.num_components = static_cast<int>(parallel->components().size());
      result.size = parallel->size();
      result.first_rank = parallel->first_rank();
      result.global_size = parallel->global_size();
      result.backend = 1 + static_cast<int>(parallel->backend());
    }
    Write(result, info);
  });
}

pardev_error* pardev_execute(pardev_device* device, const pardev_op* op,
                             pardev_tensor* const* inputs, size_t num_inputs,
                             const pardev_call_options* options,
                             pardev_tensor** outputs, size_t* count) {
  return Guard([&] {
    const Room room(outputs, count);
    const CallOptions call = CallOptionsFrom(options);
    const Inputs held(inputs, num_inputs);
    const auto tensors = held.span();
    return room.Fill(Need(device, "device")->parallel != nullptr
                         ? device->parallel->Execute(OpFrom(op), tensors, call)
                         : device->device->Execute(OpFrom(op), tensors));
  });
}

pardev_error* pardev_device_synchronize(pardev_device* device) {
  return Guard([&] { return Need(device, "device")->device->Synchronize(); });
}

void pardev_device_destroy(pardev_device* device) {
  if (device != nullptr && device->device.use_count() > 0) delete device;
}

}  // extern "C"
}  // namespace pardev::internal::c
