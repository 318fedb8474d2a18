#include "collectives/nccl/op_builder.h"

#include <algorithm>
#include <array>
#include <cstddef>

#include "absl/status/status.h"
#include "collectives/backend.h"
#include "collectives/byte_range.h"
#include "collectives/call.h"
#include "collectives/cuda/reduce.h"
#include "collectives/nccl/divide.h"
#include "collectives/nccl/nccl_factory.h"
#include "collectives/nccl/operation.h"
#include "gpu/buffer.h"
#include "gpu/stream.h"
#include "gpu/transfer.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::nccl {
namespace {

// Shares and slots start on multiples of this, to keep their alignment.
constexpr size_t kLineBytes = 256;

constexpr size_t Lines(size_t bytes) {
  return (bytes + kLineBytes - 1) / kLineBytes;
}

}  // namespace

OpBuilder::OpBuilder(int rank, int size, NcclArithmetic arithmetic)
    : rank_(rank),
      size_(size),
      arithmetic_(arithmetic),
      ranges_(size),
      inputs_(size) {
  operations_.reserve(2 * size);
}

// The bytes of a reduction that `rank` computes. Rank 0's are the most.
ByteRange OpBuilder::ShareOf(const Call& call, int rank) const {
  if (call.kind == CallKind::kReduceScatter) {
    const Shard rows = ShardOf(call.rows(), rank, size_);
    return {rows.begin * call.row_bytes, rows.size * call.row_bytes};
  }
  return SplitOnLines(call.bytes, kLineBytes, rank, size_);
}

ByteRange OpBuilder::PieceOf(const Call& call, int rank, size_t piece) const {
  const ByteRange share = ShareOf(call, rank);
  const size_t skipped = std::min(piece * slot_bytes_, share.size);
  return {share.begin + skipped, std::min(slot_bytes_, share.size - skipped)};
}

std::byte* OpBuilder::ResultOf(const Call& call, size_t piece) const {
  const ByteRange mine = PieceOf(call, rank_, piece);
  if (call.output == nullptr || mine.size == 0) return Slot(rank_, piece);
  return call.output + (call.kind == CallKind::kReduceScatter
                            ? piece * slot_bytes_
                            : mine.begin);
}

absl::Status OpBuilder::Prepare(const Call& call, cuda::Stream& stream) {
  stream_ = &stream;
  size_t scratch_bytes = 0;
  algorithm_ = "nccl_native";
  if (Reduces(call.kind)) {
    native_ =
        FindNativeReduction(call.dtype, call.reduction, arithmetic_, size_);
    if (!native_) {
      algorithm_ = "nccl_rank_order";
      const size_t longest = ShareOf(call, 0).size;
      slot_bytes_ = kLineBytes *
                    std::min(Lines(longest), Lines(piece_bytes.load() / size_));
      pieces_ = (longest + slot_bytes_ - 1) / slot_bytes_;
      scratch_bytes = slot_bytes_ * size_ * std::min<size_t>(pieces_, 2);
      if (pieces_ > 1 && side_stream_ == nullptr) {
        PARDEV_ASSIGN_OR_RETURN(side_stream_,
                                cuda::Stream::Create(stream.ordinal()));
      }
    }
  } else if (call.kind == CallKind::kAllToAll && call.input == call.output) {
    scratch_bytes = call.bytes;  // NCCL cannot exchange in place.
  }
  if (scratch_bytes != 0) {
    PARDEV_ASSIGN_OR_RETURN(scratch_,
                            cuda::Buffer::Allocate(stream, scratch_bytes));
  }
  return absl::OkStatus();
}

absl::Status OpBuilder::Move(const Call& call, const CallContext& context,
                             Launch launch) {
  launch_ = &launch;
  absl::Status status = Dispatch(call, context);
  scratch_ = {};
  return status;
}

absl::Status OpBuilder::Dispatch(const Call& call, const CallContext& context) {
  if (Reduces(call.kind)) {
    return native_ ? ReduceNatively(call, *native_) : ReduceInPieces(call);
  }
  if (call.kind == CallKind::kAllToAll) return AllToAll(call);
  if (call.kind == CallKind::kBroadcast) {
    Add({call.kind, rank_ == call.peer ? call.input : call.output, call.output,
         call.bytes, call.peer});
    return Flush();
  }
  for (int rank = 0; rank < size_; ++rank) {
    const Shard rows = context.RowsOf(rank);
    ranges_[rank] = {rows.begin * call.row_bytes, rows.size * call.row_bytes};
  }
  PARDEV_RETURN_IF_ERROR(Gather(call.input, call.output));
  return Flush();
}

absl::Status OpBuilder::ReduceNatively(const Call& call,
                                       const NativeReduction& native) {
  const size_t element = ElementSize(call.dtype);
  const bool scatters = call.kind == CallKind::kReduceScatter;
  const size_t count =
      (scatters ? ShareOf(call, rank_).size : call.bytes) / element;
  if (scatters && call.rows() % size_ != 0) {
    for (int root = 0; root < size_; ++root) {
      const ByteRange share = ShareOf(call, root);
      Add({CallKind::kReduce, call.input + share.begin,
           root == rank_ ? call.output : nullptr, share.size / element, root,
           native.type, native.reduction});
    }
  } else {
    Add({call.kind, call.input, call.output, count, call.peer, native.type,
         native.reduction});
  }
  PARDEV_RETURN_IF_ERROR(Flush());
  if (!native.then_divide || call.output == nullptr) return absl::OkStatus();
  return EnqueueDivide(*stream_, call.dtype, call.output, count, size_);
}

// Each rank collects everyone's values for a piece of its share, reduces them,
// and hands the result on. While the side stream reduces one piece, a group of
// NCCL's hands on the one before and collects the one after. No byte of an
// input is overwritten before it is read.
absl::Status OpBuilder::ReduceInPieces(const Call& call) {
  if (pieces_ == 1) {
    Collect(call, 0);
    PARDEV_RETURN_IF_ERROR(Flush());
    PARDEV_RETURN_IF_ERROR(Reduce(call, 0, *stream_));
    PARDEV_RETURN_IF_ERROR(Distribute(call, 0));
    return Flush();
  }
  std::array<cuda::Mark, 2> reduced;
  const auto take_step = [&](size_t step) -> absl::Status {
    if (step >= 2) {
      PARDEV_RETURN_IF_ERROR(stream_->WaitFor(*reduced[step % 2]));
      PARDEV_RETURN_IF_ERROR(Distribute(call, step - 2));
    }
    if (step < pieces_) Collect(call, step);
    PARDEV_RETURN_IF_ERROR(Flush());
    if (step >= pieces_) return absl::OkStatus();
    PARDEV_ASSIGN_OR_RETURN(const cuda::Mark collected, stream_->MarkEnd());
    PARDEV_RETURN_IF_ERROR(side_stream_->WaitFor(*collected));
    PARDEV_RETURN_IF_ERROR(Reduce(call, step, *side_stream_));
    PARDEV_ASSIGN_OR_RETURN(reduced[step % 2], side_stream_->MarkEnd());
    return absl::OkStatus();
  };
  absl::Status status;
  for (size_t step = 0; status.ok() && step < pieces_ + 2; ++step) {
    status = take_step(step);
  }
  // The buffers are reused in the order of the caller's stream alone.
  if (!status.ok()) stream_->WaitFor(*side_stream_, /*needed=*/0).IgnoreError();
  return status;
}

void OpBuilder::Collect(const Call& call, size_t piece) {
  const size_t bytes = PieceOf(call, rank_, piece).size;
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    const ByteRange theirs = PieceOf(call, peer, piece);
    Add(Send(call.input + theirs.begin, theirs.size, peer));
    Add(Receive(Slot(peer, piece), bytes, peer));
  }
}

absl::Status OpBuilder::Reduce(const Call& call, size_t piece,
                               cuda::Stream& stream) {
  const ByteRange mine = PieceOf(call, rank_, piece);
  if (mine.size == 0) return absl::OkStatus();
  for (int peer = 0; peer < size_; ++peer) {
    inputs_[peer] = peer == rank_ ? call.input + mine.begin : Slot(peer, piece);
  }
  std::byte* result = ResultOf(call, piece);
  return cuda::EnqueueReduce(stream, {call.dtype,
                                      call.reduction,
                                      inputs_,
                                      {&result, 1},
                                      mine.size / ElementSize(call.dtype)});
}

absl::Status OpBuilder::Distribute(const Call& call, size_t piece) {
  for (int rank = 0; rank < size_; ++rank) {
    ranges_[rank] = PieceOf(call, rank, piece);
  }
  const std::byte* const result = ResultOf(call, piece);
  if (call.kind == CallKind::kAllReduce) return Gather(result, call.output);
  if (call.kind == CallKind::kReduce && rank_ != call.peer) {
    Add(Send(result, ranges_[rank_].size, call.peer));
  } else if (call.kind == CallKind::kReduce) {
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      Add(Receive(call.output + ranges_[peer].begin, ranges_[peer].size, peer));
    }
  }
  return absl::OkStatus();
}

absl::Status OpBuilder::AllToAll(const Call& call) {
  const size_t block = call.bytes / size_;
  const std::byte* input = call.input;
  if (call.input == call.output) {
    input = Slot(0);
    PARDEV_RETURN_IF_ERROR(
        cuda::Copy(*stream_, Slot(0), call.input, call.bytes));
  } else {
    PARDEV_RETURN_IF_ERROR(cuda::Copy(*stream_, call.output + (rank_ * block),
                                      input + (rank_ * block), block));
  }
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    Add(Send(input + (peer * block), block, peer));
    Add(Receive(call.output + (peer * block), block, peer));
  }
  return Flush();
}

absl::Status OpBuilder::Gather(const std::byte* part, std::byte* output) {
  const ByteRange first = ranges_[0];
  bool regular = true;
  for (int rank = 1; rank < size_; ++rank) {
    regular = regular && ranges_[rank].size == first.size &&
              ranges_[rank].begin == first.begin + (rank * first.size);
  }
  if (regular) {
    Add({CallKind::kAllGather, part, output + first.begin, first.size});
    return absl::OkStatus();
  }
  const ByteRange mine = ranges_[rank_];
  if (mine.size != 0 && part != output + mine.begin) {
    PARDEV_RETURN_IF_ERROR(
        cuda::Copy(*stream_, output + mine.begin, part, mine.size));
  }
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    Add(Send(part, mine.size, peer));
    Add(Receive(output + ranges_[peer].begin, ranges_[peer].size, peer));
  }
  return absl::OkStatus();
}

std::byte* OpBuilder::Slot(int rank, size_t piece) const {
  return static_cast<std::byte*>(scratch_.get()) +
         (((piece % 2 * size_) + rank) * slot_bytes_);
}

// Both ends of an empty operation leave it out.
void OpBuilder::Add(const Operation& operation) {
  if (operation.count != 0) operations_.push_back(operation);
}

absl::Status OpBuilder::Flush() {
  absl::Status status = (*launch_)(operations_);
  operations_.clear();
  return status;
}

}  // namespace pardev::internal::nccl
