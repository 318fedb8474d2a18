#ifndef PARDEV_HOSTS_TENSORFLOW_REPLICA_RUNNER_H_
#define PARDEV_HOSTS_TENSORFLOW_REPLICA_RUNNER_H_

#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "device_thread/fork_guard.h"
#include "hosts/tensorflow/c_api.h"
#include "hosts/tensorflow/component.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal::tf {

using Handles = absl::InlinedVector<Handle, 2>;

// An op or a function call as TensorFlow hands it to the device.
struct Request {
  const char* name = nullptr;
  const TFE_OpAttrs* attributes = nullptr;
  int max_outputs = 0;
  bool may_block = false;
  bool has_collective = false;
  bool* launched = nullptr;  // Set once it has reached the parallel device.
};

// Runs `op`, which has its attributes, on `inputs`, which are ComponentTensors.
absl::StatusOr<Handles> ExecuteOp(TFE_Op* op, absl::Span<const Tensor> inputs,
                                  int max_outputs);

// Makes the calling thread's ops finish before they return, while this lives.
class SynchronousScope {
 public:
  // `remote` ops need an executor that does not stream them.
  explicit SynchronousScope(TFE_Context* context, bool remote = false);
  SynchronousScope(const SynchronousScope&) = delete;
  SynchronousScope& operator=(const SynchronousScope&) = delete;
  ~SynchronousScope();

  // Block for the ops that the thread started before this scope, and in it.
  absl::Status AwaitEarlierOps() const;
  absl::Status AwaitOwnOps() const;

 private:
  TFE_Context* const context_;
  Owned<TFE_Executor> previous_;
  Owned<TFE_Executor> replacement_;  // Null if the previous one will do.
};

// Runs the TensorFlow ops of one replica, one at a time, and offers that
// replica to the kernels of the function that it is running.
class ReplicaRunner {
 public:
  explicit ReplicaRunner(std::shared_ptr<Component> component);
  ReplicaRunner(const ReplicaRunner&) = delete;
  ReplicaRunner& operator=(const ReplicaRunner&) = delete;
  ~ReplicaRunner();

  // Blocks until the op is done. The replica's stop token cancels it.
  absl::StatusOr<Tensors> Execute(const Request& request,
                                  absl::Span<const Tensor> inputs,
                                  Replica& replica);

  // A variable's handle whose name is that of this runner. As an input, it
  // also makes tf.function keep the ops that take it in program order.
  absl::StatusOr<Tensor> MakeToken();

  // Queues `work`, which must not throw, for the replica of the runner whose
  // token has the name `token`. It runs on a thread of the runner: a kernel
  // that waited for its peers could hold the only thread that TensorFlow has
  // for them.
  static absl::Status Schedule(absl::string_view token,
                               std::function<void(Replica&)> work);

 private:
  absl::Status Prepare(const char* name);
  void AttachReplica(Replica& replica);
  void DetachReplica();

  const ForkGuard fork_guard_;
  const std::shared_ptr<Component> component_;
  std::string token_;
  Owned<TFE_Op> op_;
  Owned<TFE_CancellationManager> cancellation_;

  std::mutex mutex_;  // Guards these two.
  Replica* replica_ = nullptr;
  std::unique_ptr<DeviceThread> kernel_thread_;
};

}  // namespace pardev::internal::tf

#endif  // PARDEV_HOSTS_TENSORFLOW_REPLICA_RUNNER_H_
