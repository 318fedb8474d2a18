#ifndef PARDEV_TESTS_SUPPORT_OPAQUE_DEVICE_H_
#define PARDEV_TESTS_SUPPORT_OPAQUE_DEVICE_H_

#include <cstddef>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/device.h"

namespace pardev::testing {

// A user's device at its plainest: it forwards to another, exposes no memory,
// and needs a thread of its own.
class OpaqueDevice final : public Device {
 public:
  OpaqueDevice(std::string name, std::shared_ptr<Device> inner)
      : Device(std::move(name)), inner_(std::move(inner)) {}

  absl::StatusOr<Tensors> Dispatch(const Op& op,
                                   absl::Span<const Tensor> inputs,
                                   Replica* replica) override {
    PARDEV_ASSIGN_OR_RETURN(Tensors outputs,
                            inner_->Dispatch(op, inputs, replica));
    for (Tensor& output : outputs) output = Wrap(output);
    return outputs;
  }

  absl::StatusOr<Tensor> CopyFromHost(
      const TensorSpec& spec, absl::Span<const std::byte> bytes) override {
    PARDEV_ASSIGN_OR_RETURN(Tensor tensor, inner_->CopyFromHost(spec, bytes));
    return Wrap(std::move(tensor));
  }

 private:
  class Handle final : public TensorHandle {
   public:
    Handle(std::shared_ptr<Device> device, Tensor inner)
        : TensorHandle(std::move(device), inner->dtype()),
          inner_(std::move(inner)) {}

    absl::StatusOr<Shape> shape() const override { return inner_->shape(); }
    absl::Status CopyToHost(absl::Span<std::byte> destination) const override {
      return inner_->CopyToHost(destination);
    }

   private:
    Tensor inner_;
  };

  Tensor Wrap(Tensor tensor) {
    return std::make_shared<Handle>(shared_from_this(), std::move(tensor));
  }

  std::shared_ptr<Device> inner_;
};

}  // namespace pardev::testing

#endif  // PARDEV_TESTS_SUPPORT_OPAQUE_DEVICE_H_
