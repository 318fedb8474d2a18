#ifndef PARDEV_PARALLEL_DEVICE_PARALLEL_DEVICE_H_
#define PARDEV_PARALLEL_DEVICE_PARALLEL_DEVICE_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/collectives/process_group.h"
#include "pardev/collectives/reduction.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/device_thread.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/execution.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/parallel_tensor.h"
#include "pardev/parallel_device/replica.h"

namespace pardev {
namespace internal {
class Launcher;
}  // namespace internal

// The largest value of ParallelDeviceOptions::max_pending.
inline constexpr int kMaxPendingExecutions = 4096;

struct ParallelDeviceOptions {
  // The device's name. The default lists the components.
  std::string name;
  // Refuses implicit copies on and off the device, and implicit placement.
  bool strict = false;
  // Combines values in rank order. Every back end but NCCL and MPI always does.
  bool deterministic = false;
  // Forces a back end; Create fails if it cannot serve the components. Unset,
  // the best that can is chosen.
  std::optional<BackendKind> backend;
  // Lets NCCL do every reduction that it has, even where its rounding, its
  // means and its NaNs break the rules of Reduction. Not with `deterministic`.
  bool native_reductions = false;
  // How long a collective waits for its peers, and how long an execution may go
  // on while no replica enters a collective or returns.
  absl::Duration timeout = kDefaultTimeout;
  // A launch blocks while this many executions are pending, counted from the
  // oldest that is unfinished.
  int max_pending = 64;
  // Empty, or the options of each local replica's thread, in rank order.
  std::vector<ThreadOptions> threads;
  // If set, every op and collective is written to this file as Chrome trace
  // JSON. The file is complete after Synchronize and after destruction.
  // Processes after the first put their index before its extension.
  std::string trace_file;
  // Makes the components part of a group that spans these processes, such as
  // ProcessGroup::World(). Ranks follow the order of the processes.
  ProcessGroup processes;
};

struct CallOptions {
  // Replaces the device's timeout for this call.
  std::optional<absl::Duration> timeout;
  // Cancels the call when asked to stop, from any thread.
  std::stop_token stop_token;
};

// Several devices as one. An op runs on every replica at once, each on its own
// thread, and all replicas see executions in the same order.
//
// A replica is a component; a component that is itself a parallel device
// contributes all of its replicas, so collectives span the whole nest.
//
// Every replica starts in the floating-point mode of the thread that launches.
//
// The first error cancels the other replicas and is what the caller gets. The
// next call works, but writes to variables are not undone. Thread-safe. A
// launch or a wait from inside the device's own work, or in the child of a
// fork(), is FAILED_PRECONDITION.
//
// If it spans processes, every process starts the same executions, single ops
// too, in the same order, and each succeeds or fails in all of them. Tensors
// hold, and Pack and Unpack deal with, this process's components only.
class ParallelDevice final : public Device {
 public:
  // Work for one replica. It is called on all of them at once. It may throw,
  // but must not end its thread.
  using Closure = absl::FunctionRef<absl::Status(Replica&)>;
  using TensorClosure = absl::FunctionRef<absl::StatusOr<Tensors>(Replica&)>;

  // Starts the threads. A component may repeat, and may serve other parallel
  // devices. Dropping the last copy of the returned pointer cancels all pending
  // work; the threads end once its tensors and executions are gone too.
  // With `options.processes`, blocks until every process has called it, or for
  // the timeout; they may bring different numbers of components.
  static absl::StatusOr<std::shared_ptr<ParallelDevice>> Create(
      std::vector<std::shared_ptr<Device>> components,
      ParallelDeviceOptions options = {});

  ~ParallelDevice() override;

  const ParallelDeviceOptions& options() const { return options_; }
  absl::Span<const std::shared_ptr<Device>> components() const {
    return components_;
  }

  // What moves the data of its collectives. It never changes.
  BackendKind backend() const;

  // The number of replicas in this process, and the device of each.
  int size() const { return static_cast<int>(replica_devices_.size()); }
  absl::Span<const std::shared_ptr<Device>> replica_devices() const {
    return replica_devices_;
  }

  // The rank of this process's first replica, and the number of replicas in
  // all processes. 0 and size(), unless the device spans processes.
  int first_rank() const;
  int global_size() const;

  // What will make the device slow, such as a launcher that has bound several
  // devices to one core: one line each, for the program to show. The same in
  // every process.
  absl::Span<const std::string> warnings() const;

  // Makes a parallel tensor from one tensor per component, copying any that
  // lives elsewhere. Variables stay variables, and must be in place already.
  absl::StatusOr<Tensor> Pack(absl::Span<const Tensor> components);

  // Returns one tensor per component, without a copy.
  absl::StatusOr<Tensors> Unpack(const Tensor& tensor) const;

  // Gives each replica the scalar at its rank among the global_size() `values`.
  template <typename T>
  absl::StatusOr<Tensor> ScalarsFromSequence(absl::Span<const T> values) {
    return Scalars(DTypeOf<T>(), values.data(), values.size());
  }

  // Each replica's rank, as an int32 scalar.
  absl::StatusOr<Tensor> DeviceIds();

  // Starts `op` on every replica. An input of another device is mirrored, a
  // variable as a read-only snapshot. Blocks only while max_pending executions
  // are pending. Every error, a refusal to start too, comes from Join.
  Execution StartExecute(Op op, absl::Span<const Tensor> inputs,
                         const CallOptions& options = {});

  // StartExecute and Join together, but faster: the calling thread does the
  // first replica's work, if that device and its thread's options allow.
  using Device::Execute;
  absl::StatusOr<Tensors> Execute(const Op& op, absl::Span<const Tensor> inputs,
                                  const CallOptions& options);

  // Runs `closure` on every replica, with one fork and one join. Blocks until
  // all have returned, even after a failure, so it may capture by reference.
  absl::Status Run(Closure closure, const CallOptions& options = {});

  // As Run, and packs the i-th tensor that each replica returns into the i-th
  // result.
  absl::StatusOr<Tensors> RunAndPack(TensorClosure closure,
                                     const CallOptions& options = {});

  // Start what Run and RunAndPack do, as StartExecute starts an op. The
  // execution owns `closure`.
  Execution StartRun(std::function<absl::Status(Replica&)> closure,
                     const CallOptions& options = {});
  Execution StartRunAndPack(
      std::function<absl::StatusOr<Tensors>(Replica&)> closure,
      const CallOptions& options = {});

  // The collectives of Replica, on parallel tensors. They block.
  absl::StatusOr<Tensor> AllReduce(const Tensor& input,
                                   Reduction reduction = Reduction::kSum,
                                   const CallOptions& options = {});
  absl::StatusOr<Tensor> Reduce(const Tensor& input, Reduction reduction,
                                int root, const CallOptions& options = {});
  absl::StatusOr<Tensor> Broadcast(const Tensor& input, int root = 0,
                                   const CallOptions& options = {});
  absl::StatusOr<Tensor> AllGather(const Tensor& input,
                                   const CallOptions& options = {});
  absl::StatusOr<Tensor> ReduceScatter(const Tensor& input,
                                       Reduction reduction = Reduction::kSum,
                                       const CallOptions& options = {});
  absl::StatusOr<Tensor> AllToAll(const Tensor& input,
                                  const CallOptions& options = {});
  absl::StatusOr<Tensor> Gather(const Tensor& input, int root = 0,
                                const CallOptions& options = {});
  absl::StatusOr<Tensor> Scatter(const Tensor& input, int root = 0,
                                 const CallOptions& options = {});
  // Replica `to` gets the component of replica `from`; the rest keep theirs.
  absl::StatusOr<Tensor> SendReceive(const Tensor& input, int from, int to,
                                     const CallOptions& options = {});
  absl::Status Barrier(const CallOptions& options = {});

  // Cancels every pending execution, from any thread. Does not block.
  void CancelAll();

  // Blocks until all executions started so far have finished, synchronizes the
  // components and writes out the trace. An execution's own error comes from
  // its Join; that of work which it left enqueued on a GPU comes from here.
  // Other processes need not call it.
  absl::Status Synchronize() override;

  // Besides forwarding, runs two ops itself, for callers that know the device
  // only by name: "ParallelPack", and "ParallelUnpack" with the optional
  // attribute "num_components".
  absl::StatusOr<Tensors> Dispatch(const Op& op,
                                   absl::Span<const Tensor> inputs,
                                   Replica* replica) override;

  // These two give every replica the same value. A strict device refuses
  // CopyIn with UNIMPLEMENTED.
  absl::StatusOr<Tensor> CopyFromHost(
      const TensorSpec& spec, absl::Span<const std::byte> bytes) override;
  absl::StatusOr<Tensor> CopyIn(const Tensor& tensor) override;

 private:
  ParallelDevice(std::vector<std::shared_ptr<Device>> components,
                 std::vector<std::shared_ptr<Device>> replica_devices,
                 ParallelDeviceOptions options);

  std::shared_ptr<ParallelDevice> Shared();
  absl::StatusOr<Tensor> Scalars(DType dtype, const void* values, size_t count);
  absl::StatusOr<Tensors> RunTask(internal::Task& task,
                                  const CallOptions& options);
  absl::Status SynchronizeGpuReplicas();
  Execution StartTask(std::unique_ptr<internal::Task> task,
                      const CallOptions& options);
  absl::StatusOr<Tensor> RunCollective(
      absl::string_view name, const Tensor& input, const CallOptions& options,
      absl::FunctionRef<absl::StatusOr<Tensor>(Replica&, const Tensor&)> body);

  const std::vector<std::shared_ptr<Device>> components_;
  const std::vector<std::shared_ptr<Device>> replica_devices_;
  const ParallelDeviceOptions options_;
  std::unique_ptr<internal::Launcher> launcher_;
};

}  // namespace pardev

#endif  // PARDEV_PARALLEL_DEVICE_PARALLEL_DEVICE_H_
