#ifndef PARDEV_HOSTS_EAGER_VARIABLE_H_
#define PARDEV_HOSTS_EAGER_VARIABLE_H_

#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <typeinfo>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "device_thread/fork_guard.h"
#include "hosts/eager/eager_device.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal {

// The handle to a variable of an EagerDevice. Values given to it are
// DenseTensors of that device. Thread-safe.
class Variable final : public TensorHandle {
 public:
  // Null unless `tensor`, which is not null, is one.
  static const Variable* From(const Tensor& tensor) {
    const TensorHandle& handle = *tensor;
    return typeid(handle) == typeid(Variable)
               ? static_cast<const Variable*>(&handle)
               : nullptr;
  }

  // What is not given here is fixed by the first value.
  Variable(EagerDevice& device, std::optional<DType> dtype,
           std::optional<Shape> shape);

  absl::StatusOr<Tensor> Read() const;
  absl::Status Assign(Tensor value) const;
  absl::Status Destroy() const;

  // Fails as Assign would with a value of `spec`.
  absl::Status CheckAssignable(const TensorSpec& spec) const;

  // A variable of `device` that has the present value and refuses writes.
  absl::StatusOr<Tensor> SnapshotOn(EagerDevice& device) const;

  // The right to update a variable in place, which cannot then fail. While one
  // exists the variable shares its memory with no tensor: reads and assignments
  // copy. It holds no lock, so its owner may wait for other replicas.
  class WriteAccess {
   public:
    WriteAccess(WriteAccess&& other) noexcept
        : variable_(std::exchange(other.variable_, nullptr)) {}
    WriteAccess& operator=(WriteAccess&&) = delete;
    ~WriteAccess();

    std::mutex& mutex() const { return variable_->mutex_; }
    // Valid while mutex() is held. On a GPU, orders the calling thread's work
    // after every earlier use, which fails only if the GPU has.
    absl::StatusOr<KernelOutput> Memory() const;

   private:
    friend class Variable;
    explicit WriteAccess(const Variable* variable) : variable_(variable) {}

    const Variable* variable_;
  };

  // Fails unless the value has `spec`. The result must not outlive the
  // variable.
  absl::StatusOr<WriteAccess> AcquireFor(const TensorSpec& spec) const;

  absl::StatusOr<Shape> shape() const override {
    return absl::StatusOr<Shape>(absl::in_place);
  }
  absl::Status CopyToHost(absl::Span<std::byte> destination) const override;
  std::string Summary() const override;

 private:
  EagerDevice& eager_device() const;

  // These need mutex_.
  absl::Status CheckAlive() const;
  absl::Status CheckAssigned() const;
  absl::Status CheckWritable() const;
  absl::Status CheckFits(const TensorSpec& spec) const;
  absl::StatusOr<Tensor> SharableValue() const;

  const ForkGuard fork_guard_;
  // In a snapshot, the device of the original.
  std::shared_ptr<Device> snapshot_of_;

  mutable std::mutex mutex_;
  mutable std::optional<DType> value_dtype_;
  mutable std::optional<Shape> value_shape_;
  mutable Tensor value_;
  mutable int writers_ = 0;
  mutable bool destroyed_ = false;
};

}  // namespace pardev::internal

#endif  // PARDEV_HOSTS_EAGER_VARIABLE_H_
