// A TensorFlow device and its tensors, as a ParallelDevice sees them.

#ifndef PARDEV_HOSTS_TENSORFLOW_COMPONENT_H_
#define PARDEV_HOSTS_TENSORFLOW_COMPONENT_H_

#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "hosts/tensorflow/c_api.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal::tf {

// What one replica does with its components of an op's inputs.
using OpBody = absl::FunctionRef<absl::StatusOr<Tensors>(
    Replica&, absl::Span<const Tensor>)>;

// An op that a Component runs by calling `body`, which must outlive it.
Op MakeOp(std::string name, const OpBody& body);

class Component final : public Device {
 public:
  // `name` is any that the context knows for a local or a remote device.
  static absl::StatusOr<std::shared_ptr<Component>> Create(
      TFE_Context* context, const std::string& name);

  TFE_Context* context() const { return context_; }
  const std::string& full_name() const { return full_name_; }
  bool remote() const { return remote_; }

  // Makes `handle` a tensor of this device, wherever its memory is.
  Tensor Wrap(Handle handle);

  // A tensor with the value of `handle`, which stays the caller's. CPUs share
  // its memory, and a resource stays where it is.
  absl::StatusOr<Tensor> Adopt(TFE_TensorHandle* handle);

  absl::StatusOr<Tensors> Dispatch(const Op& op,
                                   absl::Span<const Tensor> inputs,
                                   Replica* replica) override;
  absl::StatusOr<Tensor> CopyFromHost(
      const TensorSpec& spec, absl::Span<const std::byte> bytes) override;
  // On a GPU, only within RunOnGpu, to which it lends the memory.
  absl::StatusOr<Allocation> Allocate(const TensorSpec& spec) override;

 private:
  Component(TFE_Context* context, const std::string& full_name,
            const std::string& local_prefix, std::optional<int> cuda_device);

  TFE_Context* const context_;
  const std::string full_name_;
  const bool remote_;
};

class ComponentTensor final : public TensorHandle {
 public:
  // `tensor` must live on a Component.
  static const ComponentTensor& Of(const Tensor& tensor) {
    return static_cast<const ComponentTensor&>(*tensor);
  }

  ComponentTensor(std::shared_ptr<Device> device, Handle handle,
                  const void* gpu_data = nullptr);

  TFE_TensorHandle* handle() const { return handle_.get(); }
  Type type() const { return api.TFE_TensorHandleDataType(handle()); }

  // The value in host memory, shared if it is there already. Blocks.
  absl::StatusOr<Owned<TF_Tensor>> Resolve() const;

  // The value in the memory of the local `device`, shared if it is there
  // already. Blocks.
  absl::StatusOr<Handle> In(const std::string& device) const;

  // Within RunOnGpu: a tensor of this value whose data() is ready in its GPU's
  // memory, and lent. Blocks.
  absl::StatusOr<Tensor> LendOnGpu() const;

  // Whether the two have the same shape and bits. They must share a type.
  absl::StatusOr<bool> Equals(const ComponentTensor& other) const;

  absl::StatusOr<Shape> shape() const override;
  absl::Status CopyToHost(absl::Span<std::byte> destination) const override;
  const void* data() const override;
  std::string Summary() const override;

 private:
  const Component& component() const {
    return static_cast<const Component&>(*device());
  }

  Handle handle_;
  const void* gpu_data_;
  mutable std::once_flag resolve_once_;
  mutable Owned<TF_Tensor> resolved_;  // Keeps data() valid.
};

// Another reference to the same tensor.
Handle Share(TFE_TensorHandle* handle);

}  // namespace pardev::internal::tf

#endif  // PARDEV_HOSTS_TENSORFLOW_COMPONENT_H_
