#ifndef PARDEV_HOSTS_EAGER_EAGER_DEVICE_H_
#define PARDEV_HOSTS_EAGER_EAGER_DEVICE_H_

#include <cstddef>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "device_thread/fork_guard.h"
#include "hosts/eager/dense_tensor.h"
#include "hosts/eager/op_registry.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal {

// What the runtime's own devices share: finding an op, bringing in its inputs,
// checking shapes, and running it. A type of device adds its memory, and how
// work on that memory is ordered.
class EagerDevice : public Device {
 public:
  DeviceType type() const { return type_; }

  absl::StatusOr<Tensors> Dispatch(const Op& op,
                                   absl::Span<const Tensor> inputs,
                                   Replica* replica) final;
  absl::StatusOr<Tensor> CopyFromHost(const TensorSpec& spec,
                                      absl::Span<const std::byte> bytes) final;
  absl::StatusOr<Tensor> BorrowFromHost(
      const TensorSpec& spec, absl::Span<const std::byte> bytes,
      const std::shared_ptr<const void>& owner) final;
  absl::StatusOr<Tensor> CopyIn(const Tensor& tensor) final;
  absl::StatusOr<Allocation> Allocate(const TensorSpec& spec) final;

  // Copies a DenseTensor of any device into new memory of this device.
  absl::StatusOr<Tensor> Clone(const Tensor& tensor);

  // Runs a kernel whose memory has been ordered.
  absl::Status Launch(const Kernel& kernel, const KernelCall& call) {
    return type_ == DeviceType::kCpu ? kernel(call) : Enqueue(kernel, call);
  }

  // `bytes` is never 0. Memory may be freed on any thread, and after a fork.
  virtual absl::StatusOr<DeviceMemory> AllocateMemory(size_t bytes) = 0;
  virtual void FreeMemory(const DeviceMemory& memory, size_t bytes) = 0;

  // These copy a whole tensor, which is never empty. `to` is new.
  virtual absl::Status Upload(const DenseTensor& to, const void* host) = 0;
  virtual absl::Status Download(void* host, const DenseTensor& from) = 0;
  // `from` lives on any EagerDevice.
  virtual absl::Status Copy(const DenseTensor& to, const DenseTensor& from) = 0;

  // Only a GPU overrides these two. See DenseTensor::OrderRead, and Launch.
  virtual absl::Status Order(const cuda::Buffer& /*buffer*/, bool /*update*/) {
    return absl::OkStatus();
  }
  virtual absl::Status Enqueue(const Kernel& kernel, KernelCall call) {
    return kernel(call);
  }

 protected:
  // The context owns `registry`. A function may hold tensors, and so devices,
  // which would make a cycle if devices owned it too.
  EagerDevice(std::string name, DeviceType type, DeviceTraits traits,
              std::weak_ptr<const OpRegistry> registry)
      : Device(std::move(name), traits),
        type_(type),
        registry_(std::move(registry)) {}

 private:
  // Whether `tensor` is a DenseTensor or a Variable of this device.
  bool Holds(const Tensor& tensor) const;
  absl::StatusOr<Tensor> Import(const Tensor& tensor);
  absl::StatusOr<Tensors> ImportAll(absl::Span<const Tensor> tensors);

  absl::StatusOr<Tensors> RunBuiltin(const OpDefinition& definition,
                                     const Op& op,
                                     absl::Span<const Tensor> inputs,
                                     Replica* replica);
  absl::StatusOr<Tensors> RunRegistered(const Op& op,
                                        absl::Span<const Tensor> inputs,
                                        Replica* replica);
  absl::StatusOr<Tensors> RunKernel(const OpDefinition& definition,
                                    const Op& op,
                                    absl::Span<const Tensor> inputs,
                                    Replica* replica);

  const DeviceType type_;
  const std::weak_ptr<const OpRegistry> registry_;
  const ForkGuard fork_guard_;
};

// INVALID_ARGUMENT if `tensor` is a variable.
absl::Status CheckIsValue(const Tensor& tensor);

}  // namespace pardev::internal

#endif  // PARDEV_HOSTS_EAGER_EAGER_DEVICE_H_
