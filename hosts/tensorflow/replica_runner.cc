#include "hosts/tensorflow/replica_runner.h"

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/container/fixed_array.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "device_thread/fork_guard.h"
#include "device_thread/work_queue.h"
#include "hosts/tensorflow/c_api.h"
#include "hosts/tensorflow/component.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::tf {
namespace {

// Kernels are ordered, so more than one is seldom waiting.
constexpr int kMaxQueuedKernels = 64;

struct RunnerRegistry {
  std::mutex mutex;
  uint64_t created = 0;
  std::map<std::string, ReplicaRunner*> runners;
};

RunnerRegistry& AllRunners() {
  static auto* const registry = new RunnerRegistry;
  return *registry;
}

absl::Status Await(TFE_Executor* executor) {
  const CallStatus call;
  api.TFE_ExecutorWaitForAllPendingNodes(executor, call.get());
  return call.status();
}

}  // namespace

absl::StatusOr<Handles> ExecuteOp(TFE_Op* op, absl::Span<const Tensor> inputs,
                                  int max_outputs) {
  const CallStatus call;
  for (const Tensor& input : inputs) {
    api.TFE_OpAddInput(op, ComponentTensor::Of(input).handle(), call.get());
    PARDEV_RETURN_IF_ERROR(call.status());
  }
  absl::FixedArray<TFE_TensorHandle*, 8> outputs(max_outputs, nullptr);
  int count = max_outputs;
  api.TFE_Execute(op, outputs.data(), &count, call.get());
  PARDEV_RETURN_IF_ERROR(call.status());
  Handles handles;
  for (int i = 0; i < count; ++i) handles.emplace_back(outputs[i]);
  return handles;
}

SynchronousScope::SynchronousScope(TFE_Context* context, bool remote)
    : context_(context),
      previous_(api.TFE_ContextGetExecutorForThread(context)) {
  if (!remote && !api.TFE_ExecutorIsAsync(previous_.get())) return;
  replacement_.reset(api.TFE_NewExecutor(/*is_async=*/false,
                                         /*enable_streaming_enqueue=*/false,
                                         /*in_flight_nodes_limit=*/0));
  api.TFE_ContextSetExecutorForThread(context_, replacement_.get());
}

SynchronousScope::~SynchronousScope() {
  if (replacement_ == nullptr) return;
  api.TFE_ContextSetExecutorForThread(context_, previous_.get());
}

absl::Status SynchronousScope::AwaitEarlierOps() const {
  return replacement_ == nullptr ? absl::OkStatus() : Await(previous_.get());
}

absl::Status SynchronousScope::AwaitOwnOps() const {
  return replacement_ == nullptr ? absl::OkStatus() : Await(replacement_.get());
}

ReplicaRunner::ReplicaRunner(std::shared_ptr<Component> component)
    : component_(std::move(component)) {
  RunnerRegistry& registry = AllRunners();
  const std::scoped_lock lock(registry.mutex);
  token_ = absl::StrCat("pardev_replica_", registry.created++);
  registry.runners[token_] = this;
}

ReplicaRunner::~ReplicaRunner() {
  if (fork_guard_.forked()) {
    Abandon(std::move(kernel_thread_));
    return;
  }
  RunnerRegistry& registry = AllRunners();
  const std::scoped_lock lock(registry.mutex);
  registry.runners.erase(token_);
}

absl::Status ReplicaRunner::Prepare(const char* name) {
  const CallStatus call;
  if (op_ == nullptr) {
    op_.reset(api.TFE_NewOp(component_->context(), name, call.get()));
    PARDEV_RETURN_IF_ERROR(call.status());
  }
  api.TFE_OpReset(op_.get(), name, component_->full_name().c_str(), call.get());
  return call.status();
}

absl::StatusOr<Tensors> ReplicaRunner::Execute(const Request& request,
                                               absl::Span<const Tensor> inputs,
                                               Replica& replica) {
  const SynchronousScope scope(component_->context(), component_->remote());
  PARDEV_RETURN_IF_ERROR(Prepare(request.name));
  api.TFE_OpAddAttrs(op_.get(), request.attributes);
  if (cancellation_ == nullptr) {
    cancellation_.reset(api.TFE_NewCancellationManager());
  }
  api.TFE_OpSetCancellationManager(op_.get(), cancellation_.get(),
                                   CallStatus().get());

  bool reusable = false;
  bool cancelled = false;
  const absl::Cleanup finish = [&] {
    if (request.may_block) DetachReplica();
    // A failed op keeps its inputs, and TensorFlow cancels its manager.
    if (!reusable) op_.reset();
    if (!reusable || cancelled) cancellation_.reset();
  };
  const std::stop_callback on_stop(replica.stop_token(), [&] {
    cancelled = true;
    api.TFE_CancellationManagerStartCancel(cancellation_.get());
  });
  if (request.may_block) AttachReplica(replica);
  PARDEV_ASSIGN_OR_RETURN(Handles handles,
                          ExecuteOp(op_.get(), inputs, request.max_outputs));
  PARDEV_RETURN_IF_ERROR(scope.AwaitOwnOps());
  reusable = true;

  Tensors outputs;
  for (Handle& handle : handles) {
    outputs.push_back(component_->Wrap(std::move(handle)));
  }
  return outputs;
}

absl::StatusOr<Tensor> ReplicaRunner::MakeToken() {
  const SynchronousScope scope(component_->context(), component_->remote());
  PARDEV_RETURN_IF_ERROR(Prepare("VarHandleOp"));
  api.TFE_OpSetAttrString(op_.get(), "shared_name", token_.data(),
                          token_.size());
  api.TFE_OpSetAttrType(op_.get(), "dtype", Type::kFloat32);
  api.TFE_OpSetAttrShape(op_.get(), "shape", nullptr, 0, CallStatus().get());
  PARDEV_ASSIGN_OR_RETURN(Handles handles, ExecuteOp(op_.get(), {}, 1));
  return component_->Wrap(std::move(handles[0]));
}

void ReplicaRunner::AttachReplica(Replica& replica) {
  const std::scoped_lock lock(mutex_);
  replica_ = &replica;
}

// A kernel of a dataset's background thread may outlast the op.
void ReplicaRunner::DetachReplica() {
  std::unique_lock lock(mutex_);
  replica_ = nullptr;
  if (kernel_thread_ == nullptr) return;
  const uint64_t last = WorkQueue::Of(*kernel_thread_).started();
  lock.unlock();
  WorkQueue::Of(*kernel_thread_).WaitFor(last, absl::InfiniteDuration());
}

absl::Status ReplicaRunner::Schedule(absl::string_view token,
                                     std::function<void(Replica&)> work) {
  RunnerRegistry& registry = AllRunners();
  const std::scoped_lock directory_lock(registry.mutex);
  const auto found = registry.runners.find(std::string(token));
  ReplicaRunner* const runner =
      found == registry.runners.end() ? nullptr : found->second;
  std::unique_lock<std::mutex> lock;
  if (runner != nullptr) lock = std::unique_lock(runner->mutex_);
  if (runner == nullptr || runner->replica_ == nullptr) {
    return absl::FailedPreconditionError(
        "a function with a collective must be called on the parallel device "
        "that it was traced for");
  }
  if (runner->kernel_thread_ == nullptr) {
    PARDEV_ASSIGN_OR_RETURN(
        runner->kernel_thread_,
        WorkQueue::StartThread({.name = "pardev:kernel"}, kMaxQueuedKernels));
  }
  if (!WorkQueue::Of(*runner->kernel_thread_).HasRoom()) {
    return absl::FailedPreconditionError(
        "the function's collectives have no order; give them control "
        "dependencies");
  }
  WorkQueue::Of(*runner->kernel_thread_)
      .Push([work = std::move(work),
             replica = runner->replica_](int /*index*/) { work(*replica); });
  return absl::OkStatus();
}

}  // namespace pardev::internal::tf
