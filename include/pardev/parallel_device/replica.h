#ifndef PARDEV_PARALLEL_DEVICE_REPLICA_H_
#define PARDEV_PARALLEL_DEVICE_REPLICA_H_

#include <cstdint>
#include <memory>
#include <stop_token>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/reduction.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/parallel_device/tensor_request.h"

namespace pardev {
namespace internal {
class ExecutionState;
}  // namespace internal

// One device's part in an execution. Valid only during the closure or op that
// receives it, and for one thread at a time.
//
// The collectives are those of Communicator, on tensors. Each blocks, leaves
// its input alone and returns a new tensor on device(). Once one has failed,
// the execution fails with the cause, whatever the closure returns.
class Replica final : public Executor {
 public:
  Replica(const Replica&) = delete;
  Replica& operator=(const Replica&) = delete;

  // Among all replicas, those of other processes included; or within the group,
  // for a result of Split.
  int rank() const { return rank_; }
  int size() const;

  // Among the replicas of this process, as ParallelDevice::size counts them.
  int local_rank() const { return local_rank_; }

  Device& device() const;

  // Asks to stop once the execution has failed, timed out or been cancelled.
  // Long work should poll it; collectives notice by themselves. Callbacks on it
  // run on the cancelling thread, and must not block.
  const std::stop_token& stop_token() const;

  // Fails the execution with `error` now, whatever the closure returns. For
  // code that has to skip a collective, and whose caller might carry on
  // regardless.
  void Fail(const absl::Status& error);

  // This replica's component of a tensor of the running parallel device. Any
  // other tensor is mirrored, as an op's input would be.
  absl::StatusOr<Tensor> Local(const Tensor& tensor) const;

  // Runs `op` on device(), on this thread. A tensor of the running parallel
  // device stands for this replica's component.
  absl::StatusOr<Tensors> Execute(const Op& op,
                                  absl::Span<const Tensor> inputs) override;

  absl::StatusOr<Tensor> AllReduce(const Tensor& input,
                                   Reduction reduction = Reduction::kSum);
  // The root gets the reduction; the others get their input back.
  absl::StatusOr<Tensor> Reduce(const Tensor& input, Reduction reduction,
                                int root);
  // Off the root, `input` gives only the dtype and the shape.
  absl::StatusOr<Tensor> Broadcast(const Tensor& input, int root = 0);
  // The inputs may differ in their first dimension.
  absl::StatusOr<Tensor> AllGather(const Tensor& input);
  absl::StatusOr<Tensor> ReduceScatter(const Tensor& input,
                                       Reduction reduction = Reduction::kSum);
  absl::StatusOr<Tensor> AllToAll(const Tensor& input);
  // As AllGather, for the root; the others get their input back.
  absl::StatusOr<Tensor> Gather(const Tensor& input, int root = 0);
  // Off the root, `input` gives only the dtype and the shape.
  absl::StatusOr<Tensor> Scatter(const Tensor& input, int root = 0);
  // Rank j gets the next rows[j] rows of the input.
  absl::StatusOr<Tensor> AllToAllUneven(const Tensor& input,
                                        absl::Span<const int64_t> rows);
  absl::StatusOr<Tensors> AllReduceMany(absl::Span<const Tensor> inputs,
                                        Reduction reduction = Reduction::kSum);
  absl::StatusOr<Tensors> BroadcastMany(absl::Span<const Tensor> inputs,
                                        int root = 0);
  absl::Status Barrier();
  absl::Status Send(const Tensor& input, int to);
  absl::StatusOr<Tensor> Receive(const TensorSpec& spec, int from);
  // Receives a tensor of the input's dtype and shape.
  absl::StatusOr<Tensor> SendReceive(const Tensor& input, int to, int from);

  // Communicator::Split. Returns this replica as a member of its new group, or
  // null. Not owned, and valid as long as this replica. GPU tensors go through
  // host memory there.
  absl::StatusOr<Replica*> Split(int color, int key = 0);

  // Communicator::Start and its kin. `work` may use its argument while this
  // thread goes on; on a device whose ops must stay on one thread, such as a
  // GPU, it runs before the call returns. A closure's return waits for all that
  // it has started.
  TensorRequest Start(
      absl::AnyInvocable<absl::StatusOr<Tensors>(Replica&)> work);
  TensorRequest StartAllReduce(const Tensor& input,
                               Reduction reduction = Reduction::kSum);
  TensorRequest StartSend(const Tensor& input, int to, int tag = 0);
  TensorRequest StartReceive(const TensorSpec& spec, int from, int tag = 0);

  // The same collectives on raw buffers, in place too. Not owned, and valid as
  // long as this replica. Blocks until earlier executions have finished. The
  // buffers are in host memory if its back end is "shared_memory" or "mpi",
  // and otherwise in this replica's GPU's.
  absl::StatusOr<Communicator*> communicator();

 private:
  friend class internal::ExecutionState;
  friend class TensorRequest;

  Replica(internal::ExecutionState& state, int rank, int local_rank)
      : state_(state), rank_(rank), local_rank_(local_rank) {}

  // Once the closure has returned: cancels the calls that it has dropped; and
  // then waits for its groups' started calls, and leaves those groups.
  void CancelDropped();
  void Finish();

  internal::ExecutionState& state_;
  int rank_;
  int local_rank_;
  std::unique_ptr<Communicator> group_;  // Only in a result of Split.
  std::vector<std::unique_ptr<Replica>> subgroups_;
  std::shared_ptr<TensorRequest::Dropped>
      dropped_;  // Null until a call is started.
};

}  // namespace pardev

#endif  // PARDEV_PARALLEL_DEVICE_REPLICA_H_
