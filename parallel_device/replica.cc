#include "pardev/parallel_device/replica.h"

#include <cstddef>
#include <stop_token>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "collectives/endpoint.h"
#include "device_thread/errors.h"
#include "device_thread/notifier.h"
#include "parallel_device/execution_state.h"
#include "parallel_device/host_bytes.h"
#include "parallel_device/launcher.h"
#include "parallel_device/mirror.h"
#include "parallel_device/tracer.h"
#include "pardev/collectives/communicator.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/parallel_tensor.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {

int Replica::size() const {
  return group_ != nullptr ? group_->size() : state_.launcher().global_size();
}

Device& Replica::device() const {
  return *state_.task().device().replica_devices()[local_rank_];
}

const std::stop_token& Replica::stop_token() const {
  return state_.stop_token();
}

void Replica::Fail(const absl::Status& error) {
  state_.FailReplica(local_rank_, error);
}

absl::StatusOr<Communicator*> Replica::communicator() {
  if (group_ != nullptr) return group_.get();
  return state_.CommunicatorOf(local_rank_);
}

absl::StatusOr<Replica*> Replica::Split(int color, int key) {
  absl::StatusOr<Replica*> result =
      internal::CatchExceptions([&]() -> absl::StatusOr<Replica*> {
        PARDEV_ASSIGN_OR_RETURN(Communicator* const peers, communicator());
        // Made first, since dropping a new group would look like an early
        // return.
        subgroups_.emplace_back(
            std::unique_ptr<Replica>(new Replica(state_, 0, local_rank_)));
        Replica& member = *subgroups_.back();
        PARDEV_ASSIGN_OR_RETURN(member.group_, peers->Split(color, key));
        if (member.group_ == nullptr) return nullptr;
        member.rank_ = member.group_->rank();
        internal::Endpoint::Of(*member.group_)
            .ObserveAs(internal::Endpoint::Of(*peers));
        return &member;
      });
  if (!result.ok()) Fail(result.status());
  return result;
}

void Replica::Finish() {
  if (group_ != nullptr) internal::Endpoint::Of(*group_).FinishAsynchronous();
  for (const std::unique_ptr<Replica>& member : subgroups_) member->Finish();
  subgroups_.clear();
}

absl::StatusOr<Tensor> Replica::Local(const Tensor& tensor) const {
  PARDEV_RETURN_IF_ERROR(internal::CheckNotNull(tensor));
  const ParallelDevice& parallel = state_.task().device();
  if (tensor->device().get() == &parallel) {
    return internal::ComponentOf(tensor, local_rank_);
  }
  if (tensor->device().get() == &device()) return tensor;
  if (parallel.options().strict) {
    return internal::NotPackedError(parallel, tensor);
  }
  return device().CopyIn(tensor);
}

absl::StatusOr<Tensors> Replica::Execute(const Op& op,
                                         absl::Span<const Tensor> inputs) {
  const Device* const parallel = &state_.task().device();
  absl::InlinedVector<Tensor, 4> components;
  for (size_t i = 0; i < inputs.size(); ++i) {
    PARDEV_RETURN_IF_ERROR(internal::CheckNotNull(inputs[i]));
    if (inputs[i]->device().get() != parallel) continue;
    if (components.empty()) components.assign(inputs.begin(), inputs.end());
    components[i] = internal::ComponentOf(inputs[i], local_rank_);
  }
  if (!components.empty()) inputs = components;

  internal::Tracer* const tracer = state_.launcher().tracer();
  if (tracer == nullptr) return device().Dispatch(op, inputs, this);
  const internal::Clock::time_point start = internal::Clock::now();
  absl::StatusOr<Tensors> outputs = device().Dispatch(op, inputs, this);
  tracer->OnOp(local_rank_, op.name, start, start, outputs.status());
  return outputs;
}

}  // namespace pardev
