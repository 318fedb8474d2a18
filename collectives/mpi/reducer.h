#ifndef PARDEV_COLLECTIVES_MPI_REDUCER_H_
#define PARDEV_COLLECTIVES_MPI_REDUCER_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "collectives/call.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/distributed/membership.h"
#include "collectives/mpi/data_channel.h"
#include "collectives/mpi/partial.h"
#include "pardev/collectives/tensor_spec.h"

namespace pardev::internal::mpi {

// The buffers of this process's ranks in one call. Any may be null.
struct LocalBuffers {
  std::vector<const std::byte*> inputs;
  std::vector<std::byte*> outputs;
};

// Does an all-reduce, a reduce or a reduce-scatter for all ranks of a process.
class Reducer {
 public:
  Reducer(Coordinator& coordinator, DataChannel& channel, bool deterministic)
      : coordinator_(coordinator),
        membership_(coordinator.membership()),
        channel_(channel),
        deterministic_(deterministic) {}

  // Whether the inputs are so small that they go with the votes, one rank's
  // after another.
  bool IsInline(const Call& call) const {
    return membership_.processes() <= distributed::kRadix &&
           call.bytes * membership_.most_local_ranks() <=
               distributed::kInlinePayloadBytes;
  }

  // Chooses how to do `call`, as every process does, and names the algorithm.
  absl::string_view Plan(const Call& call);

  // Does the call last planned, which has data.
  absl::Status Run(const LocalBuffers& buffers);

 private:
  enum class Route : uint8_t { kInline, kOneShot, kTwoShot, kNative };

  // All shards count elements of the input.
  Shard ShardOfRank(int rank) const;
  Shard ShareOf(int process) const;
  Shard SliceOf(int process) const;
  size_t CopiesFrom(int process) const;

  void ReduceInline();
  absl::Status ReduceNatively();
  absl::Status Shuffle();
  absl::Status HandRound();

  void Pack(Shard slice, std::byte* to);
  void AddLocalSources(Shard slice);
  void Deliver(Shard slice);
  void AimAtOutputs(Shard slice);
  void Produce(size_t count);

  Coordinator& coordinator_;
  const Membership& membership_;
  DataChannel& channel_;
  const bool deterministic_;

  // Of the current call.
  const Call* call_ = nullptr;
  const LocalBuffers* buffers_ = nullptr;
  Route route_ = Route::kInline;
  std::optional<Partial> partial_;  // Unset if each rank's input travels.
  size_t element_bytes_ = 0;
  size_t width_ = 0;  // Bytes per element as it travels.
  // A piece has up to `step_` elements of each share, from `done_` on.
  int64_t step_ = 0;
  int64_t done_ = 0;

  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> targets_;
  Scratch total_;
};

}  // namespace pardev::internal::mpi

#endif  // PARDEV_COLLECTIVES_MPI_REDUCER_H_
