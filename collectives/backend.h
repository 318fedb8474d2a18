// What a back end implements. It only moves data: arguments, agreement,
// deadlines and cancellation are settled before it is called.

#ifndef PARDEV_COLLECTIVES_BACKEND_H_
#define PARDEV_COLLECTIVES_BACKEND_H_

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/call.h"
#include "collectives/local_group.h"
#include "pardev/collectives/tensor_spec.h"

namespace pardev::internal {

// A payload that lets the other ranks of the process work on a rank's memory.
struct Buffers {
  static void Post(const Call& call, std::byte* payload) {
    const Buffers buffers = {call.input, call.output};
    std::memcpy(payload, &buffers, sizeof(buffers));
  }

  bool in_place() const { return input == output; }

  const std::byte* input;
  std::byte* output;
};

// One rank's view of a collective that every rank has entered and agrees on.
// Its ranks are those of the group, in this process.
class CallContext {
 public:
  CallContext(LocalGroup& group, int rank, uint64_t number)
      : group_(group), rank_(rank), number_(number) {}

  int rank() const { return rank_; }
  int size() const { return group_.size(); }

  // Valid until this rank's next call.
  Signature SignatureOf(int rank) const {
    return group_.rendezvous().SignatureOf(rank, number_);
  }
  const std::byte* PayloadOf(int rank) const {
    return group_.rendezvous().PayloadOf(rank, number_);
  }

  Buffers BuffersOf(int rank) const {
    Buffers buffers = {};
    std::memcpy(&buffers, PayloadOf(rank), sizeof(buffers));
    return buffers;
  }

  // The next three count the ranks of all processes.
  int global_size() const { return group_.global_size(); }
  // Where a gather puts the rows of a rank.
  Shard RowsOf(int global_rank) const;
  absl::Span<const int64_t> DetailsOf(int global_rank) const;

  // All ranks must get to each of these two, or none: up to seven times in a
  // call.

  // Blocks until every rank has called it, such as to learn that all are done
  // with their peers' buffers. It cannot be cancelled.
  void Barrier() { group_.barrier().ArriveAndWait(rank_, NextStep()); }

  // The first rank does `work` for all, which must end by itself, and the
  // others block until then. All get one result; a failure has aborted the
  // group.
  absl::Status RunOnLeader(absl::FunctionRef<absl::Status()> work);

 private:
  uint64_t NextStep() { return (number_ << 3) + ++steps_; }

  LocalGroup& group_;
  int rank_;
  uint64_t number_;
  uint64_t steps_ = 0;
};

// Moves the data of a transfer that two ranks of one process have matched.
class LocalTransfers {
 public:
  virtual ~LocalTransfers() = default;

  // On the receiver's thread.
  virtual absl::Status Receive(const Call& send, const Call& receive) = 0;

  // On the sender's thread, once the receiver's Receive has returned.
  virtual absl::Status FinishSend(const Call& /*send*/) {
    return absl::OkStatus();
  }
};

// One rank's data path.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual absl::string_view name() const = 0;

  // Before the ranks meet: does whatever may fail, and writes what the peers
  // need to `payload`, which has Rendezvous::kPayloadBytes. They may yet
  // disagree.
  virtual absl::Status Prepare(const Call& call, std::byte* payload) = 0;

  // In a job, on the first rank, once the local ranks have met: may write data
  // to `room` that goes with the process's vote. Returns how many bytes.
  virtual size_t WriteInlinePayload(const Call& /*call*/,
                                    const CallContext& /*context*/,
                                    std::byte* /*room*/) {
    return 0;
  }

  // Moves the data of a collective.
  virtual absl::Status Move(const Call& call, CallContext& context) = 0;

  // Whether that includes a gather, a scatter and an uneven all-to-all. If not,
  // it gets them without their data, which then moves in transfers.
  virtual bool moves_every_kind() const { return false; }

  // Whether calls take pointers to GPU memory, rather than to host memory.
  virtual bool uses_gpu_memory() const { return false; }

  // Does whatever may fail before a blocking transfer is offered to the peers;
  // or all of it, for GPU memory without local_transfers(). Either call may be
  // null.
  virtual absl::Status BeginTransfer(const Call* /*send*/,
                                     const Call* /*receive*/) {
    return absl::OkStatus();
  }

  // Null if the peers are in other processes.
  virtual LocalTransfers* local_transfers() = 0;

  // How long the current call may wait.
  absl::Duration timeout() const { return timeout_; }
  void set_timeout(absl::Duration timeout) { timeout_ = timeout; }

  // How the last call moved its data. Set from a string literal.
  absl::string_view algorithm() const { return algorithm_; }
  void set_algorithm(absl::string_view algorithm) { algorithm_ = algorithm; }

 private:
  absl::Duration timeout_;
  absl::string_view algorithm_ = "none";
};

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_BACKEND_H_
