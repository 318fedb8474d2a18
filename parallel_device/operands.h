#ifndef PARDEV_PARALLEL_DEVICE_OPERANDS_H_
#define PARDEV_PARALLEL_DEVICE_OPERANDS_H_

#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "parallel_device/host_bytes.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal {

// The memory of one collective on one replica: the tensors' own if the back end
// can use it, and otherwise copies on the host.
class Operands {
 public:
  Operands(Replica& replica, const Communicator& peers)
      : replica_(replica),
        device_(replica.device()),
        on_gpu_(peers.uses_gpu_memory()) {}

  absl::Status SetInput(const Tensor& tensor) {
    PARDEV_ASSIGN_OR_RETURN(input_, replica_.Local(tensor));
    PARDEV_ASSIGN_OR_RETURN(spec_, input_->spec());
    if (on_gpu_ || input_->device()->traits().host_memory) {
      input_data_ = input_->data();
      // The work that wrote it may have failed, and a read says how.
      if (input_data_ == nullptr && spec_.ByteSize().value_or(0) != 0) {
        return HostBytes::CopyOf(*input_).status();
      }
    } else {
      PARDEV_ASSIGN_OR_RETURN(input_copy_, HostBytes::CopyOf(*input_));
      input_data_ = input_copy_.bytes().data();
    }
    return absl::OkStatus();
  }

  const TensorSpec& spec() const { return spec_; }
  const void* input() const { return input_data_; }

  absl::StatusOr<void*> AllocateOutput(const TensorSpec& spec) {
    if (on_gpu_ || device_.traits().host_memory) {
      PARDEV_ASSIGN_OR_RETURN(Allocation output, device_.Allocate(spec));
      output_ = std::move(output.tensor);
      return output.data;
    }
    PARDEV_ASSIGN_OR_RETURN(output_copy_, HostBytes::Allocate(spec));
    return output_copy_->bytes().data();
  }

  // The output, or the input if none was allocated.
  absl::StatusOr<Tensor> TakeResult() {
    if (output_copy_) {
      return device_.CopyFromHost(output_copy_->spec(), output_copy_->bytes());
    }
    return std::move(output_ != nullptr ? output_ : input_);
  }

 private:
  Replica& replica_;  // Only SetInput needs it.
  Device& device_;
  bool on_gpu_;
  Tensor input_;
  TensorSpec spec_;
  const void* input_data_ = nullptr;
  HostBytes input_copy_;
  Tensor output_;
  std::optional<HostBytes> output_copy_;
};

}  // namespace pardev::internal

#endif  // PARDEV_PARALLEL_DEVICE_OPERANDS_H_
