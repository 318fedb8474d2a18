#include "collectives/local_processes/staged_backend.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "collectives/blocks.h"
#include "collectives/byte_range.h"
#include "collectives/call.h"
#include "collectives/distributed/membership.h"
#include "collectives/distributed/message.h"
#include "collectives/shared_memory/reduce_kernel.h"
#include "device_thread/notifier.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/collectives/dtype.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::local {

namespace {

size_t Tune(const char* name, size_t value) {
  const char* text = std::getenv(name);
  return text ? std::atol(text) : value;
}  // TUNE
// What one process reduces, or gives one rank, between two barriers.
const size_t kSliceBytes = Tune("SLICE", 64 << 10);
const size_t kBlockBytes = Tune("BLOCK", 64 << 10);
// Up to so many bytes in all inputs, a barrier costs more than reading them
// all.
const size_t kMaxOneShotBytes = Tune("ONESHOT", 32 << 10);

// The part of `range` from `done` on, up to `step` bytes.
ByteRange Stretch(ByteRange range, size_t done, size_t step) {
  const size_t skipped = std::min(done, range.size);
  return {range.begin + skipped, std::min(step, range.size - skipped)};
}

class alignas(kCacheAlignment) StagedBackend final : public Backend {
 public:
  StagedBackend(distributed::Coordinator& coordinator, Staging& staging,
                int rank)
      : coordinator_(coordinator),
        members_(coordinator.membership()),
        staging_(staging),
        max_inline_bytes_(members_.processes() <= distributed::kRadix
                              ? distributed::kInlinePayloadBytes /
                                    members_.most_local_ranks()
                              : 0),
        buffers_(rank == 0 ? members_.local_ranks() : 0),
        inputs_(rank == 0 ? members_.ranks() : 0),
        outputs_(buffers_.size() + 1) {}

  absl::string_view name() const override {
    return BackendName(BackendKind::kSharedMemory);
  }
  bool moves_every_kind() const override { return true; }
  LocalTransfers* local_transfers() override { return nullptr; }

  absl::Status Prepare(const Call& call, std::byte* payload) override {
    Buffers::Post(call, payload);
    return absl::OkStatus();
  }

  absl::Status BeginTransfer(const Call* /*send*/,
                             const Call* /*receive*/) override {
    set_algorithm("staged");
    return absl::OkStatus();
  }

  size_t WriteInlinePayload(const Call& call, const CallContext& context,
                            std::byte* room) override {
    if (!MovesData(call) || !IsInline(call)) return 0;
    const size_t stride = LargestInput(call);
    size_t end = 0;
    for (int rank = 0; rank < context.size(); ++rank) {
      const std::byte* const input =
          rank == 0 ? call.input : context.BuffersOf(rank).input;
      if (input == nullptr) continue;
      // Nobody has compared the rows of a gather yet.
      const size_t bytes =
          Gathers(call.kind)
              ? std::min(stride,
                         context.SignatureOf(rank).rows() * call.row_bytes)
              : stride;
      std::memcpy(room + (rank * stride), input, bytes);
      end = (rank * stride) + bytes;
    }
    if (context.size() > 1) std::memcpy(own_payload_, room, end);
    return end;
  }

  absl::Status Move(const Call& call, CallContext& context) override {
    if (!MovesData(call)) {
      set_algorithm("none");
      return absl::OkStatus();
    }
    const bool is_inline = IsInline(call);
    const bool in_slices = Reduces(call.kind) && !SplitsInput(call.kind) &&
                           call.bytes * members_.ranks() > kMaxOneShotBytes;
    set_algorithm(is_inline   ? "with_the_vote"
                  : in_slices ? "two_shot"
                              : "one_shot");
    return context.RunOnLeader([&] {
      buffers_[0] = {call.input, call.output};
      for (int rank = 1; rank < context.size(); ++rank)
        buffers_[rank] = context.BuffersOf(rank);
      if (!is_inline)
        return in_slices ? ReduceInSlices(call) : Exchange(call, context);
      ComputeFromVotes(call, context);
      return absl::OkStatus();
    });
  }

 private:
  // These two are the same in all processes that agree on the call.
  static size_t LargestInput(const Call& call) {
    return Gathers(call.kind) ? call.total_rows * call.row_bytes : call.bytes;
  }
  bool IsInline(const Call& call) const {
    return LargestInput(call) <= max_inline_bytes_ &&
           call.kind != CallKind::kAllToAllUneven;
  }

  // Calls `visit(rank, process, index)` for every rank, which is number `index`
  // of its process.
  template <typename Visit>
  void ForEachRank(Visit visit) const {
    for (int process = 0, rank = 0; process < members_.processes(); ++process) {
      for (int index = 0; index < members_.RanksOf(process); ++index)
        visit(rank++, process, index);
    }
  }

  void Reduce(const Call& call, size_t outputs, size_t bytes) {
    ReduceElements({.dtype = call.dtype,
                    .reduction = call.reduction,
                    .inputs = inputs_,
                    .outputs = {outputs_.data(), outputs},
                    .count = bytes / ElementSize(call.dtype)});
  }

  void ComputeFromVotes(const Call& call, const CallContext& context) {
    const size_t stride = LargestInput(call);
    // Of several ranks, one's output may overwrite an input that the next
    // needs.
    const std::byte* const own = context.size() > 1 ? own_payload_ : call.input;
    for (int local = 0; local < context.size(); ++local) {
      ForEachRank([&](int rank, int process, int index) {
        inputs_[rank] = (process == members_.index()
                             ? own
                             : coordinator_.InlinePayloadOf(process)) +
                        (index * stride);
      });
      ComputeOutput(call, context, members_.first_rank() + local,
                    absl::MakeSpan(inputs_), buffers_[local].output);
    }
  }

  static size_t LongestBlock(const Call& call, const CallContext& context) {
    const int size = context.global_size();
    // Otherwise no rank gets more than the first.
    const int receivers = call.kind == CallKind::kAllToAllUneven ? size : 1;
    size_t longest = 0;
    for (int from = 0; from < size; ++from) {
      for (int to = 0; to < receivers; ++to)
        longest = std::max(longest, InputBlock(call, context, from, to).size);
    }
    return longest;
  }

  // In each piece, a slot has a lane for each local rank; or, if the input is
  // split, one from each local rank to each rank. A lane has the next stretch
  // of its block.
  absl::Status Exchange(const Call& call, const CallContext& context) {
    const size_t lanes_per_rank = SplitsInput(call.kind) ? members_.ranks() : 1;
    const size_t room =
        staging_.slot_bytes() / (lanes_per_rank * members_.most_local_ranks());
    const size_t longest = LongestBlock(call, context);
    const size_t step =
        std::min({std::bit_floor(room), kBlockBytes,
                  std::bit_ceil(std::max(longest, kCacheAlignment))});
    for (size_t done = 0; done < longest; done += step) {
      const Piece piece = {staging_.BeginPiece(), done, step, lanes_per_rank};
      for (int local = 0; local < context.size(); ++local)
        Give(call, context, piece, local);
      PARDEV_RETURN_IF_ERROR(staging_.Barrier(coordinator_));
      for (int local = 0; local < context.size(); ++local)
        Take(call, context, piece, local);
    }
    return absl::OkStatus();
  }

  struct Piece {
    uint64_t number;
    size_t done;  // Of each block, in earlier pieces.
    size_t step;
    size_t lanes_per_rank;
  };

  // From the rank that is number `index` of `process`.
  std::byte* Lane(const Piece& piece, int process, int index, int to) const {
    const size_t lane =
        (index * piece.lanes_per_rank) + (piece.lanes_per_rank > 1 ? to : 0);
    return staging_.Slot(process, piece.number) + (lane * piece.step);
  }

  void Give(const Call& call, const CallContext& context, const Piece& piece,
            int local) {
    const int from = members_.first_rank() + local;
    for (int to = 0; std::cmp_less(to, piece.lanes_per_rank); ++to) {
      if (piece.lanes_per_rank > 1 && to == from) continue;
      const ByteRange part =
          Stretch(InputBlock(call, context, from, to), piece.done, piece.step);
      if (part.size == 0) continue;
      std::memcpy(Lane(piece, members_.index(), local, to),
                  buffers_[local].input + part.begin, part.size);
    }
  }

  void Take(const Call& call, const CallContext& context, const Piece& piece,
            int local) {
    const int to = members_.first_rank() + local;
    const Buffers& own = buffers_[local];
    if (own.output == nullptr) return;
    const bool reduces = Reduces(call.kind);
    ByteRange part = {};
    ForEachRank([&](int from, int process, int index) {
      part =
          Stretch(OutputBlock(call, context, from, to), piece.done, piece.step);
      if (part.size == 0) return;
      inputs_[from] =
          from == to
              ? own.input + InputBlock(call, context, to, to).begin + piece.done
              : Lane(piece, process, index, to);
      if (!reduces)
        CopyBytes(own.output + part.begin, inputs_[from], part.size);
    });
    if (!reduces || part.size == 0) return;
    outputs_[0] = own.output + part.begin;
    Reduce(call, 1, part.size);
  }

  // A slot has a stretch of each local rank's input, but for the slice that
  // this process reduces. The result replaces that slice in the next process's
  // slot, which it has just read.
  absl::Status ReduceInSlices(const Call& call) {
    const size_t step = std::min(
        std::bit_floor(staging_.slot_bytes() / members_.most_local_ranks()),
        kSliceBytes * members_.processes());
    const auto piece_at = [&](size_t done) {
      return Piece{staging_.BeginPiece(), done, step, 1};
    };
    Piece piece = piece_at(0);
    StageSlices(call, piece);
    PARDEV_RETURN_IF_ERROR(staging_.Barrier(coordinator_));
    while (piece.done < call.bytes) {
      ReduceSlice(call, piece);
      Piece next = {.done = piece.done + step};
      if (next.done < call.bytes) StageSlices(call, next = piece_at(next.done));
      PARDEV_RETURN_IF_ERROR(staging_.Barrier(coordinator_));
      CollectSlices(call, piece);
      piece = next;
    }
    return absl::OkStatus();
  }

  // Within the piece.
  ByteRange SliceOf(const Call& call, const Piece& piece, int process) const {
    return SplitOnLines(std::min(piece.step, call.bytes - piece.done),
                        kCacheAlignment, process, members_.processes());
  }

  std::byte* ResultOf(const Piece& piece, int process) const {
    return Lane(piece, process + 1 == members_.processes() ? 0 : process + 1, 0,
                0);
  }

  void StageSlices(const Call& call, const Piece& piece) {
    const ByteRange own = SliceOf(call, piece, members_.index());
    const size_t after = own.begin + own.size;
    const size_t size = std::min(piece.step, call.bytes - piece.done);
    for (int local = 0; local < members_.local_ranks(); ++local) {
      std::byte* const lane = Lane(piece, members_.index(), local, 0);
      const std::byte* const input = buffers_[local].input + piece.done;
      CopyBytes(lane, input, own.begin);
      CopyBytes(lane + after, input + after, size - after);
    }
  }

  void ReduceSlice(const Call& call, const Piece& piece) {
    const ByteRange slice = SliceOf(call, piece, members_.index());
    if (slice.size == 0) return;
    ForEachRank([&](int rank, int process, int index) {
      inputs_[rank] =
          (process == members_.index() ? buffers_[index].input + piece.done
                                       : Lane(piece, process, index, 0)) +
          slice.begin;
    });
    size_t outputs = 0;
    for (const Buffers& buffers : buffers_) {
      if (buffers.output != nullptr)
        outputs_[outputs++] = buffers.output + piece.done + slice.begin;
    }
    if (call.kind == CallKind::kAllReduce || outputs == 0) {
      outputs_[outputs++] = ResultOf(piece, members_.index()) + slice.begin;
    }
    Reduce(call, outputs, slice.size);
  }

  void CollectSlices(const Call& call, const Piece& piece) {
    for (int process = 0; process < members_.processes(); ++process) {
      if (process == members_.index()) continue;
      const ByteRange slice = SliceOf(call, piece, process);
      for (const Buffers& buffers : buffers_) {
        if (buffers.output == nullptr) continue;
        CopyBytes(buffers.output + piece.done + slice.begin,
                  ResultOf(piece, process) + slice.begin, slice.size);
      }
    }
  }

  distributed::Coordinator&
      coordinator_;  // The group, which outlives this, owns it.
  const distributed::Membership& members_;
  Staging& staging_;
  const size_t max_inline_bytes_;
  // Only the first rank's are used. Nothing is allocated once peers depend on
  // it.
  std::vector<Buffers> buffers_;
  std::vector<const std::byte*> inputs_;
  std::vector<std::byte*> outputs_;
  alignas(kCacheAlignment) std::byte
      own_payload_[distributed::kInlinePayloadBytes];
};

}  // namespace

std::unique_ptr<Backend> CreateStagedBackend(
    distributed::Coordinator& coordinator, Staging& staging, int rank) {
  return std::make_unique<StagedBackend>(coordinator, staging, rank);
}

}  // namespace pardev::internal::local
