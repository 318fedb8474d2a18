// The double of the driver's functions that pardev looks up.

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "tests/gpu_double/extension.h"
#include "tests/gpu_double/machine.h"

namespace pardev::gpu_double {
namespace {

using Counter = std::atomic<uint64_t>;

cudaError_t AddOnCounter(const char* function, CUstream stream,
                         CUdeviceptr address,
                         const std::function<Item(Counter*)>& item) {
  if (!IsThreadBound()) return cudaErrorDeviceUninitialized;
  return Call(function).Run([&](Call& call) {
    const auto queue = call.Use(stream);
    if (queue == nullptr) return cudaErrorInvalidResourceHandle;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    auto* const counter = reinterpret_cast<Counter*>(address);
    if (!IsPinned(counter, sizeof(Counter)))
      return call.Refuse("not pinned memory");
    if (queue->gpu != CurrentGpu())
      return call.Refuse("the stream's GPU is not the current one");
    return call.Add(*queue, item(counter));
  });
}

cudaError_t WriteValue(CUstream stream, CUdeviceptr address, uint64_t value,
                       unsigned /*flags*/) {
  return AddOnCounter(
      "cuStreamWriteValue64", stream, address, [&](Counter* counter) {
        return Item{.work = [counter, value] { counter->store(value); }};
      });
}

cudaError_t WaitValue(CUstream stream, CUdeviceptr address, uint64_t value,
                      unsigned /*flags*/) {
  return AddOnCounter(
      "cuStreamWaitValue64", stream, address, [&](Counter* counter) {
        // After a fault the value never comes, and all work is dropped.
        const cudaError_t* const fault =
            &Machine::Get().settings.gpus[CurrentGpu()].sticky_error;
        return Item{.is_ready = [counter, value, fault] {
          return counter->load() >= value || *fault != cudaSuccess;
        }};
      });
}

cudaError_t GetDevice(CUdevice* device, int ordinal) {
  *device = ordinal;
  return cudaSuccess;
}

cudaError_t GetContextState(CUdevice device, unsigned* /*flags*/, int* active) {
  return Call("cuDevicePrimaryCtxGetState").RunWithoutContext([&](Call& call) {
    *active = call.machine.settings.gpus.at(device).has_context ? 1 : 0;
    return cudaSuccess;
  });
}

cudaError_t GetContext(CUcontext* context) {
  *context =
      IsThreadBound() ? reinterpret_cast<CUcontext>(&Machine::Get()) : nullptr;
  return cudaSuccess;
}

cudaError_t RecordContextEvent(CUcontext /*context*/, CUevent event) {
  return Call("cuCtxRecordEvent").Run([&](Call& call) {
    return RecordPoints(call, event, call.machine.Ends(CurrentGpu()));
  });
}

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" cudaError_t cudaGetDriverEntryPointByVersion(
    const char* name, void** address, unsigned /*version*/,
    unsigned long long /*flags*/,  // NOLINT(google-runtime-int)
    cudaDriverEntryPointQueryResult* /*result*/) {
  const std::map<std::string, void*> functions = {
      {"cuStreamWriteValue64", reinterpret_cast<void*>(&WriteValue)},
      {"cuStreamWaitValue64", reinterpret_cast<void*>(&WaitValue)},
      {"cuDeviceGet", reinterpret_cast<void*>(&GetDevice)},
      {"cuDevicePrimaryCtxGetState", reinterpret_cast<void*>(&GetContextState)},
      {"cuCtxGetCurrent", reinterpret_cast<void*>(&GetContext)},
      {"cuCtxRecordEvent", reinterpret_cast<void*>(&RecordContextEvent)}};
  *address = functions.at(name);
  return cudaSuccess;
}

}  // namespace pardev::gpu_double
