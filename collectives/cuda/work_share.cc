#include "collectives/cuda/work_share.h"

#include <algorithm>
#include <cstddef>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "collectives/backend.h"
#include "collectives/byte_range.h"
#include "collectives/call.h"
#include "collectives/cuda/reduce.h"
#include "gpu/stream.h"
#include "gpu/transfer.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::cuda {
namespace {

// One shot writes to no peer, but reads each input once per rank. Both ways
// take one kernel and the same events, so it is kept to a few blocks' work.
constexpr size_t kMaxOneShotBytes = 16 << 10;

// Shares are cut at multiples of a GPU's cache line.
constexpr size_t kLineBytes = 128;

class Share {
 public:
  Share(Stream& stream, const Call& call, const CallContext& context)
      : stream_(stream),
        call_(call),
        context_(context),
        rank_(context.rank()),
        size_(context.size()),
        buffers_(size_) {
    for (int rank = 0; rank < size_; ++rank) {
      buffers_[rank] = context.BuffersOf(rank);
    }
  }

  absl::Status Enqueue() const {
    switch (call_.kind) {
      case CallKind::kReduceScatter:
        return ReduceOwnRows();
      case CallKind::kBroadcast:
        return Fetch(0, buffers_[call_.peer].input, call_.bytes);
      case CallKind::kAllGather:
        return Gather();
      case CallKind::kAllToAll:
        return TradeBlocks();
      default:
        return TakesOneShot() ? ReduceForSelf({0, call_.bytes})
                              : ReduceInTwoShots();
    }
  }

  absl::string_view algorithm() const {
    if (!Reduces(call_.kind)) return "pull";
    return call_.kind == CallKind::kReduceScatter || TakesOneShot()
               ? "one_shot"
               : "two_shot";
  }

 private:
  // In one shot, an output would overwrite what a peer has yet to read.
  bool TakesOneShot() const {
    return call_.bytes <= kMaxOneShotBytes &&
           std::ranges::none_of(buffers_, &Buffers::in_place);
  }

  absl::Status Reduce(ByteRange range,
                      absl::Span<std::byte* const> outputs) const {
    absl::InlinedVector<const std::byte*, 8> inputs;
    for (const Buffers& peer : buffers_) {
      inputs.push_back(peer.input + range.begin);
    }
    return EnqueueReduce(stream_,
                         {.dtype = call_.dtype,
                          .reduction = call_.reduction,
                          .inputs = inputs,
                          .outputs = outputs,
                          .count = range.size / ElementSize(call_.dtype)});
  }

  absl::Status ReduceForSelf(ByteRange range) const {
    if (call_.output == nullptr) return absl::OkStatus();
    if (size_ == 1) return Fetch(0, call_.input, range.size);
    return Reduce(range, {&call_.output, 1});
  }

  absl::Status ReduceOwnRows() const {
    const Shard rows = ShardOf(call_.rows(), rank_, size_);
    return ReduceForSelf(
        {rows.begin * call_.row_bytes, rows.size * call_.row_bytes});
  }

  // Both shots are one kernel, which reduces this rank's part of the elements
  // and writes it to every output.
  absl::Status ReduceInTwoShots() const {
    const ByteRange part = SplitOnLines(call_.bytes, kLineBytes, rank_, size_);
    if (size_ == 1) return ReduceForSelf(part);
    absl::InlinedVector<std::byte*, 8> outputs;
    for (const Buffers& peer : buffers_) {
      if (peer.output != nullptr) outputs.push_back(peer.output + part.begin);
    }
    return Reduce(part, outputs);
  }

  // Copies to `offset` in this rank's output.
  absl::Status Fetch(size_t offset, const std::byte* from, size_t bytes) const {
    if (call_.output + offset == from) return absl::OkStatus();
    return Copy(stream_, call_.output + offset, from, bytes);
  }

  // Each rank starts with itself, so that they do not all read one GPU at once.
  int PeerAt(int step) const { return (rank_ + step) % size_; }

  absl::Status Gather() const {
    for (int step = 0; step < size_; ++step) {
      const Signature part = context_.SignatureOf(PeerAt(step));
      PARDEV_RETURN_IF_ERROR(Fetch(part.first_row * call_.row_bytes,
                                   buffers_[PeerAt(step)].input,
                                   part.rows() * call_.row_bytes));
    }
    return absl::OkStatus();
  }

  absl::Status TradeBlocks() const {
    for (int step = 0; step < size_; ++step) {
      PARDEV_RETURN_IF_ERROR(TradeWith(PeerAt(step)));
    }
    return absl::OkStatus();
  }

  // If either rank works in place, each swaps half of the two blocks.
  absl::Status TradeWith(int peer) const {
    const Buffers& theirs = buffers_[peer];
    const size_t block = call_.bytes / size_;
    if (peer == rank_ || !(theirs.in_place() || buffers_[rank_].in_place())) {
      return Fetch(peer * block, theirs.input + (rank_ * block), block);
    }
    const ByteRange half =
        SplitOnLines(block, kLineBytes, rank_ < peer ? 0 : 1, 2);
    const size_t here = (peer * block) + half.begin;
    const size_t there = (rank_ * block) + half.begin;
    return EnqueueExchange(stream_, {theirs.input + there, call_.output + here},
                           {call_.input + here, theirs.output + there},
                           half.size);
  }

  Stream& stream_;
  const Call& call_;
  const CallContext& context_;
  int rank_;
  int size_;
  absl::InlinedVector<Buffers, 8> buffers_;
};

}  // namespace

absl::Status EnqueueShare(Stream& stream, const Call& call,
                          const CallContext& context, Backend& backend) {
  const Share share(stream, call, context);
  backend.set_algorithm(share.algorithm());
  return share.Enqueue();
}

}  // namespace pardev::internal::cuda
