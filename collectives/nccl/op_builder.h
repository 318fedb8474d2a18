#ifndef PARDEV_COLLECTIVES_NCCL_OP_BUILDER_H_
#define PARDEV_COLLECTIVES_NCCL_OP_BUILDER_H_

#include <cstddef>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "collectives/backend.h"
#include "collectives/byte_range.h"
#include "collectives/call.h"
#include "collectives/nccl/comm_thread.h"
#include "collectives/nccl/deadline.h"
#include "collectives/nccl/nccl_factory.h"
#include "collectives/nccl/operation.h"
#include "gpu/buffer.h"
#include "gpu/stream.h"

namespace pardev::internal::nccl {

// Turns one rank's collectives that move data into NCCL operations and kernels.
class OpBuilder {
 public:
  OpBuilder(int rank, int size, NcclArithmetic arithmetic);

  // Before the ranks meet: allocates the scratch, since that could wait for a
  // peer's NCCL kernel that waits for this rank.
  absl::Status Prepare(const Call& call, cuda::Stream& stream);

  // How the call last prepared is moved.
  absl::string_view algorithm() const { return algorithm_; }

  // Enqueues the call last prepared, within an open entry of the tracker.
  absl::Status Move(const Call& call, const CallContext& context,
                    CommThread& comm_thread, const Deadline& deadline);

 private:
  ByteRange ShareOf(const Call& call, int rank) const;

  absl::Status Dispatch(const Call& call, const CallContext& context);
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

  // Of the current call.
  cuda::Stream* stream_ = nullptr;
  CommThread* comm_thread_ = nullptr;
  const Deadline* deadline_ = nullptr;
  std::optional<NativeReduction> native_;
  absl::string_view algorithm_;
  cuda::Buffer scratch_;
  size_t slot_bytes_ = 0;  // Of scratch, for each rank.
  std::vector<Operation> operations_;
  std::vector<ByteRange> ranges_;
  std::vector<const std::byte*> inputs_;
};

}  // namespace pardev::internal::nccl

#endif  // PARDEV_COLLECTIVES_NCCL_OP_BUILDER_H_
