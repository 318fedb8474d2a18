#ifndef PARDEV_HOSTS_EAGER_CONTEXT_H_
#define PARDEV_HOSTS_EAGER_CONTEXT_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {

struct ContextOptions {
  // The most bytes that each device may hold; past it, an allocation is
  // RESOURCE_EXHAUSTED. A CPU does not count tensors of up to 64 bytes, and a
  // GPU does not count its cache.
  std::optional<size_t> memory_limit;
  // The most bytes of freed memory that each CPU device keeps for reuse.
  size_t cache_limit = size_t{256} << 20;
};

// The embedded runtime: devices by name, and the ops that they run.
//
// A device's name is short ("cpu:1", "custom:0"), partial ("/device:CPU:1") or
// full ("/job:localhost/replica:0/task:0/device:CPU:1"), in either letter case.
//
// Thread-safe. Devices and tensors may outlive the context, and built-in ops
// still run on them; registered kernels and functions go with the context. In
// the child of a fork(), every call is FAILED_PRECONDITION.
//
// An op copies in the inputs that live elsewhere. Between CPUs the copy shares
// memory, and between GPUs it does not block. A CPU rounds a block up by at
// most a quarter, or to a multiple of 64 bytes.
class Context final : public Executor {
 public:
  static absl::StatusOr<std::unique_ptr<Context>> Create(
      const ContextOptions& options = {});

  ~Context() override;

  // Returns a registered device, "cpu:N" for N below kMaxDevices, or "gpu:N"
  // for N below GpuCount(); these are made on first use. A name without an
  // index stands for index 0. NOT_FOUND for any other, except that a GPU is
  // FAILED_PRECONDITION without a driver, and UNIMPLEMENTED in a build without
  // CUDA.
  absl::StatusOr<std::shared_ptr<Device>> FindDevice(absl::string_view name);

  // Keeps `device` as the custom device `name`. INVALID_ARGUMENT unless the
  // name has a type and an index; ALREADY_EXISTS if it is taken, as those of
  // the types CPU and GPU are.
  absl::Status RegisterDevice(absl::string_view name,
                              std::shared_ptr<Device> device);

  // Makes a parallel device of the named components, and registers it. Its
  // name() is the canonical form of `name`, such as "CUSTOM:0", whatever
  // options.name says. After a failure nothing is registered.
  absl::StatusOr<std::shared_ptr<ParallelDevice>> CreateParallelDevice(
      absl::string_view name, absl::Span<const std::string> components,
      ParallelDeviceOptions options = {});

  // These two add an op to all of the context's devices, present and future.
  // ALREADY_EXISTS if an op has the name.
  absl::Status RegisterOp(absl::string_view name, ShapeFunction shape_function);
  absl::Status RegisterFunction(absl::string_view name, Function function);

  // Implements an op from RegisterOp on one type of device. NOT_FOUND without
  // that op; ALREADY_EXISTS if it has a kernel for the type.
  absl::Status RegisterKernel(absl::string_view name, DeviceType type,
                              Kernel kernel);

  // Runs `op` where its inputs are: on their custom device, registered or not;
  // else on the first variable's device; else on the first input's; else on
  // "cpu:0". Two different custom devices are INVALID_ARGUMENT, and one that
  // needs explicit placement is INTERNAL.
  absl::StatusOr<Tensors> Execute(const Op& op,
                                  absl::Span<const Tensor> inputs) override;

  // Runs `op` on the named device.
  absl::StatusOr<Tensors> Execute(const Op& op, absl::Span<const Tensor> inputs,
                                  absl::string_view device);

 private:
  struct State;

  explicit Context(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace pardev

#endif  // PARDEV_HOSTS_EAGER_CONTEXT_H_
