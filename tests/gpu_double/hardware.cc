// control.h, for the programs that link the real CUDA runtime.

#include <chrono>
#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "gpu/device.h"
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
void FailCall(const std::string& /*function*/, int /*error*/, int /*skip*/) {}
// NOLINTBEGIN(performance-unnecessary-value-param): the double keeps it.
void BeforeCall(const std::string& /*function*/,
                std::function<void()> /*action*/) {}
// NOLINTEND(performance-unnecessary-value-param)
bool WasSelected(int /*gpu*/) { return false; }
void FailNextKernel(int /*gpu*/) {}
int CallCount(const std::string& /*function*/) { return 0; }
std::vector<std::string> TakeViolations() { return {}; }
void Reset() {}

}  // namespace pardev::gpu_double
