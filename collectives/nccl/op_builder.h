#ifndef PARDEV_COLLECTIVES_NCCL_OP_BUILDER_H_
#define PARDEV_COLLECTIVES_NCCL_OP_BUILDER_H_

#include <atomic>
#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "collectives/backend.h"
#include "collectives/byte_range.h"
#include "collectives/call.h"
#include "collectives/nccl/nccl_factory.h"
#include "collectives/nccl/operation.h"
#include "gpu/buffer.h"
#include "gpu/stream.h"

namespace pardev::internal::nccl {

// A reduction in rank order goes in pieces of about this size, with scratch for
// two. Only tests change it, alike in all ranks.
inline constinit std::atomic<size_t> piece_bytes = 16 << 20;

// Turns one rank's collectives that move data into NCCL operations and kernels.
class OpBuilder {
 public:
  // Enqueues a group of operations, which may be empty. For one call, every
  // rank gets as many groups.
  using Launch = absl::FunctionRef<absl::Status(absl::Span<const Operation>)>;

  OpBuilder(int rank, int size, NcclArithmetic arithmetic);

  // Before the ranks meet: allocates the scratch, since that could wait for a
  // peer's NCCL kernel that waits for this rank.
  absl::Status Prepare(const Call& call, cuda::Stream& stream);

  // How the call last prepared is moved.
  absl::string_view algorithm() const { return algorithm_; }

  // Enqueues the call last prepared, within an open entry of the tracker.
  absl::Status Move(const Call& call, const CallContext& context,
                    Launch launch);

 private:
  ByteRange ShareOf(const Call& call, int rank) const;
  ByteRange PieceOf(const Call& call, int rank, size_t piece) const;
  // Where this rank puts its result for a piece.
  std::byte* ResultOf(const Call& call, size_t piece) const;

  absl::Status Dispatch(const Call& call, const CallContext& context);
  absl::Status ReduceNatively(const Call& call, const NativeReduction& native);
  absl::Status ReduceInPieces(const Call& call);
  // The three steps of a piece. The first and the last only add operations.
  void Collect(const Call& call, size_t piece);
  absl::Status Reduce(const Call& call, size_t piece, cuda::Stream& stream);
  absl::Status Distribute(const Call& call, size_t piece);
  absl::Status AllToAll(const Call& call);
  // Adds what sends `part` to every rank, which puts rank i's at ranges_[i] of
  // `output`.
  absl::Status Gather(const std::byte* part, std::byte* output);

  std::byte* Slot(int rank, size_t piece = 0) const;
  void Add(const Operation& operation);
  // Enqueues what was added, as one group.
  absl::Status Flush();

  const int rank_;
  const int size_;
  const NcclArithmetic arithmetic_;
  // Reduces one piece while NCCL moves others. Made on first use.
  std::shared_ptr<cuda::Stream> side_stream_;

  // Of the current call.
  cuda::Stream* stream_ = nullptr;
  const Launch* launch_ = nullptr;
  std::optional<NativeReduction> native_;
  absl::string_view algorithm_;
  cuda::Buffer scratch_;
  size_t slot_bytes_ = 0;  // Of scratch, for each rank and piece.
  size_t pieces_ = 0;
  std::vector<Operation> operations_;
  std::vector<ByteRange> ranges_;
  std::vector<const std::byte*> inputs_;
};

}  // namespace pardev::internal::nccl

#endif  // PARDEV_COLLECTIVES_NCCL_OP_BUILDER_H_
