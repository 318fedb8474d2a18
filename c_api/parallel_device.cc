// The parallel device, its executions and its replicas.

#include "pardev/parallel_device/parallel_device.h"

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "c_api/boundary.h"
#include "c_api/handles.h"
#include "pardev/c/pardev.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/execution.h"
#include "pardev/parallel_device/replica.h"

struct pardev_execution {  // NOLINT(readability-identifier-naming)
  pardev::Execution execution;
  std::function<void()> cancel = execution.Canceller();
  std::optional<pardev::Tensors> results;  // While there was no room for them.
};

namespace pardev::internal::c {
namespace {

[[noreturn]] void ThrowNotParallel(const Device& device) {
  Throw(absl::InvalidArgumentError(
      absl::StrCat(device.name(), " is not a parallel device")));
}

ParallelDevice& ParallelFrom(pardev_device* device) {
  if (!Need(device, "device")->parallel) ThrowNotParallel(*device->device);
  return *device->parallel;
}

Replica& ReplicaFrom(pardev_replica* replica) {
  return *Need(replica, "replica")->replica;
}

auto ClosureFrom(pardev_closure closure, void* context) {
  Need(closure, "closure");
  return [closure, context](Replica& replica) -> absl::StatusOr<Tensors> {
    pardev_replica lent = {&replica};
    pardev_outputs outputs;
    PARDEV_RETURN_IF_ERROR(Consume(closure(context, &lent, &outputs)));
    return std::move(outputs.tensors);
  };
}

ParallelDeviceOptions OptionsFrom(const pardev_parallel_options& known) {
  ParallelDeviceOptions options = {
      .name = known.name == nullptr ? "" : known.name,
      .strict = known.strict != 0,
      .deterministic = known.deterministic != 0,
      .backend = BackendFrom(known.backend),
      .native_reductions = known.native_reductions != 0,
      .timeout = TimeoutFrom(known.timeout).value_or(kDefaultTimeout),
      .trace_file = known.trace_file == nullptr ? "" : known.trace_file,
      .processes = ProcessesFrom(known.processes)};
  if (known.max_pending != 0) {
    options.max_pending = static_cast<int>(
        InRange(known.max_pending, "max_pending", 1, kMaxPendingExecutions));
  }
  return options;
}

}  // namespace

extern "C" {

pardev_error* pardev_parallel_create(pardev_device* const* components,
                                     size_t count,
                                     const pardev_parallel_options* options,
                                     pardev_device** device) {
  return Guard([&] {
    InRange(static_cast<int64_t>(count), "count", 1, kMaxDevices);
    std::vector<std::shared_ptr<Device>> devices;
    for (const pardev_device* each : SpanOf(components, count, "components")) {
      const std::shared_ptr<Device>& held = Need(each, "components[i]")->device;
      devices.push_back(held.use_count() > 0 ? held : held->shared_from_this());
    }
    Need(device, "device");
    const auto made = Value(ParallelDevice::Create(
        std::move(devices), OptionsFrom(Read(options, "options"))));
    *device = new pardev_device{made, made.get()};
  });
}

pardev_error* pardev_pack(pardev_device* device,
                          pardev_tensor* const* components, size_t count,
                          pardev_tensor** tensor) {
  return Guard([&] {
    Need(tensor, "tensor");
    *tensor = new pardev_tensor{
        Value(ParallelFrom(device).Pack(Inputs(components, count).span()))};
  });
}

pardev_error* pardev_unpack(pardev_device* device, const pardev_tensor* tensor,
                            pardev_tensor** components, size_t count) {
  return Guard([&] {
    const ParallelDevice& parallel = ParallelFrom(device);
    const auto size = static_cast<int64_t>(parallel.components().size());
    InRange(static_cast<int64_t>(count), "count", size, size);
    return Room(components, &count).Fill(parallel.Unpack(TensorFrom(tensor)));
  });
}

pardev_error* pardev_parallel_all_reduce(pardev_device* device,
                                         const pardev_tensor* input,
                                         int reduction,
                                         const pardev_call_options* options,
                                         pardev_tensor** output) {
  return Guard([&] {
    Need(output, "output");
    *output = new pardev_tensor{Value(ParallelFrom(device).AllReduce(
        TensorFrom(input), ReductionFrom(reduction),
        CallOptionsFrom(options)))};
  });
}

pardev_error* pardev_run(pardev_device* device, pardev_closure closure,
                         void* context, const pardev_call_options* options,
                         pardev_tensor** outputs, size_t* count) {
  return Guard([&] {
    const Room room(outputs, count);
    return room.Fill(ParallelFrom(device).RunAndPack(
        ClosureFrom(closure, context), CallOptionsFrom(options)));
  });
}

pardev_error* pardev_start_execute(pardev_device* device, const pardev_op* op,
                                   pardev_tensor* const* inputs,
                                   size_t num_inputs,
                                   const pardev_call_options* options,
                                   pardev_execution** execution) {
  return Guard([&] {
    Need(execution, "execution");
    *execution = new pardev_execution{ParallelFrom(device).StartExecute(
        OpFrom(op), Inputs(inputs, num_inputs).span(),
        CallOptionsFrom(options))};
  });
}

pardev_error* pardev_start_run(pardev_device* device, pardev_closure closure,
                               void* context,
                               const pardev_call_options* options,
                               pardev_execution** execution) {
  return Guard([&] {
    Need(execution, "execution");
    *execution = new pardev_execution{ParallelFrom(device).StartRunAndPack(
        ClosureFrom(closure, context), CallOptionsFrom(options))};
  });
}

pardev_error* pardev_cancel_all(pardev_device* device) {
  return Guard([&] { ParallelFrom(device).CancelAll(); });
}

pardev_error* pardev_execution_join(pardev_execution* execution,
                                    pardev_tensor** outputs, size_t* count) {
  return Guard([&] {
    const Room room(outputs, count);
    std::optional<Tensors>& results = Need(execution, "execution")->results;
    if (!results) results = Value(execution->execution.Join());
    room.Fill(*results);
    results.reset();
  });
}

pardev_error* pardev_execution_wait_for(const pardev_execution* execution,
                                        double duration, int* finished) {
  return Guard([&] {
    Need(finished, "finished");
    *finished = Need(execution, "execution")
                    ->execution.WaitFor(DurationFrom(duration, "duration"));
  });
}

pardev_error* pardev_execution_cancel(const pardev_execution* execution) {
  return Guard([&] { Need(execution, "execution")->cancel(); });
}

void pardev_execution_destroy(pardev_execution* execution) { delete execution; }

pardev_error* pardev_replica_get_info(pardev_replica* replica,
                                      pardev_replica_info* info) {
  return Guard([&] {
    const Replica& self = ReplicaFrom(replica);
    replica->device.device = {std::shared_ptr<Device>(), &self.device()};
    Write({.rank = self.rank(),
           .size = self.size(),
           .local_rank = self.local_rank(),
           .stop_requested = self.stop_token().stop_requested(),
           .device = &replica->device},
          info);
  });
}

pardev_error* pardev_replica_local(pardev_replica* replica,
                                   const pardev_tensor* tensor,
                                   pardev_tensor** local) {
  return Guard([&] {
    Need(local, "local");
    *local = new pardev_tensor{
        Value(ReplicaFrom(replica).Local(TensorFrom(tensor)))};
  });
}

pardev_error* pardev_replica_execute(pardev_replica* replica,
                                     const pardev_op* op,
                                     pardev_tensor* const* inputs,
                                     size_t num_inputs, pardev_tensor** outputs,
                                     size_t* count) {
  return Guard([&] {
    const Room room(outputs, count);
    return room.Fill(ReplicaFrom(replica).Execute(
        OpFrom(op), Inputs(inputs, num_inputs).span()));
  });
}

pardev_error* pardev_replica_all_reduce(pardev_replica* replica,
                                        const pardev_tensor* input,
                                        int reduction, pardev_tensor** output) {
  pardev_error* const error = Guard([&] {
    Need(output, "output");
    *output = new pardev_tensor{Value(ReplicaFrom(replica).AllReduce(
        TensorFrom(input), ReductionFrom(reduction)))};
  });
  // Or its peers would pair this call with the next.
  if (error != nullptr && replica != nullptr) {
    pardev_error_destroy(
        Guard([&] { replica->replica->Fail(StatusOf(error)); }));
  }
  return error;
}

pardev_error* pardev_replica_communicator(pardev_replica* replica,
                                          pardev_communicator** communicator) {
  return Guard([&] {
    Need(communicator, "communicator");
    Communicator* const group = Value(ReplicaFrom(replica).communicator());
    replica->communicator.communicator = group;
    *communicator = &replica->communicator;
  });
}

}  // extern "C"
}  // namespace pardev::internal::c
