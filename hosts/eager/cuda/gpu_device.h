#ifndef PARDEV_HOSTS_EAGER_CUDA_GPU_DEVICE_H_
#define PARDEV_HOSTS_EAGER_CUDA_GPU_DEVICE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "device_thread/fork_guard.h"
#include "gpu/buffer.h"
#include "gpu/stream.h"
#include "hosts/eager/cuda/fault_record.h"
#include "hosts/eager/cuda/late_errors.h"
#include "hosts/eager/dense_tensor.h"
#include "hosts/eager/eager_device.h"
#include "hosts/eager/op_registry.h"
#include "pardev/hosts/eager/kernel.h"

namespace pardev::internal::gpu {

// Holds tensors in one GPU's memory, and enqueues each op on the calling
// thread's stream. Destroying it neither waits for that work nor harms it.
class GpuDevice final : public EagerDevice {
 public:
  GpuDevice(int ordinal, std::weak_ptr<const OpRegistry> registry,
            std::optional<size_t> memory_limit,
            std::shared_ptr<LateErrors> late_errors);

  // The calling thread's stream, for which Synchronize will wait.
  absl::StatusOr<cuda::Stream*> ThreadStream();

  FaultRecord* fault_record() const { return late_errors_->record(ordinal_); }

  absl::Status Synchronize() override;

  absl::StatusOr<DeviceMemory> AllocateMemory(size_t bytes) override;
  void FreeMemory(const DeviceMemory& memory, size_t bytes) override;
  absl::Status Upload(const DenseTensor& to, const void* host) override;
  absl::Status Download(void* host, const DenseTensor& from) override;
  absl::Status Copy(const DenseTensor& to, const DenseTensor& from) override;
  absl::Status Order(const cuda::Buffer& buffer, bool update) override;
  absl::Status Enqueue(const Kernel& kernel, KernelCall call) override;

 private:
  // The stream of a thread that has used this device.
  struct StreamEntry {
    std::shared_ptr<cuda::Stream> stream;
    // Expires when the thread ends.
    std::weak_ptr<void> thread;
  };

  void AddStream(cuda::Stream& stream);

  const int ordinal_;
  // Unlike its address, never that of an earlier device.
  const uint64_t id_;
  const size_t memory_limit_;
  const std::shared_ptr<LateErrors> late_errors_;
  const ForkGuard fork_guard_;
  std::atomic<size_t> bytes_in_use_ = 0;

  std::mutex mutex_;
  std::vector<StreamEntry> streams_;
};

}  // namespace pardev::internal::gpu

#endif  // PARDEV_HOSTS_EAGER_CUDA_GPU_DEVICE_H_
