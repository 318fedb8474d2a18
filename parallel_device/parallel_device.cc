// ParallelDevice's life and its executions. Its conversions are in packing.cc.

#include "pardev/parallel_device/parallel_device.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "collectives/communicator_set.h"
#include "collectives/distributed/join.h"
#include "device_thread/errors.h"
#include "device_thread/first_error.h"
#include "device_thread/fork_guard.h"
#include "parallel_device/execution_state.h"
#include "parallel_device/launcher.h"
#include "parallel_device/local_op.h"
#include "parallel_device/mirror.h"
#include "parallel_device/task.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev {
namespace {

using Devices = std::vector<std::shared_ptr<Device>>;

constexpr absl::string_view kPackOp = "ParallelPack";
constexpr absl::string_view kUnpackOp = "ParallelUnpack";
constexpr absl::string_view kClosureName = "Run";

absl::StatusOr<Devices> ReplicaDevicesOf(const Devices& components) {
  if (components.empty()) {
    return absl::InternalError(
        "a parallel device needs at least one component");
  }
  Devices devices;
  for (const std::shared_ptr<Device>& component : components) {
    if (component == nullptr) {
      return absl::InvalidArgumentError("a component device is null");
    }
    if (const auto* nested = dynamic_cast<ParallelDevice*>(component.get())) {
      if (nested->global_size() != nested->size()) {
        return absl::InvalidArgumentError(
            absl::StrCat(nested->name(),
                         " spans processes, so it cannot be a component; "
                         "give the outer device the processes instead"));
      }
      devices.insert(devices.end(), nested->replica_devices().begin(),
                     nested->replica_devices().end());
    } else {
      devices.push_back(component);
    }
    PARDEV_RETURN_IF_ERROR(internal::CheckGroupSize(
        static_cast<int64_t>(std::max(devices.size(), components.size()))));
  }
  return devices;
}

absl::Status CheckOptions(const ParallelDeviceOptions& options,
                          size_t replicas) {
  if (options.max_pending < 1 || options.max_pending > kMaxPendingExecutions) {
    return absl::InvalidArgumentError(
        absl::StrCat("max_pending is ", options.max_pending,
                     "; the limit is 1 to ", kMaxPendingExecutions));
  }
  if (!options.threads.empty() && options.threads.size() != replicas) {
    return absl::InvalidArgumentError(
        absl::StrCat("got the options of ", options.threads.size(),
                     " threads for ", replicas, " replicas"));
  }
  return internal::CheckTimeout(options.timeout);
}

std::string NameOf(const Devices& components,
                   const ParallelDeviceOptions& options) {
  if (!options.name.empty()) return options.name;
  const auto append_name = [](std::string* text, const auto& device) {
    text->append(device->name());
  };
  return absl::StrCat("parallel(", absl::StrJoin(components, ", ", append_name),
                      ")");
}

// `inputs` are tensors of the running parallel device.
absl::StatusOr<Tensors> RunOp(Replica& replica, const Op& op,
                              absl::Span<const Tensor> inputs) {
  absl::InlinedVector<Tensor, 4> components;
  for (const Tensor& input : inputs) {
    components.push_back(internal::ComponentOf(input, replica.local_rank()));
  }
  return replica.device().Dispatch(op, components, &replica);
}

// Other processes hear of it only if they were to run the op too.
absl::Status RefuseOp(internal::Launcher& launcher, const Op& op,
                      const absl::Status& reason) {
  const absl::Status error = internal::WithContext(reason, op.name);
  return internal::IsLocal(op) ? error : launcher.Refuse(error);
}

// An op that its execution owns.
class OpTask final : public internal::Task {
 public:
  OpTask(std::shared_ptr<ParallelDevice> device, Op op, Tensors inputs)
      : Task(std::move(device)),
        op_(std::move(op)),
        inputs_(std::move(inputs)) {
    set_local(internal::IsLocal(op_));
  }

  absl::string_view name() const override { return op_.name; }
  bool is_op() const override { return true; }

 private:
  absl::StatusOr<Tensors> Run(Replica& replica) override {
    return RunOp(replica, op_, inputs_);
  }

  Op op_;
  Tensors inputs_;
};

// Task bodies for the two kinds of closure.
template <typename Closure>
auto WithoutResults(Closure closure) {
  return [closure =
              std::move(closure)](Replica& replica) -> absl::StatusOr<Tensors> {
    PARDEV_RETURN_IF_ERROR(closure(replica));
    return Tensors();
  };
}

template <typename Closure>
auto WithLocalResults(Closure closure) {
  return [closure =
              std::move(closure)](Replica& replica) -> absl::StatusOr<Tensors> {
    PARDEV_ASSIGN_OR_RETURN(Tensors results, closure(replica));
    for (Tensor& result : results) {
      PARDEV_ASSIGN_OR_RETURN(result, replica.Local(result));
    }
    return results;
  };
}

template <typename Body>
std::unique_ptr<internal::Task> MakeClosureTask(
    std::shared_ptr<ParallelDevice> device, Body body) {
  return std::make_unique<internal::BodyTask<Body>>(
      std::move(device), kClosureName, std::move(body));
}

absl::StatusOr<Tensors> RunUnpackOp(const ParallelDevice& device, const Op& op,
                                    absl::Span<const Tensor> inputs) {
  const auto count = static_cast<int64_t>(device.components().size());
  PARDEV_ASSIGN_OR_RETURN(const int64_t wanted,
                          op.attributes.GetOr("num_components", count));
  if (inputs.size() != 1 || wanted != count) {
    return absl::InvalidArgumentError(
        absl::StrCat(device.name(), " unpacks one tensor into ", count,
                     ", not ", inputs.size(), " into ", wanted));
  }
  return device.Unpack(inputs[0]);
}

}  // namespace

absl::StatusOr<std::shared_ptr<ParallelDevice>> ParallelDevice::Create(
    Devices components, ParallelDeviceOptions options) {
  absl::StatusOr<Devices> replicas = ReplicaDevicesOf(components);
  const absl::Status checked = replicas.ok()
                                   ? CheckOptions(options, replicas->size())
                                   : replicas.status();
  if (!checked.ok()) {
    return internal::distributed::RefuseToJoin(options.processes, checked,
                                               options.timeout);
  }
  Devices devices = *std::move(replicas);
  PARDEV_ASSIGN_OR_RETURN(std::unique_ptr<internal::Launcher> launcher,
                          internal::CatchExceptions([&] {
                            return internal::Launcher::Create(devices, options);
                          }));
  // Tensors and executions share `owner`. Users share a second count, whose end
  // cancels the work that nobody could otherwise reach.
  std::shared_ptr<ParallelDevice> owner(new ParallelDevice(
      std::move(components), std::move(devices), std::move(options)));
  owner->launcher_ = std::move(launcher);
  return std::shared_ptr<ParallelDevice>(
      owner.get(), [owner](ParallelDevice* device) mutable {
        device->CancelAll();
        owner.reset();
      });
}

ParallelDevice::ParallelDevice(Devices components, Devices replica_devices,
                               ParallelDeviceOptions options)
    : Device(NameOf(components, options),
             {.needs_explicit_placement = options.strict}),
      components_(std::move(components)),
      replica_devices_(std::move(replica_devices)),
      options_(std::move(options)) {}

ParallelDevice::~ParallelDevice() {
  if (launcher_->fork_guard().forked()) internal::Abandon(std::move(launcher_));
}

std::shared_ptr<ParallelDevice> ParallelDevice::Shared() {
  return std::static_pointer_cast<ParallelDevice>(shared_from_this());
}

absl::StatusOr<Tensors> ParallelDevice::RunTask(internal::Task& task,
                                                const CallOptions& options) {
  PARDEV_RETURN_IF_ERROR(launcher_->Run(task, options));
  return task.TakeResults();
}

Execution ParallelDevice::StartTask(std::unique_ptr<internal::Task> task,
                                    const CallOptions& options) {
  absl::StatusOr<std::shared_ptr<internal::ExecutionState>> state =
      launcher_->Start(*task, options);
  if (!state.ok()) return Execution(state.status());
  return {std::move(task), *std::move(state)};
}

Execution ParallelDevice::StartExecute(Op op, absl::Span<const Tensor> inputs,
                                       const CallOptions& options) {
  absl::StatusOr<Tensors> mirrored = internal::MirrorInputs(*this, inputs);
  if (!mirrored.ok()) {
    return Execution(RefuseOp(*launcher_, op, mirrored.status()));
  }
  return StartTask(
      std::make_unique<OpTask>(Shared(), std::move(op), *std::move(mirrored)),
      options);
}

absl::StatusOr<Tensors> ParallelDevice::Execute(const Op& op,
                                                absl::Span<const Tensor> inputs,
                                                const CallOptions& options) {
  absl::StatusOr<Tensors> mirrored = Tensors();
  if (!internal::AllBelongTo(*this, inputs)) {
    mirrored = internal::MirrorInputs(*this, inputs);
    if (!mirrored.ok()) {
      return RefuseOp(*launcher_, op, mirrored.status());
    }
    inputs = *mirrored;
  }
  internal::BodyTask task(Shared(), op.name, [&op, inputs](Replica& replica) {
    return RunOp(replica, op, inputs);
  });
  task.set_local(internal::IsLocal(op));
  return RunTask(task, options);
}

absl::StatusOr<Tensors> ParallelDevice::Dispatch(
    const Op& op, absl::Span<const Tensor> inputs, Replica* /*replica*/) {
  if (op.name == kPackOp) {
    PARDEV_ASSIGN_OR_RETURN(Tensor packed, Pack(inputs));
    return Tensors{std::move(packed)};
  }
  if (op.name == kUnpackOp) return RunUnpackOp(*this, op, inputs);
  return Execute(op, inputs, CallOptions());
}

absl::Status ParallelDevice::Run(Closure closure, const CallOptions& options) {
  internal::BodyTask task(Shared(), kClosureName, WithoutResults(closure));
  return launcher_->Run(task, options);
}

absl::StatusOr<Tensors> ParallelDevice::RunAndPack(TensorClosure closure,
                                                   const CallOptions& options) {
  internal::BodyTask task(Shared(), kClosureName, WithLocalResults(closure));
  return RunTask(task, options);
}

Execution ParallelDevice::StartRun(
    std::function<absl::Status(Replica&)> closure, const CallOptions& options) {
  return StartTask(
      MakeClosureTask(Shared(), WithoutResults(std::move(closure))), options);
}

Execution ParallelDevice::StartRunAndPack(
    std::function<absl::StatusOr<Tensors>(Replica&)> closure,
    const CallOptions& options) {
  return StartTask(
      MakeClosureTask(Shared(), WithLocalResults(std::move(closure))), options);
}

void ParallelDevice::CancelAll() { launcher_->CancelAll(); }

BackendKind ParallelDevice::backend() const { return launcher_->backend(); }

int ParallelDevice::first_rank() const { return launcher_->first_rank(); }

int ParallelDevice::global_size() const { return launcher_->global_size(); }

absl::Span<const std::string> ParallelDevice::warnings() const {
  return launcher_->warnings();
}

// A replica's GPU work is on a stream that belongs to its thread.
absl::Status ParallelDevice::SynchronizeGpuReplicas() {
  const auto is_gpu = [](const std::shared_ptr<Device>& device) {
    return device->traits().cuda_device.has_value();
  };
  if (std::ranges::none_of(replica_devices_, is_gpu)) return absl::OkStatus();
  // A replica that returned its error would keep the others from running.
  std::vector<absl::Status> errors(size());
  const auto synchronize = [&](const Replica& replica) {
    if (auto* const stream = launcher_->stream(replica.local_rank())) {
      errors[replica.local_rank()] =
          stream->Synchronize(options_.timeout, replica.stop_token());
    }
    return absl::OkStatus();
  };
  internal::BodyTask task(Shared(), "Synchronize", WithoutResults(synchronize));
  absl::Status status = launcher_->RunLocally(task);
  for (int rank = 0; rank < size(); ++rank) {
    if (internal::Outranks(errors[rank], status)) {
      status = internal::WithContext(errors[rank], launcher_->Label(rank));
    }
  }
  return status;
}

absl::Status ParallelDevice::Synchronize() {
  PARDEV_RETURN_IF_ERROR(launcher_->Drain());
  absl::Status status = SynchronizeGpuReplicas();
  // Work that is stuck would hold up the components too, past our timeout.
  if (absl::IsDeadlineExceeded(status)) return status;
  for (const std::shared_ptr<Device>& component : components_) {
    const absl::Status late =
        internal::CatchExceptions([&] { return component->Synchronize(); });
    if (!late.ok())
      status.Update(internal::WithContext(late, component->name()));
  }
  if (launcher_->tracer() != nullptr)
    status.Update(launcher_->tracer()->Flush());
  return status;
}

}  // namespace pardev
