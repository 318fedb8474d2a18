#include "gpu/driver.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>

namespace pardev::internal::cuda::driver {
namespace {

// The first release with all of these functions, and their present signatures.
constexpr unsigned kVersion = 12050;

template <typename Function>
class EntryPoint {
 public:
  explicit EntryPoint(const char* name) {
    cudaGetDriverEntryPointByVersion(name, &address_, kVersion,
                                     cudaEnableDefault);
  }

  // The driver and the runtime number their errors alike.
  template <typename... Arguments>
  cudaError_t operator()(Arguments... arguments) const {
    if (address_ == nullptr) return cudaErrorCallRequiresNewerDriver;
    return static_cast<cudaError_t>(
        reinterpret_cast<Function*>(address_)(arguments...));
  }

 private:
  void* address_ = nullptr;
};

// The runtime gives a thread its context only at the first call that needs one.
CUcontext BindContext() {
  static const EntryPoint<decltype(cuCtxGetCurrent)> get_context(
      "cuCtxGetCurrent");
  CUcontext context = nullptr;
  int ordinal = 0;
  if (get_context(&context) == cudaSuccess && context == nullptr &&
      cudaGetDevice(&ordinal) == cudaSuccess &&
      cudaSetDevice(ordinal) == cudaSuccess) {
    get_context(&context);
  }
  return context;
}

}  // namespace

bool HasContext(int ordinal) {
  static const EntryPoint<decltype(cuDeviceGet)> get_device("cuDeviceGet");
  static const EntryPoint<decltype(cuDevicePrimaryCtxGetState)> get_state(
      "cuDevicePrimaryCtxGetState");
  CUdevice device = 0;
  unsigned flags = 0;
  int active = 0;
  return get_device(&device, ordinal) == cudaSuccess &&
         get_state(device, &flags, &active) == cudaSuccess && active != 0;
}

cudaError_t WriteValue(cudaStream_t stream, const void* address,
                       uint64_t value) {
  static const EntryPoint<decltype(cuStreamWriteValue64)> write(
      "cuStreamWriteValue64");
  BindContext();
  return write(stream, reinterpret_cast<CUdeviceptr>(address), value,
               CU_STREAM_WRITE_VALUE_DEFAULT);
}

cudaError_t WaitValue(cudaStream_t stream, const void* address,
                      uint64_t value) {
  static const EntryPoint<decltype(cuStreamWaitValue64)> wait(
      "cuStreamWaitValue64");
  BindContext();
  return wait(stream, reinterpret_cast<CUdeviceptr>(address), value,
              CU_STREAM_WAIT_VALUE_GEQ);
}

cudaError_t RecordAllStreams(cudaEvent_t event) {
  static const EntryPoint<decltype(cuCtxRecordEvent)> record(
      "cuCtxRecordEvent");
  return record(BindContext(), event);
}

}  // namespace pardev::internal::cuda::driver
