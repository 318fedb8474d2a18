#include "collectives/nccl/channel.h"

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/call.h"
#include "collectives/nccl/connection.h"
#include "collectives/nccl/deadline.h"
#include "collectives/nccl/message.h"
#include "collectives/nccl/operation.h"
#include "device_thread/errors.h"
#include "gpu/buffer.h"
#include "gpu/stream.h"
#include "gpu/transfer.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::nccl {

Channel::Channel(const Connection::Config& config)
    : tracker_(config.tracker),
      inbox_(config.size),
      exchanges_with_(config.size) {}

absl::StatusOr<std::unique_ptr<Channel>> Channel::Create(
    const Connection::Config& config) {
  std::unique_ptr<Channel> channel(new Channel(config));
  PARDEV_ASSIGN_OR_RETURN(channel->stream_, cuda::Stream::Create(config.gpu));
  PARDEV_ASSIGN_OR_RETURN(
      channel->slots_,
      cuda::Buffer::Allocate(*channel->stream_,
                             (config.size + 4) * sizeof(Message)));
  PARDEV_ASSIGN_OR_RETURN(channel->connection_, Connection::Create(config));
  PARDEV_RETURN_IF_ERROR(channel->connection_->AwaitConnection(
      Deadline::ForPeers(nullptr, config.timeout, "connecting")));
  return channel;
}

absl::Status Channel::Run(const void* input, const void* output,
                          const Deadline& deadline,
                          absl::FunctionRef<absl::Status()> enqueue) {
  absl::Status status = CatchExceptions([&] {
    PARDEV_ASSIGN_OR_RETURN(const cuda::Stream::Position position,
                            cuda::BeginUse(*stream_, input, output));
    PARDEV_RETURN_IF_ERROR(tracker_->Open(0, *stream_, position, deadline));
    cuda::CommitUse(*stream_, output, position);
    PARDEV_RETURN_IF_ERROR(enqueue());
    PARDEV_RETURN_IF_ERROR(tracker_->Close(0, *stream_).status());
    // An abort is final here, so progress earns the work no longer grace.
    Deadline waiting = deadline;
    PARDEV_RETURN_IF_ERROR(stream_->Synchronize(absl::InfiniteDuration(), [&] {
      tracker_->Review(0);
      PARDEV_RETURN_IF_ERROR(tracker_->status());
      return waiting.Check(tracker_->label(0));
    }));
    return stream_->StatusAt(position);
  });
  if (status.ok()) return status;
  status = tracker_->Fail(status);
  // The buffers are the caller's again only after this.
  connection_->AwaitAbort(*stream_);
  return status;
}

absl::StatusOr<absl::Span<const Message>> Channel::ExchangeWithAll(
    Message message, const Deadline& deadline) {
  message.Seal(++exchanges_with_all_);
  PARDEV_RETURN_IF_ERROR(
      Exchange({{CallKind::kAllGather, Slot(0), Slot(1), sizeof(Message)}},
               {&message, 1}, absl::MakeSpan(inbox_), deadline));
  for (const Message& received : inbox_) {
    PARDEV_RETURN_IF_ERROR(CheckSealed(received, exchanges_with_all_));
  }
  return inbox_;
}

absl::Status Channel::ExchangeWith(absl::Span<const int> peers,
                                   absl::Span<Message> messages,
                                   const Deadline& deadline) {
  absl::InlinedVector<Operation, 4> operations;
  for (size_t i = 0; i < peers.size(); ++i) {
    messages[i].Seal(++exchanges_with_[peers[i]]);
    operations.push_back(Send(Slot(i), sizeof(Message), peers[i]));
    operations.push_back(
        Receive(Slot(peers.size() + i), sizeof(Message), peers[i]));
  }
  PARDEV_RETURN_IF_ERROR(Exchange(operations, messages, messages, deadline));
  for (size_t i = 0; i < peers.size(); ++i) {
    PARDEV_RETURN_IF_ERROR(CheckSealed(messages[i], exchanges_with_[peers[i]]));
  }
  return absl::OkStatus();
}

absl::Status Channel::Exchange(absl::Span<const Operation> operations,
                               absl::Span<const Message> outgoing,
                               absl::Span<Message> incoming,
                               const Deadline& deadline) {
  const absl::Status status = CatchExceptions([&] {
    PARDEV_RETURN_IF_ERROR(cuda::Upload(*stream_, Slot(0), outgoing.data(),
                                        outgoing.size() * sizeof(Message)));
    PARDEV_RETURN_IF_ERROR(Run(nullptr, nullptr, deadline, [&] {
      return connection_->Enqueue(operations, *stream_, deadline);
    }));
    return cuda::Download(*stream_, incoming.data(), Slot(outgoing.size()),
                          incoming.size() * sizeof(Message));
  });
  return status.ok() ? status : tracker_->Fail(status);
}

absl::Status Channel::CheckSealed(const Message& message,
                                  uint64_t number) const {
  if (message.IsSealed(number)) return absl::OkStatus();
  return tracker_->Fail(absl::UnavailableError(
      "another rank has aborted the NCCL communicator; its error says why"));
}

Message* Channel::Slot(size_t index) const {
  return static_cast<Message*>(slots_.get()) + index;
}

}  // namespace pardev::internal::nccl
