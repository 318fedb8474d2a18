#include "collectives/mpi/mpi_backend.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "collectives/backend.h"
#include "collectives/call.h"
#include "collectives/group.h"
#include "collectives/mpi/carrier.h"
#include "collectives/mpi/census.h"
#include "collectives/mpi/job.h"
#include "collectives/mpi/job_group.h"
#include "collectives/mpi/reducer.h"
#include "collectives/mpi/transfer.h"
#include "collectives/team.h"
#include "device_thread/errors.h"
#include "device_thread/notifier.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::mpi {
namespace {

struct Note {
  const std::byte* input;
  std::byte* output;
};

class alignas(kCacheAlignment) MpiBackend final : public Backend {
 public:
  MpiBackend(Job& job, int rank, bool deterministic)
      : job_(job),
        census_(job.census()),
        rank_(rank),
        carrier_(job),
        reducer_(job, carrier_, deterministic) {
    if (rank != 0) return;
    buffers_.inputs.resize(census_.local_ranks());
    buffers_.outputs.resize(census_.local_ranks());
  }

  absl::string_view name() const override {
    return BackendName(BackendKind::kMpi);
  }

  absl::Status Prepare(const Call& call, std::byte* note) override {
    const Note buffers = {call.input, call.output};
    std::memcpy(note, &buffers, sizeof(buffers));
    return absl::OkStatus();
  }

  size_t Enclose(const Call& call, const Meeting& meeting,
                 std::byte* room) override {
    for (int rank = 0; rank < meeting.size(); ++rank) {
      Note note{};
      std::memcpy(&note, meeting.NoteOf(rank), sizeof(note));
      buffers_.inputs[rank] = note.input;
      buffers_.outputs[rank] = note.output;
    }
    if (!Reduces(call.kind) || call.bytes == 0 || !reducer_.IsEnclosed(call)) {
      return 0;
    }
    for (int rank = 0; rank < meeting.size(); ++rank) {
      std::memcpy(room + (rank * call.bytes), buffers_.inputs[rank],
                  call.bytes);
    }
    return meeting.size() * call.bytes;
  }

  absl::Status Move(const Call& call, Meeting& meeting) override {
    if (!MovesData(call)) {
      set_algorithm("none");
      return absl::OkStatus();
    }
    set_algorithm(Reduces(call.kind) ? reducer_.Plan(call) : "mpi_native");
    const auto move = [&] {
      if (Reduces(call.kind)) return reducer_.Run(buffers_);
      if (call.kind == CallKind::kBroadcast) return Broadcast(call);
      if (call.kind == CallKind::kAllToAll) return AllToAll(call);
      return AllGather(call, meeting);
    };
    return meeting.Delegate([&] { return job_.InStep(move); });
  }

  bool spans_processes() const override { return true; }

  absl::Status PrepareTransfer(const Call* send, const Call* receive) override {
    set_algorithm("mpi_native");
    return CatchExceptions([&] {
      return Transfer(job_, rank_, send, receive, transfer_scratch_);
    });
  }

  absl::Status Receive(const Call& /*send*/, const Call& /*receive*/) override {
    return absl::InternalError("PrepareTransfer does all of a transfer");
  }

 private:
  absl::Status Broadcast(const Call& call) {
    const int root = census_.ProcessOf(call.peer);
    const std::byte* source =
        root == census_.index()
            ? buffers_.inputs[call.peer - census_.first_rank()]
            : nullptr;
    const size_t piece = PieceBytes(census_);
    for (size_t done = 0; done < call.bytes; done += piece) {
      const size_t bytes = std::min(piece, call.bytes - done);
      carrier_.out().Lay(census_.processes(), [&](int process) {
        return process == root ? bytes : 0;
      });
      std::byte* staged = carrier_.out()[root];
      if (source != nullptr) std::memcpy(staged, source + done, bytes);
      PARDEV_RETURN_IF_ERROR(carrier_.Broadcast(root));
      for (std::byte* output : buffers_.outputs) {
        if (output != source) std::memcpy(output + done, staged, bytes);
      }
    }
    return absl::OkStatus();
  }

  // Each process's rows lie together in the output, so its ranks first put them
  // in one output, from which they go out piece by piece.
  absl::Status AllGather(const Call& call, const Meeting& meeting) {
    const auto bytes_of = [&](int first_rank, int ranks) -> Shard {
      const int64_t begin = meeting.RowsOf(first_rank).begin;
      const Shard last = meeting.RowsOf(first_rank + ranks - 1);
      const auto row = static_cast<int64_t>(call.row_bytes);
      return {begin * row, (last.begin + last.size - begin) * row};
    };
    for (int rank = 0; rank < meeting.size(); ++rank) {
      const Shard part = bytes_of(census_.first_rank() + rank, 1);
      for (std::byte* output : buffers_.outputs) {
        if (part.size == 0 || output + part.begin == buffers_.inputs[rank]) {
          continue;
        }
        std::memcpy(output + part.begin, buffers_.inputs[rank], part.size);
      }
    }

    const int processes = census_.processes();
    const auto step = static_cast<int64_t>(PieceBytes(census_) / processes);
    Parts& parts = carrier_.out();
    for (int64_t done = 0;; done += step) {
      const auto slice_of = [&](int process) -> Shard {
        const Shard all =
            bytes_of(census_.FirstRankOf(process), census_.RanksOf(process));
        const int64_t skipped = std::min(done, all.size);
        return {all.begin + skipped, std::min(step, all.size - skipped)};
      };
      parts.Lay(processes, [&](int process) { return slice_of(process).size; });
      if (parts[processes] == parts[0]) return absl::OkStatus();
      const Shard own = slice_of(census_.index());
      std::memcpy(parts[census_.index()], buffers_.outputs[0] + own.begin,
                  own.size);
      PARDEV_RETURN_IF_ERROR(carrier_.AllGather());
      for (int process = 0; process < processes; ++process) {
        if (process == census_.index()) continue;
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
    const size_t block = call.bytes / census_.ranks();
    const size_t step = std::max<size_t>(
        1, PieceBytes(census_) / census_.most_local_ranks() / census_.ranks());
    for (size_t done = 0; done < block; done += step) {
      const size_t bytes = std::min(step, block - done);
      const auto bytes_of = [&](int process) {
        return bytes * census_.local_ranks() * census_.RanksOf(process);
      };
      carrier_.out().Lay(census_.processes(), bytes_of);
      carrier_.in().Lay(census_.processes(), bytes_of);
      std::byte* to = carrier_.out()[0];
      for (int rank = 0; rank < census_.ranks(); ++rank) {
        for (const std::byte* input : buffers_.inputs) {
          std::memcpy(to, input + (rank * block) + done, bytes);
          to += bytes;
        }
      }
      PARDEV_RETURN_IF_ERROR(carrier_.AllToAll());
      for (int process = 0; process < census_.processes(); ++process) {
        const std::byte* from = process == census_.index()
                                    ? carrier_.out()[process]
                                    : carrier_.in()[process];
        for (std::byte* output : buffers_.outputs) {
          for (int i = 0; i < census_.RanksOf(process); ++i, from += bytes) {
            const size_t sender = census_.FirstRankOf(process) + i;
            std::memcpy(output + (sender * block) + done, from, bytes);
          }
        }
      }
    }
    return absl::OkStatus();
  }

  Job& job_;  // The group, which outlives this, owns it.
  const Census& census_;
  const int rank_;
  Carrier carrier_;
  Reducer reducer_;
  LocalBuffers buffers_;  // Only the first rank's are used.
  TransferScratch transfer_scratch_;
};

}  // namespace

Team CreateMpiTeam(const std::shared_ptr<Job>& job, bool deterministic,
                   absl::Duration timeout) {
  return AssembleTeam(CreateGroupIn(job), timeout, [&](int rank) {
    return std::make_unique<MpiBackend>(*job, rank, deterministic);
  });
}

}  // namespace pardev::internal::mpi
