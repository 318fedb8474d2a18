#include "collectives/local_processes/staged_backend.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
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

// What one process reduces, or gives one rank, between two barriers.
constexpr size_t kSliceBytes = 128 << 10;
constexpr size_t kBlockBytes = 64 << 10;
// A copy this large would only push itself out of the cache.
constexpr size_t kBypassCacheBytes = 8 << 20;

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
        inputs_(rank == 0 || max_inline_bytes_ != 0 ? members_.ranks() : 0),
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

    return end;
  }

  absl::Status Move(const Call& call, CallContext& context) override {
    if (!MovesData(call)) {
      set_algorithm("none");
      return absl::OkStatus();
    }
    if (IsInline(call)) {
      set_algorithm("with_the_vote");
      ComputeFromVotes(call, context);
      return absl::OkStatus();
    }
    const bool in_slices = Reduces(call.kind) && !SplitsInput(call.kind);
    set_algorithm(in_slices ? "two_shot" : "one_shot");
    return context.RunOnLeader([&] {
      for (int rank = 0; rank < context.size(); ++rank)
        buffers_[rank] = context.BuffersOf(rank);
      return in_slices ? ReduceInSlices(call) : Exchange(call, context);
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

  // A rank, which is number `index` of its process.
  struct Place {
    int rank;
    int process;
    int index;
  };

  template <typename Visit>
  void ForEachRank(Visit visit) const {
    for (int process = 0, rank = 0; process < members_.processes(); ++process) {
      for (int index = 0; index < members_.RanksOf(process); ++index)
        visit(Place{rank++, process, index});
    }
  }

  // In place, the output has just been read.
  static bool BypassesCache(const Call& call, const Buffers& buffers) {
    return LargestInput(call) >= kBypassCacheBytes && !buffers.in_place();
  }

  // Copies `source` to `part` of the output.
  static void Deliver(const Call& call, const Buffers& buffers, ByteRange part,
                      const std::byte* source) {
    std::byte* const target = buffers.output + part.begin;
    if (target == source) return;
    // Of one input, this is a copy.
    ReduceElements({DType::kUint8,
                    Reduction::kSum,
                    {&source, 1},
                    {&target, 1},
                    part.size,
                    BypassesCache(call, buffers)});
  }

  void Reduce(const Call& call, size_t outputs, size_t bytes) {
    ReduceElements({.dtype = call.dtype,
                    .reduction = call.reduction,
                    .inputs = inputs_,
                    .outputs = {outputs_.data(), outputs},
                    .count = bytes / ElementSize(call.dtype)});
  }

  // Each rank does this for itself. The votes stay until all have come to the
  // next call.
  void ComputeFromVotes(const Call& call, const CallContext& context) {
    const size_t stride = LargestInput(call);
    const std::byte** input = inputs_.data();
    for (int process = 0; process < members_.processes(); ++process) {
      const std::byte* payload = coordinator_.InlinePayloadOf(process);
      for (int i = members_.RanksOf(process); i > 0; --i, payload += stride)
        *input++ = payload;
    }
    ComputeOutput(call, context, members_.first_rank() + context.rank(),
                  absl::MakeSpan(inputs_), call.output);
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

  struct Piece {
    uint64_t number;
    size_t done;  // Of each block, in earlier pieces.
    size_t step;  // The size of a lane.
    bool in_pairs = false;
  };

  // A lane carries the next stretch of a block. Where all read the same block,
  // each rank has one in its process's slot. Otherwise each pair of ranks has
  // two, which they swap after every piece, so that each writes to the memory
  // that it has just read.
  absl::Status Exchange(const Call& call, const CallContext& context) {
    const bool in_pairs = SplitsInput(call.kind) || members_.ranks() == 2;
    const size_t lanes =
        members_.most_local_ranks() * (in_pairs ? members_.ranks() : 1);
    const size_t longest = LongestBlock(call, context);
    const size_t step =
        std::min({std::bit_floor(staging_.slot_bytes() / lanes), kBlockBytes,
                  std::bit_ceil(std::max(longest, kCacheAlignment))});
    for (size_t done = 0; done < longest; done += step) {
      const Piece piece = {staging_.BeginPiece(), done, step, in_pairs};
      for (int local = 0; local < context.size(); ++local)
        Give(call, context, piece, local);
      PARDEV_RETURN_IF_ERROR(staging_.Barrier(coordinator_));
      for (int local = 0; local < context.size(); ++local)
        Take(call, context, piece, local);
    }
    return absl::OkStatus();
  }

  // Of the rank that is number `index` of `process`.
  std::byte* Lane(const Piece& piece, int process, int index) const {
    return staging_.Slot(process, piece.number) + (index * piece.step);
  }

  std::byte* LaneBetween(const Piece& piece, Place from, Place to) const {
    if (!piece.in_pairs) return Lane(piece, from.process, from.index);
    if (piece.number % 2 == 1) std::swap(from, to);
    return staging_.SpareSlot(from.process) +
           (((from.index * members_.ranks()) + to.rank) * piece.step);
  }

  Place PlaceOf(int local) const {
    return {members_.first_rank() + local, members_.index(), local};
  }

  // Of the input of `from`.
  static ByteRange PartBetween(const Call& call, const CallContext& context,
                               const Piece& piece, int from, int to) {
    return Gets(call, to) ? Stretch(InputBlock(call, context, from, to),
                                    piece.done, piece.step)
                          : ByteRange{0, 0};
  }

  void Give(const Call& call, const CallContext& context, const Piece& piece,
            int local) {
    const Place from = PlaceOf(local);
    const auto give = [&](Place to, ByteRange part) {
      if (part.size != 0)
        std::memcpy(LaneBetween(piece, from, to),
                    buffers_[local].input + part.begin, part.size);
    };
    if (!piece.in_pairs)
      return give(from, Stretch(InputBlock(call, context, from.rank, 0),
                                piece.done, piece.step));
    ForEachRank([&](Place to) {
      if (to.rank != from.rank)
        give(to, PartBetween(call, context, piece, from.rank, to.rank));
    });
  }

  void Take(const Call& call, const CallContext& context, const Piece& piece,
            int local) {
    const Place to = PlaceOf(local);
    const Buffers& own = buffers_[local];
    if (own.output == nullptr) return;

    ByteRange part = {};
    ForEachRank([&](Place from) {
      part = Stretch(OutputBlock(call, context, from.rank, to.rank), piece.done,
                     piece.step);
      if (part.size == 0) return;
      inputs_[from.rank] =
          from.rank == to.rank
              ? own.input + InputBlock(call, context, to.rank, to.rank).begin +
                    piece.done
              : LaneBetween(piece, from, to);
      if (!Reduces(call.kind)) Deliver(call, own, part, inputs_[from.rank]);
    });
    if (Reduces(call.kind) && part.size != 0) {
      outputs_[0] = own.output + part.begin;
      Reduce(call, 1, part.size);
    }
    if (!piece.in_pairs) return;
    const Piece next = {.done = piece.done + piece.step, .step = piece.step};
    ForEachRank([&](Place from) {
      if (from.rank == to.rank ||
          PartBetween(call, context, next, to.rank, from.rank).size != 0)
        return;
      ReleaseLines(LaneBetween(piece, from, to),
                   PartBetween(call, context, piece, from.rank, to.rank).size);
    });
  }

  // A slot has a stretch of each local rank's input, but for the slice that
  // this process reduces. The result replaces that slice in the next process's
  // slot, which it has just read.
  absl::Status ReduceInSlices(const Call& call) {
    const size_t step = std::min(
        std::bit_floor(staging_.slot_bytes() / members_.most_local_ranks()),
        kSliceBytes * members_.processes());
    const auto piece_at = [&](size_t done) {
      return Piece{staging_.BeginPiece(), done, step};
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
    return Lane(piece, process + 1 == members_.processes() ? 0 : process + 1,
                0);
  }

  void StageSlices(const Call& call, const Piece& piece) {
    const ByteRange own = SliceOf(call, piece, members_.index());
    const size_t after = own.begin + own.size;
    const size_t size = std::min(piece.step, call.bytes - piece.done);
    for (int local = 0; local < members_.local_ranks(); ++local) {
      std::byte* const lane = Lane(piece, members_.index(), local);
      const std::byte* const input = buffers_[local].input + piece.done;
      CopyBytes(lane, input, own.begin);
      CopyBytes(lane + after, input + after, size - after);
    }
  }

  void ReduceSlice(const Call& call, const Piece& piece) {
    const ByteRange slice = SliceOf(call, piece, members_.index());
    if (slice.size == 0) return;
    ForEachRank([&](Place from) {
      inputs_[from.rank] = (from.process == members_.index()
                                ? buffers_[from.index].input + piece.done
                                : Lane(piece, from.process, from.index)) +
                           slice.begin;
    });

    // First, since the kernel aligns its stores to that output.
    std::byte* const result = ResultOf(piece, members_.index()) + slice.begin;
    outputs_[0] = result;
    size_t outputs = 1;
    for (const Buffers& buffers : buffers_) {
      if (buffers.output == nullptr || BypassesCache(call, buffers)) continue;
      outputs_[outputs++] = buffers.output + piece.done + slice.begin;
    }
    Reduce(call, outputs, slice.size);
    for (const Buffers& buffers : buffers_) {
      if (buffers.output == nullptr || !BypassesCache(call, buffers)) continue;
      Deliver(call, buffers, {piece.done + slice.begin, slice.size}, result);
    }
    ForEachRank([&](Place from) {
      std::byte* const input =
          Lane(piece, from.process, from.index) + slice.begin;
      if (from.process != members_.index() && input != result)
        ReleaseLines(input, slice.size);
    });
  }

  void CollectSlices(const Call& call, const Piece& piece) {
    for (int process = 0; process < members_.processes(); ++process) {
      if (process == members_.index()) continue;
      const ByteRange slice = SliceOf(call, piece, process);
      for (const Buffers& buffers : buffers_) {
        if (buffers.output == nullptr) continue;
        Deliver(call, buffers, {piece.done + slice.begin, slice.size},
                ResultOf(piece, process) + slice.begin);
      }
    }
  }

  distributed::Coordinator&
      coordinator_;  // The group, which outlives this, owns it.
  const distributed::Membership& members_;
  Staging& staging_;
  const size_t max_inline_bytes_;
  // Scratch, so that nothing is allocated once peers depend on this rank.
  std::vector<Buffers> buffers_;
  std::vector<const std::byte*> inputs_;
  std::vector<std::byte*> outputs_;
};

}  // namespace

std::unique_ptr<Backend> CreateStagedBackend(
    distributed::Coordinator& coordinator, Staging& staging, int rank) {
  return std::make_unique<StagedBackend>(coordinator, staging, rank);
}

}  // namespace pardev::internal::local
