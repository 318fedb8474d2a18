#ifndef PARDEV_COLLECTIVES_NCCL_MOVER_H_
#define PARDEV_COLLECTIVES_NCCL_MOVER_H_

#include <bitset>
#include <cstddef>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "pardev/collectives/backend.h"
#include "pardev/collectives/call.h"
#include "pardev/collectives/nccl/deadline.h"
#include "pardev/collectives/nccl/link.h"
#include "pardev/collectives/nccl/nccl_team.h"
#include "pardev/collectives/nccl/operation.h"
#include "pardev/cuda/buffer.h"
#include "pardev/cuda/stream.h"

namespace pardev::internal::nccl {

// The buffer that a call changes on this rank, or null.
inline const void* WrittenBy(const Call& call) {
  const bool is_source =
      call.kind == CallKind::kBroadcast && call.output == call.input;
  return is_source ? nullptr : call.output;
}

// Turns one rank's collectives that move data into NCCL operations and kernels.
class Mover {
 public:
  Mover(int rank, int size, NcclArithmetic arithmetic);

  // Before the ranks meet: allocates the scratch, and loads the kernel, since
  // either could wait for a peer's NCCL kernel that waits for this rank.
  absl::Status Prepare(const Call& call, cuda::Stream& stream);

  // Enqueues the call last prepared, within an open entry of the ledger.
  absl::Status Move(const Call& call, const Meeting& meeting, Link& link,
                    const Deadline& deadline);

 private:
  struct Range {
    size_t begin;
    size_t size;
  };

  Range ShareOf(const Call& call, int rank) const;
  absl::Status LoadKernel(const Call& call);

  absl::Status Dispatch(const Call& call, const Meeting& meeting);
  absl::Status ReduceNatively(const Call& call, const NativeReduction& native);
  absl::Status ReducePiece(const Call& call, size_t offset);
  absl::Status AllToAll(const Call& call);
  // Sends `part` to every rank, which puts rank i's at ranges_[i] of `output`.
  absl::Status Gather(const std::byte* part, std::byte* output);

  std::byte* Slot(int rank) const;
  void Add(const Operation& operation);
  // Enqueues what was added, as one group.
  absl::Status Flush();

  const int rank_;
  const int size_;
  const NcclArithmetic arithmetic_;
  std::bitset<128> loaded_;  // The kernels, by type and reduction.

  // Of the current call.
  cuda::Stream* stream_ = nullptr;
  Link* link_ = nullptr;
  const Deadline* deadline_ = nullptr;
  std::optional<NativeReduction> native_;
  cuda::Buffer scratch_;
  size_t slot_bytes_ = 0;  // Of scratch, for each rank.
  std::vector<Operation> operations_;
  std::vector<Range> ranges_;
  std::vector<const std::byte*> inputs_;
};

}  // namespace pardev::internal::nccl

#endif  // PARDEV_COLLECTIVES_NCCL_MOVER_H_
