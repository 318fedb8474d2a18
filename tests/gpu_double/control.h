// How a test declared with pardev_gpu_test steers the double of the CUDA
// runtime. The same test also runs on hardware, where the controls do nothing.
// They are reset after each test, and a violation left untaken fails it.

#ifndef PARDEV_TESTS_GPU_DOUBLE_CONTROL_H_
#define PARDEV_TESTS_GPU_DOUBLE_CONTROL_H_

#include <chrono>
#include <cstddef>
#include <functional>
#include <string>
#include <vector>

// For a test's body or SetUp. The double has four GPUs.
#define PARDEV_REQUIRE_GPUS(count)                \
  if (::pardev::gpu_double::GpuCount() < (count)) \
  GTEST_SKIP() << "needs " << (count) << " GPUs"

#define PARDEV_REQUIRE_DOUBLE()          \
  if (!::pardev::gpu_double::IsActive()) \
  GTEST_SKIP() << "needs the test "      \
                  "double"

namespace pardev::gpu_double {

// False on hardware.
bool IsActive();
int GpuCount();

// At most 8. With 0, CUDA says that there is no driver.
void SetGpuCount(int count);
void SetMemorySize(size_t bytes_per_gpu);
// Whether cudaDeviceCanAccessPeer says yes. It does by default.
void SetPeerAccess(bool possible);

// Each piece of work on a GPU's streams starts this late.
void Delay(int gpu, std::chrono::microseconds delay);

// No more work starts on a GPU's streams until Resume.
void Hang(int gpu);
void Resume(int gpu);

// The same for the kernels of all GPUs, but not those of cuBLAS or NCCL.
void HangKernels(bool hang);

// Every call that needs CUDA's lock blocks until the work enqueued so far has
// ended, as when another thread is in cudaFree.
void HoldCudaLock();

// After `skip` more calls of `function`, such as "cudaMalloc", one call returns
// the cudaError_t `error`.
void FailCall(const std::string& function, int error, int skip = 0);

// Runs `action` once, on the thread that next calls this function, before the
// call has any effect. It may block.
void BeforeCall(const std::string& function, std::function<void()> action);

// Whether a call has made a context on this GPU in this test. Nearly any does,
// on the thread's current one.
bool HasContext(int gpu);

// NCCL's ranks are threads of this test that stand for processes, so they share
// no lock of CUDA's.
void TreatRanksAsProcesses();

// The next kernel on a GPU hits an illegal address. Work there is then dropped,
// and calls return that error, until the test ends.
void FailNextKernel(int gpu);

// How often `function` has been called in this test.
int CallCount(const std::string& function);

// Returns and forgets the breaches of CUDA's, cuBLAS's and NCCL's rules.
std::vector<std::string> TakeViolations();

// Ends the hangs, lets the streams finish and restores the defaults.
void Reset();

}  // namespace pardev::gpu_double

#endif  // PARDEV_TESTS_GPU_DOUBLE_CONTROL_H_
