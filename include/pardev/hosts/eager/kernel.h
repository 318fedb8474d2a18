// The two kinds of op that users can add to a Context: kernels, which compute
// on raw memory, and functions, which are made of other ops.

#ifndef PARDEV_HOSTS_EAGER_KERNEL_H_
#define PARDEV_HOSTS_EAGER_KERNEL_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <stop_token>
#include <type_traits>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {

// How deeply calls of users' functions and kernels may nest on one thread.
inline constexpr int kMaxCallDepth = 128;

enum class DeviceType : uint8_t { kCpu, kGpu };

using TensorSpecs = absl::InlinedVector<TensorSpec, 2>;

// Checks an op's attributes and inputs, their number too, and describes its
// outputs. One serves the op's kernels on every type of device.
using ShapeFunction = std::function<absl::StatusOr<TensorSpecs>(
    const Attributes& attributes, absl::Span<const TensorSpec> inputs)>;

// Dense, row-major memory on the running device, aligned for its elements. It
// is valid only during the call, and for work enqueued on the call's stream.
template <typename Void>
class KernelBuffer {
 public:
  KernelBuffer(const TensorSpec& spec, size_t size, Void* data)
      : spec_(&spec), size_(size), data_(data) {}

  const TensorSpec& spec() const { return *spec_; }
  // The number of elements.
  size_t size() const { return size_; }

  // The first element. T is not checked against the dtype.
  template <typename T = void>
  auto* data() const {
    return static_cast<std::conditional_t<std::is_const_v<Void>, const T, T>*>(
        data_);
  }

 private:
  const TensorSpec* spec_;
  size_t size_;
  Void* data_;
};

using KernelInput = KernelBuffer<const void>;
using KernelOutput = KernelBuffer<void>;

// What a kernel gets. The outputs are uninitialized.
struct KernelCall {
  const Attributes& attributes;
  absl::Span<const KernelInput> inputs;
  absl::Span<const KernelOutput> outputs;
  Device& device;
  // Null unless a parallel device is running the op.
  Replica* replica = nullptr;
  // On a GPU, the cudaStream_t on which to enqueue all work; that GPU is the
  // current one during the call. Null on a CPU.
  void* stream = nullptr;

  // Long work should poll this. Without a replica it never asks to stop.
  std::stop_token stop_token() const {
    return replica != nullptr ? replica->stop_token() : std::stop_token();
  }
};

// Fills every output, or on a GPU enqueues the work that will. It may be called
// from several threads at once, and may throw. After a failure the outputs are
// dropped.
//
// On a GPU, an error that its launch leaves behind fails the op.
using Kernel = std::function<absl::Status(const KernelCall& call)>;

// Runs a function's ops on the device, and as the replica, that is running the
// function. Valid only during the call.
class FunctionScope : public Executor {
 public:
  virtual Device& device() const = 0;
  // Null unless a parallel device is running the function.
  virtual Replica* replica() const = 0;
};

// An op made of other ops. Its inputs live on scope.device(), and its outputs
// are copied there if they do not. It may be called from several threads at
// once, and may throw.
//
// On a parallel device it runs on each replica, and may call collectives. After
// a cancellation its next op fails.
using Function = std::function<absl::StatusOr<Tensors>(
    FunctionScope& scope, absl::Span<const Tensor> inputs,
    const Attributes& attributes)>;

}  // namespace pardev

#endif  // PARDEV_HOSTS_EAGER_KERNEL_H_
