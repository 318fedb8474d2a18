// control.h, for the programs that link the real CUDA runtime.

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "gpu/device.h"
#include "gpu/driver.h"
#include "gpu/runtime.h"
#include "tests/gpu_double/control.h"

namespace pardev::gpu_double {

bool IsActive() { return false; }
int GpuCount() { return internal::cuda::DeviceCount(); }
void SetGpuCount(int /*count*/) {}
void SetMemorySize(size_t /*bytes_per_gpu*/) {}
void SetPeerAccess(bool /*possible*/) {}
void Delay(int /*gpu*/, std::chrono::microseconds /*delay*/) {}
void Hang(int /*gpu*/) {}
void Resume(int /*gpu*/) {}
void HangKernels(bool /*hang*/) {}
void HoldCudaLock() {}
void FailCall(const std::string& /*function*/, int /*error*/, int /*skip*/) {}
// NOLINTBEGIN(performance-unnecessary-value-param): the double keeps it.
void BeforeCall(const std::string& /*function*/,
                std::function<void()> /*action*/) {}
// NOLINTEND(performance-unnecessary-value-param)
bool HasContext(int /*gpu*/) { return false; }
void TreatRanksAsProcesses() {}
void FailNextKernel(int /*gpu*/) {}
int CallCount(const std::string& /*function*/) { return 0; }

// Blames the test that has left a GPU unusable, and not the next.
std::vector<std::string> TakeViolations() {
  std::vector<std::string> faults;
  for (int gpu = 0; gpu < GpuCount(); ++gpu) {
    if (!internal::cuda::driver::HasContext(gpu)) continue;
    const internal::cuda::DeviceScope scope(gpu);
    const absl::Status status =
        internal::cuda::Check(cudaDeviceSynchronize(), "after the test");
    if (!status.ok()) faults.push_back(status.ToString());
  }
  return faults;
}

void Reset() {}

}  // namespace pardev::gpu_double
