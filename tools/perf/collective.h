// The collectives that pardev_perf times, sized as nccl-tests sizes them.

#ifndef PARDEV_TOOLS_PERF_COLLECTIVE_H_
#define PARDEV_TOOLS_PERF_COLLECTIVE_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"
#include "pardev/collectives/tensor_spec.h"

namespace pardev::perf {

enum class Collective : uint8_t {
  kAllReduce,
  kReduce,
  kReduceScatter,
  kBroadcast,
  kAllGather,
  kGather,
  kScatter,
  kAllToAll,
  kSendReceive,
  kBarrier,
};

constexpr bool Reduces(Collective collective) {
  return collective <= Collective::kReduceScatter;
}

constexpr bool HasRoot(Collective collective) {
  return collective == Collective::kReduce ||
         collective == Collective::kBroadcast ||
         collective == Collective::kGather ||
         collective == Collective::kScatter;
}

// What one row of the table measures.
struct Case {
  Collective collective;
  DType dtype;
  std::optional<Reduction> reduction;
  int root;  // -1 without one.
  size_t requested_bytes;
};

// Consecutive elements of an output, and where in the inputs they come from.
struct Piece {
  std::optional<int> rank;  // Unset for the reduction of all ranks.
  Shard elements;
};

// One rank's part in a case.
class Call {
 public:
  Call(const Case& of, int rank, int ranks);

  const Case& of() const { return case_; }
  int rank() const { return rank_; }
  int ranks() const { return ranks_; }

  // The table's columns: the larger buffer, and the elements for each rank.
  size_t bytes() const;
  int64_t count() const { return count_; }

  int64_t input_count() const { return input_.shape[0]; }

  // Where an in-place call's input and output start in its one buffer.
  size_t in_place_input_offset() const;
  size_t in_place_output_offset() const;
  bool works_in_place() const {
    return case_.collective != Collective::kSendReceive;
  }

  // Bus bandwidth over algorithm bandwidth.
  double BusFactor() const;

  // What this rank's output holds afterwards, from its start.
  std::vector<Piece> Output() const;

  absl::Status Run(Communicator& communicator, const void* input,
                   void* output) const;

 private:
  size_t own_block_offset() const { return bytes() / ranks_ * rank_; }
  int previous_rank() const { return (rank_ + ranks_ - 1) % ranks_; }

  Case case_;
  int rank_;
  int ranks_;
  int64_t count_;
  TensorSpec input_;
};

}  // namespace pardev::perf

#endif  // PARDEV_TOOLS_PERF_COLLECTIVE_H_
