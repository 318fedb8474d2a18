#ifndef PARDEV_PARALLEL_DEVICE_DEVICE_H_
#define PARDEV_PARALLEL_DEVICE_DEVICE_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {

class Replica;

struct DeviceTraits {
  // Its tensors expose data() in host memory, and it implements Allocate.
  // Collectives then use that memory; otherwise they copy through the host.
  bool host_memory = false;
  // Its ops may run on the thread that launches them and waits, which saves a
  // hand-over. Otherwise a parallel device runs them on one thread of its own.
  bool runs_on_any_thread = false;
  // A host must not send an op here just because an input lives here.
  bool needs_explicit_placement = false;
  // Its tensors expose data() in the memory of this CUDA device, and it
  // implements Allocate. Both order that memory on the calling thread's stream,
  // where collectives then enqueue their work.
  std::optional<int> cuda_device = std::nullopt;
};

// A new tensor, and its memory, which the caller fills before sharing it.
struct Allocation {
  Tensor tensor;
  void* data = nullptr;
};

// Something that holds tensors and runs ops on them. Owned by std::shared_ptr.
// Implementations must be thread-safe.
//
// Your own implements Dispatch and CopyFromHost, and its tensors shape and
// CopyToHost. Collectives then work through host copies; see DeviceTraits.
class Device : public Executor, public std::enable_shared_from_this<Device> {
 public:
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  // What errors and summaries call it, such as "CPU:0".
  const std::string& name() const { return name_; }
  const DeviceTraits& traits() const { return traits_; }

  absl::StatusOr<Tensors> Execute(const Op& op,
                                  absl::Span<const Tensor> inputs) final {
    return Dispatch(op, inputs, nullptr);
  }

  // Implements Execute. `replica` is null unless a parallel device is running
  // the op; it then provides collectives and a stop token for this call only.
  // Inputs may live on other devices: copy them in, or refuse them.
  virtual absl::StatusOr<Tensors> Dispatch(const Op& op,
                                           absl::Span<const Tensor> inputs,
                                           Replica* replica) = 0;

  // Makes a tensor from a copy of row-major `bytes`.
  virtual absl::StatusOr<Tensor> CopyFromHost(
      const TensorSpec& spec, absl::Span<const std::byte> bytes) = 0;

  // Returns a tensor on this device with the value of `tensor`, from any
  // device; the two may share memory. For a variable, even one of its own, a
  // device returns a read-only snapshot or an error, never a handle that
  // writes. The default copies through the host and refuses variables.
  virtual absl::StatusOr<Tensor> CopyIn(const Tensor& tensor);

  // RESOURCE_EXHAUSTED if there is no room. The default is UNIMPLEMENTED.
  virtual absl::StatusOr<Allocation> Allocate(const TensorSpec& spec);

  // As CopyFromHost, for `bytes` that never change and that `owner` keeps
  // valid. The tensor may hold `owner` and read them in place. The default
  // copies.
  virtual absl::StatusOr<Tensor> BorrowFromHost(
      const TensorSpec& spec, absl::Span<const std::byte> bytes,
      const std::shared_ptr<const void>& /*owner*/) {
    return CopyFromHost(spec, bytes);
  }

  // Blocks until all work so far has finished, and returns any late error.
  virtual absl::Status Synchronize() { return absl::OkStatus(); }

 protected:
  explicit Device(std::string name, DeviceTraits traits = {})
      : name_(std::move(name)), traits_(traits) {}

 private:
  std::string name_;
  DeviceTraits traits_;
};

}  // namespace pardev

#endif  // PARDEV_PARALLEL_DEVICE_DEVICE_H_
