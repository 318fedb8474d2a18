#include "collectives/shared_memory/shared_memory_backend.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>

#include "absl/container/fixed_array.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "collectives/backend.h"
#include "collectives/blocks.h"
#include "collectives/byte_range.h"
#include "collectives/call.h"
#include "collectives/rendezvous.h"
#include "collectives/shared_memory/reduce_kernel.h"
#include "device_thread/notifier.h"
#include "device_thread/prefetch.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"

namespace pardev::internal {
namespace {

// With data in the payloads, every rank reads every input. Past this many bytes
// in all, that costs more than a second wait.
constexpr size_t kMaxBytesInAllPayloads = 16 << 10;

// Outputs this large in all would only push each other out of the cache.
constexpr size_t kBypassCacheBytes = 32 << 20;

constexpr size_t kSwapBlockBytes = 8 << 10;

// Splits on cache lines, so that no two ranks write to one.
ByteRange ShareOf(size_t bytes, int index, int parts) {
  return SplitOnLines(bytes, kCacheAlignment, index, parts);
}

class alignas(kCacheAlignment) SharedMemoryBackend final
    : public Backend,
      public LocalTransfers {
 public:
  explicit SharedMemoryBackend(int size)
      : max_payload_bytes_(
            std::min(Rendezvous::kPayloadBytes, kMaxBytesInAllPayloads / size)),
        inputs_(size),
        outputs_(size) {}

  absl::string_view name() const override { return "shared_memory"; }

  absl::Status Prepare(const Call& call, std::byte* payload) override {
    if (!FitsPayload(call)) {
      Buffers::Post(call, payload);
    } else if (call.input != nullptr) {
      std::memcpy(payload, call.input, call.bytes);
    }
    return absl::OkStatus();
  }

  absl::Status Move(const Call& call, CallContext& context) override {
    if (FitsPayload(call)) {
      set_algorithm("one_shot");
      Pull(call, context, /*from_payloads=*/true);
      return absl::OkStatus();
    }
    if (call.kind == CallKind::kAllReduce || call.kind == CallKind::kReduce) {
      set_algorithm("slices");
      ReduceShare(call, context);
    } else if (call.kind == CallKind::kBroadcast) {
      set_algorithm("slices");
      BroadcastShare(call, context);
    } else if (call.kind == CallKind::kAllToAll) {
      set_algorithm("swap");
      SwapBlocks(call, context);
    } else {
      set_algorithm("pull");
      Pull(call, context, /*from_payloads=*/false);
    }
    context.Barrier();
    return absl::OkStatus();
  }

  LocalTransfers* local_transfers() override { return this; }
  bool moves_every_kind() const override { return true; }

  absl::Status Receive(const Call& send, const Call& receive) override {
    set_algorithm("pull");
    CopyBytes(receive.output, send.input, receive.bytes);
    return absl::OkStatus();
  }

 private:
  // The same on all ranks that agree on the call.
  bool FitsPayload(const Call& call) const {
    if (!MovesData(call)) return true;
    const size_t bytes =
        Gathers(call.kind) ? call.total_rows * call.row_bytes : call.bytes;
    return bytes <= max_payload_bytes_ &&
           call.kind != CallKind::kAllToAllUneven;
  }

  // Computes this rank's own output from everyone's input.
  void Pull(const Call& call, const CallContext& context, bool from_payloads) {
    if (call.output == nullptr) return;
    const int size = context.size();
    for (int rank = 0; rank < size; ++rank) {
      if (rank == context.rank()) {
        inputs_[rank] = call.input;
      } else if (from_payloads) {
        inputs_[rank] = context.PayloadOf(rank);
        if (Reduces(call.kind)) PrefetchForRead(inputs_[rank], call.bytes);
      } else {
        inputs_[rank] = context.BuffersOf(rank).input;
      }
    }
    ComputeOutput(call, context, context.rank(), absl::MakeSpan(inputs_),
                  call.output, BypassesCache(call, /*outputs=*/1));
  }

  static bool BypassesCache(const Call& call, size_t outputs) {
    return call.input != call.output &&
           call.bytes * outputs >= kBypassCacheBytes;
  }

  // Reduces this rank's share of the elements, for every rank with an output.
  void ReduceShare(const Call& call, const CallContext& context) {
    const ByteRange share = ShareOf(call.bytes, context.rank(), context.size());
    if (share.size == 0) return;
    size_t outputs = 0;
    for (int rank = 0; rank < context.size(); ++rank) {
      const Buffers buffers = rank == context.rank()
                                  ? Buffers{call.input, call.output}
                                  : context.BuffersOf(rank);
      inputs_[rank] = buffers.input + share.begin;
      if (buffers.output != nullptr) {
        outputs_[outputs++] = buffers.output + share.begin;
      }
    }
    ReduceElements({.dtype = call.dtype,
                    .reduction = call.reduction,
                    .inputs = inputs_,
                    .outputs = {outputs_.data(), outputs},
                    .count = share.size / ElementSize(call.dtype),
                    .bypass_cache = BypassesCache(call, outputs)});
  }

  static void BroadcastShare(const Call& call, const CallContext& context) {
    const ByteRange share = ShareOf(call.bytes, context.rank(), context.size());
    const std::byte* source = context.BuffersOf(call.peer).input + share.begin;
    for (int rank = 0; rank < context.size(); ++rank) {
      CopyBytes(context.BuffersOf(rank).output + share.begin, source,
                share.size);
    }
  }

  // Each of two ranks exchanges half of the two blocks between them, in both
  // directions, which is safe whether or not either works in place.
  static void SwapBlocks(const Call& call, const CallContext& context) {
    const int rank = context.rank();
    const size_t block = call.bytes / context.size();
    CopyBytes(call.output + (rank * block), call.input + (rank * block), block);
    std::byte held[kSwapBlockBytes];
    for (int peer = 0; peer < context.size(); ++peer) {
      if (peer == rank) continue;
      const Buffers theirs = context.BuffersOf(peer);
      const ByteRange half = ShareOf(block, rank < peer ? 0 : 1, 2);
      for (size_t done = 0; done < half.size; done += kSwapBlockBytes) {
        const size_t bytes = std::min(kSwapBlockBytes, half.size - done);
        const size_t here = (peer * block) + half.begin + done;
        const size_t there = (rank * block) + half.begin + done;
        const std::byte* outgoing = call.input + here;
        if (call.input == call.output) {
          std::memcpy(held, outgoing, bytes);
          outgoing = held;
        }
        CopyBytes(call.output + here, theirs.input + there, bytes);
        CopyBytes(theirs.output + there, outgoing, bytes);
      }
    }
  }

  size_t max_payload_bytes_;
  // Scratch, so that nothing is allocated once peers depend on this rank.
  absl::FixedArray<const std::byte*, 8> inputs_;
  absl::FixedArray<std::byte*, 8> outputs_;
};

}  // namespace

std::unique_ptr<Backend> CreateSharedMemoryBackend(int size) {
  return std::make_unique<SharedMemoryBackend>(size);
}

}  // namespace pardev::internal
