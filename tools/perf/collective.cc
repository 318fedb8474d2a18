#include "tools/perf/collective.h"

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/dtype.h"

namespace pardev::perf {
namespace {

constexpr size_t kBlockAlignment = 16;

bool Gathers(Collective collective) {
  return collective == Collective::kAllGather ||
         collective == Collective::kGather;
}

bool Scatters(Collective collective) {
  return collective == Collective::kReduceScatter ||
         collective == Collective::kScatter;
}

// Whether the larger buffer holds a block for each rank.
bool HasBlocks(Collective collective) {
  return Gathers(collective) || Scatters(collective) ||
         collective == Collective::kAllToAll;
}

int64_t CountOf(const Case& of, int ranks) {
  size_t bytes = of.requested_bytes;
  if (HasBlocks(of.collective)) {
    bytes = bytes / ranks / kBlockAlignment * kBlockAlignment;
  }
  return static_cast<int64_t>(bytes / ElementSize(of.dtype));
}

}  // namespace

Call::Call(const Case& of, int rank, int ranks)
    : case_(of), rank_(rank), ranks_(ranks), count_(CountOf(of, ranks)) {
  const bool sends_blocks = HasBlocks(of.collective) && !Gathers(of.collective);
  input_ = {of.dtype, {sends_blocks ? count_ * ranks : count_}};
}

size_t Call::bytes() const {
  return count_ * ElementSize(case_.dtype) *
         (HasBlocks(case_.collective) ? ranks_ : 1);
}

size_t Call::in_place_input_offset() const {
  return Gathers(case_.collective) ? own_block_offset() : 0;
}

size_t Call::in_place_output_offset() const {
  return Scatters(case_.collective) ? own_block_offset() : 0;
}

double Call::BusFactor() const {
  const double others = (ranks_ - 1.0) / ranks_;
  if (case_.collective == Collective::kAllReduce) return 2 * others;
  return HasBlocks(case_.collective) ? others : 1;
}

std::vector<Piece> Call::Output() const {
  const Shard first_block = {0, count_};
  const Shard own_block = {rank_ * count_, count_};
  std::vector<Piece> pieces;
  switch (case_.collective) {
    case Collective::kReduce:
      if (rank_ != case_.root) break;
      [[fallthrough]];
    case Collective::kAllReduce:
      return {{std::nullopt, first_block}};
    case Collective::kReduceScatter:
      return {{std::nullopt, own_block}};
    case Collective::kBroadcast:
      return {{case_.root, first_block}};
    case Collective::kScatter:
      return {{case_.root, own_block}};
    case Collective::kGather:
      if (rank_ != case_.root) break;
      [[fallthrough]];
    case Collective::kAllGather:
    case Collective::kAllToAll:
      for (int rank = 0; rank < ranks_; ++rank) {
        pieces.push_back(
            {rank, Gathers(case_.collective) ? first_block : own_block});
      }
      break;
    case Collective::kSendReceive:
      return {{previous_rank(), first_block}};
    case Collective::kBarrier:
      break;
  }
  return pieces;
}

absl::Status Call::Run(Communicator& communicator, const void* input,
                       void* output) const {
  switch (case_.collective) {
    case Collective::kAllReduce:
      return communicator.AllReduce(input, output, input_, *case_.reduction);
    case Collective::kReduce:
      return communicator.Reduce(input, output, input_, *case_.reduction,
                                 case_.root);
    case Collective::kReduceScatter:
      return communicator.ReduceScatter(input, output, input_,
                                        *case_.reduction);
    case Collective::kBroadcast:
      return communicator.Broadcast(input, output, input_, case_.root);
    case Collective::kAllGather:
      return communicator.AllGather(input, output, input_);
    case Collective::kGather:
      return communicator.Gather(input, output, input_, case_.root);
    case Collective::kScatter:
      return communicator.Scatter(input, output, input_, case_.root);
    case Collective::kAllToAll:
      return communicator.AllToAll(input, output, input_);
    case Collective::kSendReceive:
      return communicator.SendReceive(input, input_, (rank_ + 1) % ranks_,
                                      output, input_, previous_rank());
    case Collective::kBarrier:
      break;
  }
  return communicator.Barrier();
}

}  // namespace pardev::perf
