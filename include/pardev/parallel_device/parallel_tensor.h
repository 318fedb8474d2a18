#ifndef PARDEV_PARALLEL_DEVICE_PARALLEL_TENSOR_H_
#define PARDEV_PARALLEL_DEVICE_PARALLEL_TENSOR_H_

#include <cstddef>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {

class ParallelDevice;

// One tensor per replica of a parallel device. They share a dtype and may
// differ in shape. Made by ParallelDevice::Pack and by ops on that device.
class ParallelTensor final : public TensorHandle {
 public:
  // Null unless `tensor` is a parallel tensor. Valid as long as `tensor`.
  static const ParallelTensor* From(const Tensor& tensor);

  // Returns a tensor of `device` made of `replicas`, which live on its
  // replicas' devices, in rank order, and share a dtype. Pack is the usual way.
  static absl::StatusOr<Tensor> Create(ParallelDevice& device,
                                       Tensors replicas);

  ParallelDevice& parallel_device() const;

  // The tensor of each replica, in rank order. Unlike Unpack, this looks
  // through nested parallel devices.
  absl::Span<const Tensor> replicas() const { return replicas_; }

  // A dimension in which the components differ is -1. UNIMPLEMENTED if they
  // differ in rank.
  absl::StatusOr<Shape> shape() const override;

  // Copy-off. These two work when all components are equal, bit for bit;
  // otherwise they give FAILED_PRECONDITION, which says to unpack. On a strict
  // device with several components they give UNIMPLEMENTED.
  absl::StatusOr<TensorSpec> spec() const override;
  absl::Status CopyToHost(absl::Span<std::byte> destination) const override;

  // {"CPU:0": 3, "CPU:1": [1, 2]}
  std::string Summary() const override;

 private:
  struct Passkey {
    explicit Passkey() = default;
  };

 public:
  ParallelTensor(Passkey passkey, std::shared_ptr<Device> device,
                 Tensors replicas);

 private:
  Tensors replicas_;
};

}  // namespace pardev

#endif  // PARDEV_PARALLEL_DEVICE_PARALLEL_TENSOR_H_
