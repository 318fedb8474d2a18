#include "gpu/kernel_list.h"

#include <cuda_runtime_api.h>

#include <cstddef>
#include <map>
#include <mutex>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "gpu/runtime.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::cuda {
namespace {

struct KernelList {
  static KernelList& Get() {
    static auto* const list = new KernelList;
    return *list;
  }

  std::mutex mutex;  // Never held during a call to CUDA.
  std::vector<const void*> kernels;
  std::map<int, size_t> loaded;  // How many of them, by GPU.
};

}  // namespace

bool ListKernel(const void* kernel) {
  KernelList& list = KernelList::Get();
  const std::lock_guard lock(list.mutex);
  list.kernels.push_back(kernel);
  return true;
}

// Threads that come at once may load the same kernel, which does no harm.
absl::Status LoadKernels(int ordinal) {
  const DeviceScope scope(ordinal);
  PARDEV_RETURN_IF_ERROR(scope.status());
  KernelList& list = KernelList::Get();
  std::unique_lock lock(list.mutex);
  size_t& loaded = list.loaded[ordinal];
  while (loaded < list.kernels.size()) {
    const size_t index = loaded;
    const void* const kernel = list.kernels[index];
    lock.unlock();
    cudaFuncAttributes attributes;
    if (const cudaError_t error = cudaFuncGetAttributes(&attributes, kernel)) {
      return ErrorAsStatus(error,
                           absl::StrCat("loading a kernel on gpu:", ordinal));
    }
    lock.lock();
    if (loaded == index) ++loaded;
  }
  return absl::OkStatus();
}

}  // namespace pardev::internal::cuda
