#ifndef PARDEV_COLLECTIVES_COMMUNICATOR_H_
#define PARDEV_COLLECTIVES_COMMUNICATOR_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "pardev/collectives/reduction.h"
#include "pardev/collectives/request.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/device_thread.h"

namespace pardev {
namespace internal {
class Endpoint;
}  // namespace internal

// The most ranks in a group, and so the most replicas of a parallel device.
inline constexpr int kMaxDevices = 1024;

// As the sender of a receive: whichever rank's send comes first.
inline constexpr int kAnySource = -1;

// One of the tensors of a call that takes several.
struct Operand {
  const void* input = nullptr;
  void* output = nullptr;
  TensorSpec spec;
  // Optional. The ranks compare it too, and errors show it.
  std::string name;
};

// One rank's end of a group that runs collectives over raw buffers.
//
// Every rank makes the same calls in the same order. A call blocks until it is
// done, unless its name begins with Start, and the caller keeps its buffers.
// Before data moves, the ranks compare their calls; if they differ, all get
// INVALID_ARGUMENT. A wait that outlasts the timeout gives DEADLINE_EXCEEDED.
//
// A collective succeeds on every rank or on none, and one that fails has
// written nothing, unless a GPU or the network failed with it under way. Any
// failure, a bad argument too, aborts the group for good: all pending and later
// calls, on every rank, return the cause.
//
// `spec` describes this rank's input. Buffers are aligned as their
// elements are, and overlap only as each call's "in place" says. One thread at
// a time may call a communicator, except that any may call Abort or status.
//
// Any other overlap of a rank's buffers is refused. Ranks may share an input,
// but an output must not overlap another rank's buffers, which is not checked.
class Communicator {
 public:
  explicit Communicator(std::unique_ptr<internal::Endpoint> endpoint);

  // Peers that wait for this rank, now or later, fail at once. Cancels and
  // waits
  // for any started call that is unfinished.
  ~Communicator();

  int rank() const;
  int size() const;

  // The back end that moves the data, such as "shared_memory".
  absl::string_view backend() const;

  // Whether calls take pointers to GPU memory, rather than to host memory.
  bool uses_gpu_memory() const;

  // How the back end moved the data of this rank's last call, such as
  // "one_shot". For people to read: the names may change between releases.
  absl::string_view last_algorithm() const;

  // Gives every rank the reduction of all inputs. In place: output == input.
  absl::Status AllReduce(const void* input, void* output,
                         const TensorSpec& spec,
                         Reduction reduction = Reduction::kSum);

  // As AllReduce, but only `root` uses `output`.
  absl::Status Reduce(const void* input, void* output, const TensorSpec& spec,
                      Reduction reduction, int root);

  // Copies the root's input to every output; only `root` uses `input`.
  // In place: output == input.
  absl::Status Broadcast(const void* input, void* output,
                         const TensorSpec& spec, int root);

  // Gives every rank all inputs, joined along the first dimension in rank
  // order; a scalar counts as one row. If that dimension differs between the
  // ranks, `rows` holds it for each; if empty, they must all be equal.
  // In place: `input` is this rank's part of `output`.
  absl::Status AllGather(const void* input, void* output,
                         const TensorSpec& spec,
                         absl::Span<const int64_t> rows = {});

  // Returns every rank's first dimension, for an AllGather of uneven inputs.
  // A collective itself, which compares the rest of `spec`.
  absl::StatusOr<std::vector<int64_t>> AllGatherRows(const TensorSpec& spec);

  // Gives this rank the rows ShardOf(spec.shape[0], rank(), size()) of the
  // reduction. In place: `output` is those rows of `input`.
  absl::Status ReduceScatter(const void* input, void* output,
                             const TensorSpec& spec,
                             Reduction reduction = Reduction::kSum);

  // Splits the rows, a multiple of size(), into equal blocks. Block j of rank
  // i's input becomes block i of rank j's output. In place: output == input.
  absl::Status AllToAll(const void* input, void* output,
                        const TensorSpec& spec);

  // As AllGather, but only `root` uses `output`.
  absl::Status Gather(const void* input, void* output, const TensorSpec& spec,
                      int root, absl::Span<const int64_t> rows = {});

  // Gives this rank the rows ShardOf(spec.shape[0], rank(), size()) of the
  // root's input, which `spec` describes; only `root` uses `input`.
  // In place: `output` is those rows of `input`.
  absl::Status Scatter(const void* input, void* output, const TensorSpec& spec,
                       int root);

  // An AllToAll in which rank j gets the next send_rows[j] rows of the input,
  // and the next receive_rows[j] rows of the output come from it. Not in place,
  // and for up to kMaxDevices ranks.
  absl::Status AllToAllUneven(const void* input, void* output,
                              const TensorSpec& spec,
                              absl::Span<const int64_t> send_rows,
                              absl::Span<const int64_t> receive_rows);

  // Returns the `receive_rows` that go with every rank's `send_rows`. A
  // collective itself, which compares the rest of `spec`.
  absl::StatusOr<std::vector<int64_t>> AllToAllRows(
      const TensorSpec& spec, absl::Span<const int64_t> send_rows);

  // An AllReduce or a Broadcast of each operand. The ranks compare their whole
  // lists before any data moves, and small tensors travel together. A failure
  // after that may leave some outputs written.
  absl::Status AllReduceMany(absl::Span<const Operand> operands,
                             Reduction reduction = Reduction::kSum);
  absl::Status BroadcastMany(absl::Span<const Operand> operands, int root);

  // Returns once every rank has called it.
  absl::Status Barrier();

  // Transfers between two ranks, matched in order. Send blocks until the peer
  // has received, so an exchange or a ring needs SendReceive; ranks that wait
  // for each other in a cycle get INVALID_ARGUMENT at once.
  absl::Status Send(const void* input, const TensorSpec& spec, int to);
  absl::Status Receive(void* output, const TensorSpec& spec, int from);

  // A Send and a Receive that progress together, on buffers that do not
  // overlap. After a failure, `output` may hold the data received.
  absl::Status SendReceive(const void* input, const TensorSpec& input_spec,
                           int to, void* output, const TensorSpec& output_spec,
                           int from);

  // A collective that makes a group of the ranks with each `color`, ordered by
  // `key` and then by rank. Returns this rank's end, or null for a negative
  // color. The new group takes host memory, even if this one does not.
  //
  // A failure in any of these groups, or in this one, aborts them all. Where a
  // process has several ranks in a new group, they must be consecutive there.
  absl::StatusOr<std::unique_ptr<Communicator>> Split(int color, int key = 0);

  // Queues `work`, which makes blocking calls on this communicator, for a
  // thread that runs one after another. A later blocking collective waits for
  // them. An error from `work` aborts the group. Blocks only while 256 are
  // unfinished; but on GPU memory, runs `work` before it returns.
  Request Start(absl::AnyInvocable<absl::Status(Communicator&)> work);
  Request StartAllReduce(const void* input, void* output,
                         const TensorSpec& spec,
                         Reduction reduction = Reduction::kSum);

  // Transfers that go on apart from that queue, for host memory only. A receive
  // takes the oldest send that has its `tag`, which is not negative; blocking
  // transfers have the tag 0. `from` may be kAnySource.
  //
  // Once a rank has started any call, a transfer that can never be matched
  // because of it may show as a timeout, rather than at once.
  Request StartSend(const void* input, const TensorSpec& spec, int to,
                    int tag = 0);
  Request StartReceive(void* output, const TensorSpec& spec, int from,
                       int tag = 0);

  // Aborts the group with `cause`, unless it has one already. A call that every
  // rank has entered still completes. Does not block.
  void Abort(const absl::Status& cause = absl::CancelledError("aborted"));

  // OK, or why the group was aborted.
  absl::Status status() const;

 private:
  friend class internal::Endpoint;

  std::unique_ptr<internal::Endpoint> endpoint_;
};

struct CommunicatorOptions {
  // How long each call may wait for its peers.
  absl::Duration timeout = kDefaultTimeout;
  // What errors call each rank, beside its number. Empty, or one per rank.
  std::vector<std::string> names;
};

// Makes a group of `size` ranks for threads of this process, over host memory.
// It combines values in rank order. The ends may be destroyed in any order.
absl::StatusOr<std::vector<std::unique_ptr<Communicator>>>
CreateSharedMemoryCommunicators(int size,
                                const CommunicatorOptions& options = {});

// The same over GPU memory, with rank i on the CUDA device gpus[i]. A GPU may
// repeat; distinct ones must be able to reach each other's memory.
//
// Calls take pointers to the rank's GPU's memory, whose contents must be ready,
// and return once the result is there. If a GPU outlasts the timeout, its work
// may still use the buffers after the call has failed.
//
// A pointer to other memory is INVALID_ARGUMENT. Memory from a CUDA pool needs
// cudaMemPoolSetAccess for the other ranks' GPUs, or a kernel faults.
absl::StatusOr<std::vector<std::unique_ptr<Communicator>>>
CreateCudaCommunicators(absl::Span<const int> gpus,
                        const CommunicatorOptions& options = {});

}  // namespace pardev

#endif  // PARDEV_COLLECTIVES_COMMUNICATOR_H_
