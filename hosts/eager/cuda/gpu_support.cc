#include "hosts/eager/cuda/gpu_support.h"

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "gpu/device.h"
#include "gpu/event.h"
#include "gpu/kernel_list.h"
#include "gpu/launch_counts.h"
#include "gpu/runtime.h"
#include "gpu/stream.h"
#include "hosts/eager/builtin_kernels.h"
#include "hosts/eager/cuda/cublas.h"
#include "hosts/eager/cuda/gpu_device.h"
#include "hosts/eager/cuda/kernels.h"
#include "hosts/eager/cuda/late_errors.h"
#include "hosts/eager/op_registry.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/gpu.h"
#include "pardev/parallel_device/device.h"

namespace pardev {
namespace {

namespace cuda = internal::cuda;

absl::StatusOr<cuda::Stream*> ThreadStream(Device& device) {
  auto* gpu = dynamic_cast<internal::gpu::GpuDevice*>(&device);
  if (gpu != nullptr) return gpu->ThreadStream();
  return absl::InvalidArgumentError(absl::StrCat(
      device.name(), " has no CUDA stream; pass a device such as gpu:0"));
}

absl::Status Order(int ordinal, void* first, void* then) {
  const cuda::DeviceScope scope(ordinal);
  PARDEV_RETURN_IF_ERROR(scope.status());
  PARDEV_ASSIGN_OR_RETURN(const cuda::Event event,
                          cuda::Event::Create(ordinal));
  PARDEV_RETURN_IF_ERROR(cuda::Check(
      cudaEventRecord(event.get(), static_cast<cudaStream_t>(first)),
      "recording an event"));
  return cuda::Check(
      cudaStreamWaitEvent(static_cast<cudaStream_t>(then), event.get(), 0),
      "waiting for an event");
}

}  // namespace

int GpuCount() { return cuda::DeviceCount(); }

absl::Status OrderStreamAfterDevice(void* stream, Device& gpu) {
  PARDEV_ASSIGN_OR_RETURN(const cuda::Stream* own, ThreadStream(gpu));
  cuda::AwaitPeerLaunches();  // The caller is about to use CUDA itself.
  return Order(own->ordinal(), own->get(), stream);
}

absl::Status OrderDeviceAfterStream(Device& gpu, void* stream) {
  PARDEV_ASSIGN_OR_RETURN(cuda::Stream* const own, ThreadStream(gpu));
  own->CountEntry();
  return Order(own->ordinal(), stream, own->get());
}

namespace internal::gpu {

absl::StatusOr<std::shared_ptr<Device>> CreateDevice(
    int ordinal, const std::shared_ptr<const OpRegistry>& registry,
    std::optional<size_t> memory_limit,
    std::shared_ptr<LateErrors>& late_errors) {
  PARDEV_RETURN_IF_ERROR(cuda::CheckDevice(ordinal));
  PARDEV_RETURN_IF_ERROR(cuda::LoadKernels(ordinal));
  // All else works without cuBLAS, and a product will say what is wrong.
  WarmUpCublas(ordinal).IgnoreError();
  if (late_errors == nullptr) {
    PARDEV_ASSIGN_OR_RETURN(late_errors, LateErrors::Create(ordinal));
  }
  return std::make_shared<GpuDevice>(ordinal, registry, memory_limit,
                                     late_errors);
}

KernelList Kernels() {
  KernelList all;
  for (const KernelList& part :
       {ConversionKernels(), ElementwiseKernels(), IndexingKernels(),
        ReductionKernels(), TrainingKernels()}) {
    all.insert(all.end(), part.begin(), part.end());
  }
  return all;
}

}  // namespace internal::gpu
}  // namespace pardev
