// The controls, the common part of every call, and the calls about devices.

#include "tests/gpu_double/machine.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "tests/gpu_double/control.h"
#include "tests/gpu_double/extension.h"

namespace pardev::gpu_double {
namespace {

thread_local int current_gpu = 0;
thread_local cudaError_t last_error = cudaSuccess;
thread_local bool is_stream_thread = false;
thread_local bool is_bound = false;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

// Makes pardev load this library as cuBLAS and as NCCL.
[[gnu::constructor]] void StandInForLibraries() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&StandInForLibraries), &self);
  setenv("PARDEV_CUBLAS_LIBRARY", self.dli_fname, /*replace=*/1);
  setenv("PARDEV_NCCL_LIBRARY", self.dli_fname, /*replace=*/1);
}

template <typename Function>
auto Locked(Function function) {
  Machine& machine = Machine::Get();
  const std::lock_guard lock(machine.mutex);
  return function(machine);
}

int CountCall(Machine& machine, const std::string& function) {
  if (is_stream_thread) {
    machine.Violation(function + " was called from a stream's callback");
    return cudaErrorNotPermitted;
  }
  Settings& settings = machine.settings;
  ++settings.call_counts[function];
  const auto planned = settings.planned_errors.find(function);
  if (planned == settings.planned_errors.end()) return 0;
  if (planned->second.skip-- > 0) return 0;
  return settings.planned_errors.extract(planned).mapped().error;
}

void RunHook(std::unique_lock<std::mutex>& lock, const std::string& function) {
  if (const auto hook = Machine::Get().settings.before_call.extract(function)) {
    lock.unlock();
    hook.mapped()();
    lock.lock();
  }
}

void AwaitLock(std::unique_lock<std::mutex>& lock) {
  Machine& machine = Machine::Get();
  machine.progress.wait(
      lock, [&] { return AllReached(machine.settings.locked_until); });
}

bool Exists(const Call& call, int gpu) {
  return gpu >= 0 && gpu < call.machine.settings.gpu_count;
}

}  // namespace

Machine& Machine::Get() {
  static auto* const machine = new Machine;
  return *machine;
}

void Machine::Violation(const std::string& message) {
  // At once, because a crash or a hang may follow.
  std::fprintf(stderr, "GPU double: violation: %s\n", message.c_str());
  violations.push_back(message);
}

void Machine::CheckMaySynchronize(const std::string& function) {
  if (pending_collectives > 0) {
    Violation(function + " may deadlock while a collective is pending");
  }
}

void Machine::LoadModule(const void* module, const std::string& user) {
  if (modules[current_gpu].insert(module).second &&
      pending_collectives_on[current_gpu] > 0) {
    Violation(user + " loads code, and so waits for a pending collective");
  }
}

std::shared_ptr<Queue> Machine::FindQueue(cudaStream_t stream,
                                          const std::string& user) {
  const auto found = queues.find(stream);
  if (found != queues.end() && !found->second->destroyed) return found->second;
  Violation(user + (stream == nullptr ? ": the default stream"
                                      : ": a stream that does not exist"));
  return nullptr;
}

std::vector<Point> Machine::Ends(int gpu) const {
  std::vector<Point> ends;
  for (const auto& [handle, queue] : queues) {
    if (gpu < 0 || queue->gpu == gpu) ends.push_back({queue, queue->enqueued});
  }
  return ends;
}

Call::Call(const char* function)
    : machine(Machine::Get()), function(function), lock_(machine.mutex) {}

cudaError_t Call::Run(const std::function<cudaError_t(Call&)>& body) {
  AwaitLock(lock_);
  is_bound = true;
  machine.settings.gpus[current_gpu].has_context = true;
  return RunWithoutContext(body);
}

cudaError_t Call::CheckCapture() {
  Settings& settings = machine.settings;
  if (!settings.capturing || capture_mode == cudaStreamCaptureModeRelaxed)
    return cudaSuccess;
  settings.capture_invalidated = true;
  return cudaErrorStreamCaptureUnsupported;
}

cudaError_t Call::RunWithoutContext(
    const std::function<cudaError_t(Call&)>& body) {
  RunHook(lock_, function);
  auto error = static_cast<cudaError_t>(CountCall(machine, function));
  if (machine.settings.gpu_count == 0) error = cudaErrorInsufficientDriver;
  if (error == cudaSuccess) error = body(*this);
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

cudaError_t Call::Refuse(const std::string& reason, cudaError_t error) {
  machine.Violation(function + ": " + reason);
  return error;
}

cudaError_t Call::Add(Queue& queue, Item item) {
  if (StickyError(queue.gpu) != cudaSuccess) return StickyError(queue.gpu);
  if (queue.items.size() == kQueueLength) {
    Refuse("the stream's queue is full, so this would block with no deadline");
  }
  queue.items.push_back(std::move(item));
  ++queue.enqueued;
  queue.wake.notify_one();
  return cudaSuccess;
}

void Call::Synchronize(const std::vector<Point>& points) {
  machine.CheckMaySynchronize(function);
  // Waiting for that collective could hang the test that has just failed.
  if (machine.pending_collectives > 0) return;
  machine.progress.wait(lock_, [&] { return AllReached(points); });
}

void BecomeStreamThread() { is_stream_thread = true; }

bool IsThreadBound() { return is_bound; }

bool IsActive() { return true; }

int GpuCount() {
  return Locked([](Machine& m) { return m.settings.gpu_count; });
}

void SetGpuCount(int count) {
  Locked([&](Machine& m) { m.settings.gpu_count = std::min(count, kMaxGpus); });
}

void SetMemorySize(size_t bytes_per_gpu) {
  Locked([&](Machine& m) { m.settings.memory_size = bytes_per_gpu; });
}

void SetPeerAccess(bool possible) {
  Locked([&](Machine& m) { m.settings.peer_access_possible = possible; });
}

void Delay(int gpu, std::chrono::microseconds delay) {
  Locked([&](Machine& m) { m.settings.gpus.at(gpu).delay = delay; });
}

void Hang(int gpu) {
  Locked([&](Machine& m) { m.settings.gpus.at(gpu).hung = true; });
}

void Resume(int gpu) {
  Locked([&](Machine& m) { m.settings.gpus.at(gpu).hung = false; });
  Machine::Get().progress.notify_all();
}

void HangKernels(bool hang) {
  Locked([&](Machine& m) { m.settings.kernels_hung = hang; });
  Machine::Get().progress.notify_all();
}

void HoldCudaLock() {
  Locked([](Machine& m) { m.settings.locked_until = m.Ends(-1); });
}

void FailCall(const std::string& function, int error, int skip) {
  Locked(
      [&](Machine& m) { m.settings.planned_errors[function] = {error, skip}; });
}

void BeforeCall(const std::string& function, std::function<void()> action) {
  Locked([&](Machine& m) {
    m.settings.before_call[function] = std::move(action);
  });
}

bool HasContext(int gpu) {
  return Locked(
      [&](Machine& m) { return m.settings.gpus.at(gpu).has_context; });
}

void FailNextKernel(int gpu) {
  Locked([&](Machine& m) { m.settings.gpus.at(gpu).fail_next_kernel = true; });
}

int CallCount(const std::string& function) {
  return Locked([&](Machine& m) { return m.settings.call_counts[function]; });
}

std::vector<std::string> TakeViolations() {
  return Locked([](Machine& m) { return std::exchange(m.violations, {}); });
}

void Reset() {
  HangKernels(false);
  current_gpu = 0;
  for (int gpu = 0; gpu < kMaxGpus; ++gpu) {
    Delay(gpu, {});
    Resume(gpu);
  }
  for (const auto& reset : Locked([](Machine& m) { return m.resets; })) reset();
  Machine& machine = Machine::Get();
  std::unique_lock lock(machine.mutex);
  const std::vector<Point> ends = machine.Ends(-1);
  if (!machine.progress.wait_for(lock, std::chrono::seconds(60),
                                 [&] { return AllReached(ends); })) {
    machine.Violation("a stream's work never ended");
  }
  machine.settings = {};
  machine.progress.notify_all();
}

void ReportViolation(const std::string& message) {
  Locked([&](Machine& m) { m.Violation(message); });
}

int BeginCall(const std::string& function) {
  std::unique_lock lock(Machine::Get().mutex);
  RunHook(lock, function);
  return CountCall(Machine::Get(), function);
}

void AwaitCudaLock() {
  std::unique_lock lock(Machine::Get().mutex);
  AwaitLock(lock);
}

void OnAllocation(void (*check)(const std::string& function)) {
  Locked([&](Machine& m) { m.allocation_check = check; });
}

int CurrentGpu() { return current_gpu; }

std::shared_ptr<void> MarkCollectivePending(int gpu) {
  const auto count = [gpu](int change) {
    Locked([&](Machine& m) {
      m.pending_collectives += change;
      m.pending_collectives_on.at(gpu) += change;
    });
  };
  count(1);
  return {&Machine::Get(), [count](void* /*machine*/) { count(-1); }};
}

void LoadModule(const void* module, const std::string& user) {
  Locked([&](Machine& m) { m.LoadModule(module, user); });
}

void CheckMaySynchronize(const std::string& function) {
  Locked([&](Machine& m) { m.CheckMaySynchronize(function); });
}

void OnReset(std::function<void()> reset) {
  Locked([&](Machine& m) { m.resets.push_back(std::move(reset)); });
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaGetLastError() {
  return std::exchange(last_error, cudaSuccess);
}

cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorIllegalAddress:
      return "an illegal memory access was encountered";
    default:
      return "an error of the test double";
  }
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = GpuCount() == 0 ? 0 : CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  return Call(__func__).RunWithoutContext([&](Call& call) {
    *count = call.machine.settings.gpu_count;
    return cudaSuccess;
  });
}

cudaError_t cudaGetDevice(int* gpu) {
  return Call(__func__).RunWithoutContext([&](Call& /*call*/) {
    *gpu = current_gpu;
    return cudaSuccess;
  });
}

cudaError_t cudaSetDevice(int gpu) {
  return Call(__func__).RunWithoutContext([&](Call& call) {
    if (!Exists(call, gpu)) return cudaErrorInvalidDevice;
    current_gpu = gpu;
    is_bound = true;
    call.machine.settings.gpus[gpu].has_context = true;
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int gpu) {
  return Call(__func__).RunWithoutContext([&](Call& call) {
    if (!Exists(call, gpu)) return cudaErrorInvalidDevice;
    std::snprintf(id, size, "0000:%02x:00.0", gpu + 1);
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceCanAccessPeer(int* possible, int gpu, int peer) {
  return Call(__func__).RunWithoutContext([&](Call& call) {
    if (!Exists(call, gpu) || !Exists(call, peer)) {
      return cudaErrorInvalidDevice;
    }
    *possible = gpu != peer && call.machine.settings.peer_access_possible;
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned /*flags*/) {
  return Call(__func__).Run([&](Call& call) {
    if (!Exists(call, peer) || peer == current_gpu ||
        !call.machine.settings.peer_access_possible) {
      return call.Refuse("not a possible peer", cudaErrorInvalidDevice);
    }
    return std::exchange(call.machine.peer_enabled[current_gpu][peer], true)
               ? cudaErrorPeerAccessAlreadyEnabled
               : cudaSuccess;
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

// Nothing is captured. These two only show whether a capture would be whole.
cudaError_t cudaStreamBeginCapture(cudaStream_t /*stream*/,
                                   cudaStreamCaptureMode /*mode*/) {
  return Call(__func__).Run([](Call& call) {
    call.machine.settings.capturing = true;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t /*stream*/, cudaGraph_t* graph) {
  return Call(__func__).Run([&](Call& call) {
    *graph = nullptr;
    call.machine.settings.capturing = false;
    return std::exchange(call.machine.settings.capture_invalidated, false)
               ? cudaErrorStreamCaptureInvalidated
               : cudaSuccess;
  });
}

cudaError_t cudaDeviceSynchronize() {
  return Call(__func__).Run([&](Call& call) {
    call.Synchronize(call.machine.Ends(current_gpu));
    return call.StickyError(current_gpu);
  });
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace pardev::gpu_double
