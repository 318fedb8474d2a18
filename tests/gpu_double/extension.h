// What the doubles of cuBLAS and NCCL need from that of the CUDA runtime. All
// three are one shared library, which pardev loads in place of the real ones.

#ifndef PARDEV_TESTS_GPU_DOUBLE_EXTENSION_H_
#define PARDEV_TESTS_GPU_DOUBLE_EXTENSION_H_

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

namespace pardev::gpu_double {

// Fails the running test.
void ReportViolation(const std::string& message);

// Counts a call, and returns what FailCall has planned for it, or 0. First runs
// what BeforeCall has, so the caller must hold no lock.
int BeginCall(const std::string& function);

// Blocks during HoldCudaLock.
void AwaitCudaLock();

// The calling thread's current GPU.
int CurrentGpu();

// The GPU of a stream. A violation, and -1, if it is null or destroyed.
int GpuOf(cudaStream_t stream);

// Runs `work` on the stream's thread, after what the stream already holds. It
// may block, and may touch device memory, but may not call CUDA. It is dropped
// unrun after a sticky error. The current GPU is not checked.
cudaError_t Enqueue(cudaStream_t stream, std::function<void()> work);

// Whether the range lies in one live allocation that `gpu` can reach. If not,
// reports a violation that names `user`. An empty range is always fine.
bool CheckDeviceMemory(const void* address, size_t bytes, int gpu,
                       const std::string& user);

// While the result lives, a collective counts as pending, so that a free or a
// synchronizing call is a violation, and so is loading code on `gpu`. Capture
// it in the enqueued work.
std::shared_ptr<void> MarkCollectivePending(int gpu = 0);

// Loads the code that `module` stands for on the current GPU, unless it is
// there.
void LoadModule(const void* module, const std::string& user);

// A violation if a collective is pending: for calls such as cublasDestroy.
void CheckMaySynchronize(const std::string& function);

// Has each cudaMalloc and cudaHostAlloc call `check` first, with its name.
void OnAllocation(void (*check)(const std::string& function));

// Whether touching device memory outside a stream's work is a crash here. That
// takes a processor with protection keys.
bool GuardsDeviceMemory();

// Adds to what Reset does, before it waits for the streams.
void OnReset(std::function<void()> reset);

}  // namespace pardev::gpu_double

#endif  // PARDEV_TESTS_GPU_DOUBLE_EXTENSION_H_
