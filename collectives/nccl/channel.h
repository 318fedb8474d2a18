#ifndef PARDEV_COLLECTIVES_NCCL_CHANNEL_H_
#define PARDEV_COLLECTIVES_NCCL_CHANNEL_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "collectives/nccl/connection.h"
#include "collectives/nccl/deadline.h"
#include "collectives/nccl/message.h"
#include "collectives/nccl/operation.h"
#include "collectives/nccl/work_tracker.h"
#include "gpu/buffer.h"
#include "gpu/stream.h"

namespace pardev::internal::nccl {

// The connection of a rank that is alone in its process, with a stream of its
// own. Every call blocks until its work has ended, and any error fails the
// tracker. One thread at a time.
class Channel {
 public:
  // Blocks until all ranks have connected.
  static absl::StatusOr<std::unique_ptr<Channel>> Create(
      const Connection::Config& config);

  cuda::Stream& stream() const { return *stream_; }
  WorkTracker& tracker() const { return *tracker_; }
  Connection& connection() const { return *connection_; }

  // Runs what `enqueue` puts on the stream, which reads `input` and writes
  // `output`. Either may be null.
  absl::Status Run(const void* input, const void* output,
                   const Deadline& deadline,
                   absl::FunctionRef<absl::Status()> enqueue);

  // Returns the message of each rank, valid until the next exchange.
  absl::StatusOr<absl::Span<const Message>> ExchangeWithAll(
      Message message, const Deadline& deadline);

  // Swaps messages[i] with peers[i], which are at most two other ranks.
  absl::Status ExchangeWith(absl::Span<const int> peers,
                            absl::Span<Message> messages,
                            const Deadline& deadline);

 private:
  explicit Channel(const Connection::Config& config);

  // Sends `outgoing` from the first slots, and reads `incoming` from after
  // them.
  absl::Status Exchange(absl::Span<const Operation> operations,
                        absl::Span<const Message> outgoing,
                        absl::Span<Message> incoming, const Deadline& deadline);
  absl::Status CheckSealed(const Message& message, uint64_t number) const;
  Message* Slot(size_t index) const;

  const std::shared_ptr<WorkTracker> tracker_;
  std::shared_ptr<cuda::Stream> stream_;
  cuda::Buffer slots_;
  std::vector<Message> inbox_;
  uint64_t exchanges_with_all_ = 0;
  std::vector<uint64_t> exchanges_with_;
  // Last, so that it ends before its memory.
  std::unique_ptr<Connection> connection_;
};

}  // namespace pardev::internal::nccl

#endif  // PARDEV_COLLECTIVES_NCCL_CHANNEL_H_
