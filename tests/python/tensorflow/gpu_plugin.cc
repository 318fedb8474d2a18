// A TensorFlow device plugin whose GPUs are those of the double of CUDA. So a
// TensorFlow without GPU support places, allocates, copies and enqueues as it
// does on a GPU. An op that it has no kernel for there runs on the CPU.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "tensorflow/c/experimental/stream_executor/stream_executor.h"
#include "tensorflow/c/kernels.h"
#include "tests/gpu_double/control.h"
#include "tests/gpu_double/extension.h"
#include "tests/gpu_double/nccl_control.h"

namespace pardev::gpu_double {
namespace {

constexpr int64_t kMemoryPerGpu = int64_t{16} << 20;
constexpr size_t kHostAlignment = 256;

std::atomic<int64_t> host_bytes = 0;

cudaStream_t Cuda(SP_Stream stream) {
  return reinterpret_cast<cudaStream_t>(stream);
}
cudaEvent_t Cuda(SP_Event event) {
  return reinterpret_cast<cudaEvent_t>(event);
}

// TensorFlow makes them all before it runs an op.
std::vector<SP_Stream>& StreamsOf(const SP_Device* device) {
  return *static_cast<std::vector<SP_Stream>*>(device->device_handle);
}

// For the callbacks that have nothing to do.
constexpr auto kNothing = [](auto... /*arguments*/) {};

// Polls, since the double forbids blocking calls during any collective.
void Finish(SP_Stream stream) {
  while (cudaStreamQuery(Cuda(stream)) == cudaErrorNotReady) {
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

void Copy(SP_Stream stream, void* to, const void* from, uint64_t bytes) {
  Enqueue(Cuda(stream), [=] { std::memcpy(to, from, bytes); });
}

void DefineMemory(SP_StreamExecutor& table) {
  table.allocate = [](auto* device, uint64_t bytes, auto, auto* memory) {
    cudaSetDevice(device->ordinal);
    cudaMalloc(&memory->opaque, bytes);
    memory->size = bytes;
  };
  table.deallocate = [](auto*, auto* memory) { cudaFree(memory->opaque); };
  table.host_memory_allocate = [](auto*, uint64_t bytes) {
    return std::aligned_alloc(kHostAlignment, bytes);
  };
  table.host_memory_deallocate = [](auto*, void* data) { std::free(data); };
  table.get_allocator_stats = [](auto...) -> TF_Bool { return 0; };
  table.device_memory_usage = [](auto*, auto* free, auto* total) -> TF_Bool {
    *free = *total = kMemoryPerGpu;
    return 1;
  };
  table.memcpy_dtoh = [](auto*, auto stream, void* to, auto* from, auto bytes,
                         auto*) {
    host_bytes += static_cast<int64_t>(bytes);
    Copy(stream, to, from->opaque, bytes);
  };
  table.memcpy_htod = [](auto*, auto stream, auto* to, auto* from, auto bytes,
                         auto*) {
    host_bytes += static_cast<int64_t>(bytes);
    Copy(stream, to->opaque, from, bytes);
  };
  table.memcpy_dtod = [](auto*, auto stream, auto* to, auto* from, auto bytes,
                         auto*) {
    Copy(stream, to->opaque, from->opaque, bytes);
  };
  // TensorFlow demands these, and no test may come to need them unnoticed.
  const auto unused = [](auto... /*arguments*/) { std::abort(); };
  table.sync_memcpy_dtoh = unused;
  table.sync_memcpy_htod = unused;
  table.sync_memcpy_dtod = unused;
  table.mem_zero = unused;
  table.memset = unused;
  table.memset32 = unused;
  table.block_host_for_event = unused;
  table.create_timer = unused;
  table.destroy_timer = unused;
  table.start_timer = unused;
  table.stop_timer = unused;
}

void DefineStreams(SP_StreamExecutor& table) {
  table.create_stream = [](auto* device, auto* stream, auto*) {
    cudaSetDevice(device->ordinal);
    cudaStreamCreateWithFlags(reinterpret_cast<cudaStream_t*>(stream),
                              cudaStreamNonBlocking);
    StreamsOf(device).push_back(*stream);
  };
  table.destroy_stream = kNothing;  // They stay listed.
  table.create_stream_dependency = [](auto*, auto, auto other, auto*) {
    Finish(other);
  };
  table.get_stream_status = kNothing;
  table.block_host_until_done = [](auto*, auto stream, auto*) {
    Finish(stream);
  };
  // Not pardev's streams, for which TensorFlow's own GPU device does not wait.
  table.synchronize_all_activity = [](auto* device, auto*) {
    std::ranges::for_each(StreamsOf(device), Finish);
  };
  table.host_callback = [](auto*, auto stream, auto callback,
                           void* argument) -> TF_Bool {
    Finish(stream);
    TF_Status* const status = TF_NewStatus();
    callback(argument, status);
    TF_DeleteStatus(status);
    return 1;
  };
  table.create_event = [](auto* device, auto* event, auto*) {
    cudaSetDevice(device->ordinal);
    cudaEventCreateWithFlags(reinterpret_cast<cudaEvent_t*>(event),
                             cudaEventDisableTiming);
  };
  table.destroy_event = [](auto*, auto event) {
    cudaEventDestroy(Cuda(event));
  };
  table.get_event_status = [](auto*, auto event) {
    return cudaEventQuery(Cuda(event)) == cudaSuccess ? SE_EVENT_COMPLETE
                                                      : SE_EVENT_PENDING;
  };
  table.record_event = [](auto* device, auto stream, auto event, auto*) {
    cudaSetDevice(device->ordinal);
    cudaEventRecord(Cuda(event), Cuda(stream));
  };
  table.wait_for_event = [](auto*, auto stream, auto event, auto*) {
    cudaStreamWaitEvent(Cuda(stream), Cuda(event), 0);
  };
}

// The op Neg on float32. It writes late, to catch whoever does not wait.
void Negate(void* /*kernel*/, TF_OpKernelContext* context) {
  using Tensor = std::unique_ptr<TF_Tensor, decltype(&TF_DeleteTensor)>;
  const std::unique_ptr<TF_Status, decltype(&TF_DeleteStatus)> status(
      TF_NewStatus(), TF_DeleteStatus);
  TF_Tensor* given = nullptr;
  TF_GetInput(context, 0, &given, status.get());
  const Tensor input(given, TF_DeleteTensor);
  const int64_t count = TF_TensorElementCount(given);
  const Tensor output(TF_AllocateOutput(context, 0, TF_FLOAT, &count, 1,
                                        TF_TensorByteSize(given), status.get()),
                      TF_DeleteTensor);
  const auto* from = static_cast<const float*>(TF_TensorData(given));
  auto* to = static_cast<float*>(TF_TensorData(output.get()));
  Enqueue(Cuda(TF_GetStream(context, status.get())), [=] {
    std::this_thread::sleep_for(std::chrono::milliseconds(30));
    std::transform(from, from + count, to, std::negate<>());
  });
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): TensorFlow looks for these two.
#pragma GCC visibility push(default)
extern "C" {

void SE_InitPlugin(SE_PlatformRegistrationParams* params,
                   TF_Status* /*status*/) {
  params->destroy_platform = kNothing;
  params->destroy_platform_fns = kNothing;
  params->platform->name = "PARDEV_DOUBLE";
  params->platform->type = "GPU";
  params->platform->use_bfc_allocator = 1;
  SP_PlatformFns& table = *params->platform_fns;
  table.get_device_count = [](auto*, int* count, auto*) {
    *count = GpuCount();
  };
  table.create_device = [](auto*, auto* wanted, auto*) {
    wanted->device->ordinal = wanted->ordinal;
    wanted->device->device_handle = new std::vector<SP_Stream>;
  };
  table.create_stream_executor = [](auto*, auto* wanted, auto*) {
    DefineMemory(*wanted->stream_executor);
    DefineStreams(*wanted->stream_executor);
  };
  table.create_device_fns = kNothing;
  table.create_timer_fns = [](auto*, auto* timer, auto*) {
    timer->nanoseconds = [](auto) { return uint64_t{0}; };
  };
  table.destroy_device = kNothing;
  table.destroy_device_fns = kNothing;
  table.destroy_stream_executor = kNothing;
  table.destroy_timer_fns = kNothing;
}

void TF_InitKernel() {
  TF_Status* const status = TF_NewStatus();
  TF_KernelBuilder* const builder =
      TF_NewKernelBuilder("Neg", "GPU", nullptr, Negate, nullptr);
  TF_KernelBuilder_TypeConstraint(builder, "T", TF_FLOAT, status);
  TF_RegisterKernelBuilder("Neg", builder, status);
  TF_DeleteStatus(status);
}
// NOLINTEND(readability-identifier-naming)

// The rest is for the tests, through ctypes.

// What TensorFlow has copied between the host and the GPUs.
int64_t HostBytes() { return host_bytes.load(); }

int CountCalls(const char* function) { return CallCount(function); }

int CountViolations() { return static_cast<int>(TakeViolations().size()); }

void HangAllReduces(bool hang) {
  (hang ? HangNccl : ResumeNccl)(NcclStep::kAllReduce);
}

void HangGpu(int gpu, bool hang) { (hang ? Hang : Resume)(gpu); }

void BreakNccl(int gpu) { RaiseNcclError(gpu); }

void ShareNccl(const char* folder) { ShareNcclThrough(folder); }

}  // extern "C"
#pragma GCC visibility pop

}  // namespace pardev::gpu_double
