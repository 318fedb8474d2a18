#include "collectives/mpi/mpi_backend.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "collectives/backend.h"
#include "collectives/call.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/distributed/membership.h"
#include "collectives/local_group.h"
#include "collectives/mpi/data_channel.h"
#include "collectives/mpi/reducer.h"
#include "device_thread/notifier.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::mpi {
namespace {

class alignas(kCacheAlignment) MpiBackend final : public Backend {
 public:
  MpiBackend(Coordinator& coordinator, int rank)
      : coordinator_(coordinator),
        membership_(coordinator.membership()),

        channel_(coordinator),
        reducer_(coordinator, channel_, membership_.deterministic()) {
    if (rank != 0) return;
    buffers_.inputs.resize(membership_.local_ranks());
    buffers_.outputs.resize(membership_.local_ranks());
  }

  absl::string_view name() const override {
    return BackendName(BackendKind::kMpi);
  }

  absl::Status Prepare(const Call& call, std::byte* payload) override {
    Buffers::Post(call, payload);
    return absl::OkStatus();
  }

  size_t WriteInlinePayload(const Call& call, const CallContext& context,
                            std::byte* room) override {
    if (!Reduces(call.kind) || call.bytes == 0 || !reducer_.IsInline(call)) {
      return 0;
    }
    for (int rank = 0; rank < context.size(); ++rank) {
      std::memcpy(room + (rank * call.bytes), context.BuffersOf(rank).input,
                  call.bytes);
    }
    return context.size() * call.bytes;
  }

  absl::Status Move(const Call& call, CallContext& context) override {
    if (!MovesData(call)) {
      set_algorithm("none");
      return absl::OkStatus();
    }
    set_algorithm(Reduces(call.kind) ? reducer_.Plan(call) : "mpi_native");
    const auto move = [&] {
      for (int rank = 0; rank < context.size(); ++rank) {
        const Buffers payload = context.BuffersOf(rank);
        buffers_.inputs[rank] = payload.input;
        buffers_.outputs[rank] = payload.output;
      }
      if (Reduces(call.kind)) return reducer_.Run(buffers_);
      if (call.kind == CallKind::kBroadcast) return Broadcast(call);
      if (call.kind == CallKind::kAllToAll) return AllToAll(call);
      return AllGather(call, context);
    };
    return context.RunOnLeader(
        [&] { return coordinator_.RenewChannelOnException(move); });
  }

  LocalTransfers* local_transfers() override { return nullptr; }

  absl::Status BeginTransfer(const Call* /*send*/,
                             const Call* /*receive*/) override {
    set_algorithm("mpi_native");
    return absl::OkStatus();
  }

 private:
  absl::Status Broadcast(const Call& call) {
    const int root = membership_.ProcessOf(call.peer);
    const std::byte* source =
        root == membership_.index()
            ? buffers_.inputs[call.peer - membership_.first_rank()]
            : nullptr;
    const size_t piece = PieceBytes(membership_);
    for (size_t done = 0; done < call.bytes; done += piece) {
      const size_t bytes = std::min(piece, call.bytes - done);
      channel_.out().Lay(membership_.processes(), [&](int process) {
        return process == root ? bytes : 0;
      });
      std::byte* staged = channel_.out()[root];
      if (source != nullptr) std::memcpy(staged, source + done, bytes);
      PARDEV_RETURN_IF_ERROR(channel_.Broadcast(root));
      for (std::byte* output : buffers_.outputs) {
        if (output != source) std::memcpy(output + done, staged, bytes);
      }
    }
    return absl::OkStatus();
  }

  // Each process's rows lie together in the output, so its ranks first put them
  // in one output, from which they go out piece by piece.
  absl::Status AllGather(const Call& call, const CallContext& context) {
    const auto bytes_of = [&](int first_rank, int ranks) -> Shard {
      const int64_t begin = context.RowsOf(first_rank).begin;
      const Shard last = context.RowsOf(first_rank + ranks - 1);
      const auto row = static_cast<int64_t>(call.row_bytes);
      return {begin * row, (last.begin + last.size - begin) * row};
    };
    for (int rank = 0; rank < context.size(); ++rank) {
      const Shard part = bytes_of(membership_.first_rank() + rank, 1);
      for (std::byte* output : buffers_.outputs) {
        if (part.size == 0 || output + part.begin == buffers_.inputs[rank]) {
          continue;
        }
        std::memcpy(output + part.begin, buffers_.inputs[rank], part.size);
      }
    }

    const int processes = membership_.processes();
    const auto step = static_cast<int64_t>(PieceBytes(membership_) / processes);
    Parts& parts = channel_.out();
    for (int64_t done = 0;; done += step) {
      const auto slice_of = [&](int process) -> Shard {
        const Shard all = bytes_of(membership_.FirstRankOf(process),
                                   membership_.RanksOf(process));
        const int64_t skipped = std::min(done, all.size);
        return {all.begin + skipped, std::min(step, all.size - skipped)};
      };
      parts.Lay(processes, [&](int process) { return slice_of(process).size; });
      if (parts[processes] == parts[0]) return absl::OkStatus();
      const Shard own = slice_of(membership_.index());
      std::memcpy(parts[membership_.index()], buffers_.outputs[0] + own.begin,
                  own.size);
      PARDEV_RETURN_IF_ERROR(channel_.AllGather());
      for (int process = 0; process < processes; ++process) {
        if (process == membership_.index()) continue;
        const Shard slice = slice_of(process);
        for (std::byte* output : buffers_.outputs) {
          std::memcpy(output + slice.begin, parts[process], slice.size);
        }
      }
    }
  }

  // A piece has the same stretch of every block, ordered by the receiving rank
  // and then by the sending one.
  absl::Status AllToAll(const Call& call) {
    const size_t block = call.bytes / membership_.ranks();
    const size_t step = std::max<size_t>(1, PieceBytes(membership_) /
                                                membership_.most_local_ranks() /
                                                membership_.ranks());
    for (size_t done = 0; done < block; done += step) {
      const size_t bytes = std::min(step, block - done);
      const auto bytes_of = [&](int process) {
        return bytes * membership_.local_ranks() * membership_.RanksOf(process);
      };
      channel_.out().Lay(membership_.processes(), bytes_of);
      channel_.in().Lay(membership_.processes(), bytes_of);
      std::byte* to = channel_.out()[0];
      for (int rank = 0; rank < membership_.ranks(); ++rank) {
        for (const std::byte* input : buffers_.inputs) {
          std::memcpy(to, input + (rank * block) + done, bytes);
          to += bytes;
        }
      }
      PARDEV_RETURN_IF_ERROR(channel_.AllToAll());
      for (int process = 0; process < membership_.processes(); ++process) {
        const std::byte* from = process == membership_.index()
                                    ? channel_.out()[process]
                                    : channel_.in()[process];
        for (std::byte* output : buffers_.outputs) {
          for (int i = 0; i < membership_.RanksOf(process);
               ++i, from += bytes) {
            const size_t sender = membership_.FirstRankOf(process) + i;
            std::memcpy(output + (sender * block) + done, from, bytes);
          }
        }
      }
    }
    return absl::OkStatus();
  }

  Coordinator& coordinator_;  // The group, which outlives this, owns it.
  const Membership& membership_;

  DataChannel channel_;
  Reducer reducer_;
  LocalBuffers buffers_;  // Only the first rank's are used.
};

}  // namespace

std::unique_ptr<Backend> CreateMpiBackend(Coordinator& coordinator, int rank) {
  return std::make_unique<MpiBackend>(coordinator, rank);
}

}  // namespace pardev::internal::mpi
