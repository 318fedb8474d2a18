// The double's streams, events and launches. Each stream has a thread.

#include <cuda_runtime_api.h>

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "tests/gpu_double/extension.h"
#include "tests/gpu_double/machine.h"

namespace pardev::gpu_double {
namespace {

constexpr cudaError_t kBadHandle = cudaErrorInvalidResourceHandle;

struct EventState {
  int gpu;
  std::vector<Point> points;
};

std::map<cudaEvent_t, EventState>& Events() {
  static auto* const events = new std::map<cudaEvent_t, EventState>;
  return *events;
}

EventState* FindEvent(Call& call, cudaEvent_t event) {
  const auto found = Events().find(event);
  if (found != Events().end()) return &found->second;
  call.Refuse("an event that does not exist");
  return nullptr;
}

// No handle is used twice, so a stale one is always noticed.
template <typename Handle>
Handle NewHandle() {
  static uintptr_t last = 0x1000;
  return reinterpret_cast<Handle>(++last);  // NOLINT(performance-no-int-to-ptr)
}

void Serve(cudaStream_t handle, const std::shared_ptr<Queue>& queue) {
  BecomeStreamThread();
  AllowDeviceMemory();
  Machine& machine = Machine::Get();
  std::unique_lock lock(machine.mutex);
  Settings::Gpu& gpu = machine.settings.gpus[queue->gpu];
  while (true) {
    queue->wake.wait(lock,
                     [&] { return !queue->items.empty() || queue->destroyed; });
    if (queue->items.empty()) break;
    machine.progress.wait(lock, [&] {
      const Item& next = queue->items.front();
      return !gpu.hung && AllReached(next.after) &&
             (!next.is_ready || next.is_ready()) &&
             !(machine.settings.kernels_hung && next.is_kernel &&
               !next.is_librarys);
    });
    Item item = std::move(queue->items.front());
    queue->items.pop_front();
    if (item.is_kernel && std::exchange(gpu.fail_next_kernel, false)) {
      gpu.sticky_error = cudaErrorIllegalAddress;
    }
    if (item.work) {
      const bool dropped = gpu.sticky_error != cudaSuccess;
      const std::chrono::microseconds delay = gpu.delay;
      lock.unlock();
      if (!dropped) {
        std::this_thread::sleep_for(delay);
        item.work();
      }
      item.work = nullptr;
      lock.lock();
    }
    ++queue->completed;
    machine.progress.notify_all();
  }
  machine.queues.erase(handle);
}

cudaError_t Query(Call& call, int gpu, const std::vector<Point>& points) {
  if (call.StickyError(gpu) != cudaSuccess) return call.StickyError(gpu);
  if (const cudaError_t error = call.CheckCapture()) return error;
  return AllReached(points) ? cudaSuccess : cudaErrorNotReady;
}

cudaStream_t NewStream(Machine& machine) {
  auto* const stream = NewHandle<cudaStream_t>();
  const auto queue = std::make_shared<Queue>();
  queue->gpu = CurrentGpu();
  machine.queues[stream] = queue;
  std::thread(Serve, stream, queue).detach();
  return stream;
}

// Other libraries use the default stream, so events may be recorded and awaited
// there. Work may not.
std::shared_ptr<Queue> UseForEvent(Call& call, cudaStream_t stream) {
  static std::array<cudaStream_t, kMaxGpus> defaults;
  if (stream != nullptr) return call.Use(stream);
  cudaStream_t& own = defaults[CurrentGpu()];
  if (own == nullptr) own = NewStream(call.machine);
  return call.Use(own);
}

}  // namespace

cudaError_t RecordPoints(Call& call, cudaEvent_t event,
                         std::vector<Point> points) {
  EventState* const state = FindEvent(call, event);
  if (state == nullptr) return kBadHandle;
  if (state->gpu != points.front().queue->gpu) {
    return call.Refuse("the event belongs to another GPU", kBadHandle);
  }
  state->points = std::move(points);
  return cudaSuccess;
}

int GpuOf(cudaStream_t stream) {
  const Call call("a library call");
  const auto queue = call.machine.FindQueue(stream, call.function);
  return queue == nullptr ? -1 : queue->gpu;
}

cudaError_t Enqueue(cudaStream_t stream, std::function<void()> work) {
  Call call("a library call");
  const auto queue = call.machine.FindQueue(stream, call.function);
  if (queue == nullptr) return kBadHandle;
  // Refused work must be destroyed after the lock is released.
  const cudaError_t error = call.StickyError(queue->gpu);
  if (error != cudaSuccess) return error;
  return call.Add(
      *queue,
      {.work = std::move(work), .is_kernel = true, .is_librarys = true});
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return Call(__func__).Run([&](Call& call) {
    if (flags != cudaStreamNonBlocking) {
      return call.Refuse("the stream would wait for the default stream");
    }
    if (const cudaError_t error = call.StickyError(CurrentGpu())) return error;
    *stream = NewStream(call.machine);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return Call(__func__).Run([&](Call& call) {
    const auto queue = call.Use(stream);
    if (queue == nullptr) return kBadHandle;
    queue->destroyed = true;
    queue->wake.notify_one();
    return cudaSuccess;
  });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return Call(__func__).Run([&](Call& call) {
    const auto queue = call.Use(stream);
    if (queue == nullptr) return kBadHandle;
    return Query(call, queue->gpu, {{queue, queue->enqueued}});
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return Call(__func__).Run([&](Call& call) {
    const auto queue = call.Use(stream);
    if (queue == nullptr) return kBadHandle;
    call.Synchronize({{queue, queue->enqueued}});
    return call.StickyError(queue->gpu);
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event,
                                unsigned /*flags*/) {
  return Call(__func__).Run([&](Call& call) {
    const auto queue = UseForEvent(call, stream);
    const EventState* state = FindEvent(call, event);
    if (queue == nullptr || state == nullptr) return kBadHandle;
    return call.Add(*queue, {.after = state->points});
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return Call(__func__).Run([&](Call& call) {
    if (const cudaError_t error = call.StickyError(CurrentGpu())) return error;
    *event = NewHandle<cudaEvent_t>();
    Events()[*event] = {.gpu = CurrentGpu()};
    return cudaSuccess;
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return Call(__func__).Run([&](Call& call) {
    if (FindEvent(call, event) == nullptr) return kBadHandle;
    Events().erase(event);
    return cudaSuccess;
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return Call(__func__).Run([&](Call& call) {
    const auto queue = UseForEvent(call, stream);
    if (queue == nullptr) return kBadHandle;
    if (const cudaError_t error = call.Add(*queue, {})) return error;
    return RecordPoints(call, event, {{queue, queue->enqueued}});
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return Call(__func__).Run([&](Call& call) {
    const EventState* state = FindEvent(call, event);
    if (state == nullptr) return kBadHandle;
    return Query(call, state->gpu, state->points);
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes,
                                  const void* kernel) {
  return Call(__func__).Run([&](Call& call) {
    *attributes = {};
    call.machine.LoadModule(kernel, call.function);
    return cudaSuccess;
  });
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 /*grid*/, dim3 /*block*/,
                             void** arguments, size_t /*shared_bytes*/,
                             cudaStream_t stream) {
  return Call(__func__).Run([&](Call& call) {
    if (kernel != nullptr) return call.Refuse("device code cannot run here");
    const auto queue = call.Use(stream);
    if (queue == nullptr) return kBadHandle;
    if (queue->gpu != CurrentGpu()) {
      return call.Refuse("the stream's GPU is not the current one", kBadHandle);
    }
    // The arguments are as pardev/cuda/launch.h describes them.
    call.machine.LoadModule(arguments[3], call.function);
    const size_t violations = call.machine.violations.size();
    CheckKernelArgument(call, arguments[1],
                        *static_cast<size_t*>(arguments[2]));
    if (call.machine.violations.size() > violations) {
      return cudaErrorInvalidValue;
    }
    return call.Add(*queue,
                    {.work = *static_cast<std::function<void()>*>(arguments[0]),
                     .is_kernel = true});
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function,
                               void* data) {
  return Call(__func__).Run([&](Call& call) {
    const auto queue = call.Use(stream);
    if (queue == nullptr) return kBadHandle;
    return call.Add(*queue, {.work = [function, data] { function(data); }});
  });
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace pardev::gpu_double
