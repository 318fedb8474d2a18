#include "parallel_device/task.h"

#include <cstddef>
#include <memory>
#include <stop_token>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "collectives/rank_table.h"
#include "device_thread/errors.h"
#include "parallel_device/execution_state.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/parallel_tensor.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal {

Task::Task(std::shared_ptr<ParallelDevice> device)
    : device_(std::move(device)), results_(device_->size()) {}

absl::Status Task::RunReplica(Replica& replica) {
  PARDEV_ASSIGN_OR_RETURN(Tensors outputs, Run(replica));
  if (!outputs.empty()) {
    results_[replica.local_rank()].tensors = std::move(outputs);
  }
  return absl::OkStatus();
}

void Task::Canceller::operator()() const { state->Cancel(); }

void Task::CancelOn(const std::stop_token& caller,
                    const std::stop_token& parent,
                    const std::shared_ptr<ExecutionState>& state) {
  if (caller.stop_possible()) on_caller_stop_.emplace(caller, Canceller{state});
  if (parent.stop_possible()) on_parent_stop_.emplace(parent, Canceller{state});
}

absl::Status Task::PackResults() {
  const size_t count = results_[0].tensors.size();
  for (int rank = 1; rank < device_->size(); ++rank) {
    if (results_[rank].tensors.size() != count) {
      const auto devices = device_->replica_devices();
      return absl::InternalError(absl::StrCat(
          name(), ": the replicas returned different numbers of tensors: ",
          count, " on ", RankLabel(device_->first_rank(), devices[0]->name()),
          " and ", results_[rank].tensors.size(), " on ",
          RankLabel(device_->first_rank() + rank, devices[rank]->name())));
    }
  }
  packed_.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    Tensors replicas;
    replicas.reserve(results_.size());
    for (Results& results : results_) {
      replicas.push_back(std::move(results.tensors[i]));
    }
    absl::StatusOr<Tensor> output =
        ParallelTensor::Create(*device_, std::move(replicas));
    if (!output.ok()) {
      return WithContext(output.status(), absl::StrCat(name(), ", output ", i));
    }
    packed_.push_back(*std::move(output));
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensors> Task::TakeResults() {
  if (packed_.empty()) PARDEV_RETURN_IF_ERROR(PackResults());
  return std::move(packed_);
}

}  // namespace pardev::internal
