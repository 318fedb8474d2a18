#include "collectives/mpi/wire.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "collectives/mpi/library.h"
#include "collectives/mpi/message.h"

namespace pardev::internal::mpi {
namespace {

constexpr int kMessageTag = 0;  // Transfers use the others.

}  // namespace

Wire::Wire(const Library& library, Handle communicator, int index, int size,
           uint32_t job)
    : library_(library),
      communicator_(communicator),
      index_(index),
      size_(size),
      job_(job),
      left_(size),
      doubts_heard_(size) {
  for (int unit = 1; unit < size; unit *= kRadix) {
    for (int times = 1; times < kRadix && times * unit < size; ++times) {
      distances_.push_back(times * unit);
    }
  }
}

MessagePtr Wire::TakeSpare() {
  if (spare_.empty()) return std::make_unique<Message>();
  MessagePtr message = std::move(spare_.back());
  spare_.pop_back();
  return message;
}

MessagePtr Wire::Compose(const Message::Header& header) {
  MessagePtr message = TakeSpare();
  message->Reset(header);
  return message;
}

MessagePtr Wire::Copy(const Message& message) {
  MessagePtr copy = TakeSpare();
  std::memcpy(static_cast<void*>(copy.get()), &message, message.size());
  return copy;
}

void Wire::Send(int process, MessagePtr message) {
  if (!status_.ok() || left_[process]) return;
  const auto size = static_cast<int>(message->size());
  Sending& sending = sending_.emplace_back(Sending{std::move(message)});
  sending.message->header.job = job_;
  sending.message->header.source = index_;
  status_ = library_.Check(
      library_.isend(sending.message.get(), size, library_.byte, process,
                     kMessageTag, communicator_, &sending.request),
      "sending a message");
}

void Wire::SendToNeighbours(const Message& message) {
  for (const int distance : distances_) Send(Ahead(distance), message);
}

bool Wire::HasCompleted(Handle& request) {
  if (!status_.ok()) return false;
  const absl::StatusOr<bool> completed = library_.Test(request);
  if (!completed.ok()) status_ = completed.status();
  return completed.value_or(false);
}

void Wire::RetireSends() {
  std::erase_if(sending_, [&](Sending& sending) {
    if (!HasCompleted(sending.request)) return false;
    Recycle(std::move(sending.message));
    return true;
  });
}

MessagePtr Wire::Receive() {
  while (status_.ok()) {
    if (incoming_ == nullptr) {
      incoming_ = TakeSpare();
      status_ =
          library_.Check(library_.irecv(incoming_.get(), sizeof(Message),
                                        library_.byte, library_.any_source,
                                        kMessageTag, communicator_, &receive_),
                         "receiving a message");
    }
    // Only now, since MPI would copy a message that came with no receive
    // posted.
    if (!sending_.empty()) RetireSends();
    if (!HasCompleted(receive_)) break;
    MessagePtr message = std::move(incoming_);
    if (message->header.job != job_) continue;
    if (message->header.in_doubt) {
      Doubt(message->header.round);
      uint64_t& heard = doubts_heard_[message->header.source];
      heard = std::max(heard, message->header.round);
    }
    if (message->header.type != MessageType::kGoodbye) return message;
    left_[message->header.source] = true;
  }
  return nullptr;
}

bool Wire::in_doubt() const {
  return doubted_in_ >= trusted_in_ &&
         std::ranges::any_of(distances_, [&](int distance) {
           const int process = Behind(distance);
           return !left_[process] && doubts_heard_[process] < doubted_in_;
         });
}

bool Wire::HasSentVotes() {
  if (!sending_.empty()) RetireSends();
  return std::ranges::none_of(sending_, [](const Sending& sending) {
    return sending.message->header.type == MessageType::kVote;
  });
}

void Wire::Close() {
  if (std::exchange(closed_, true)) return;
  // Those that have left still listen for this.
  std::vector<bool> left = std::exchange(left_, std::vector<bool>(size_));
  SendToNeighbours(*Compose({.type = MessageType::kGoodbye}));
  left_ = std::move(left);
  RetireSends();
}

bool Wire::Drain() {
  while (Receive() != nullptr) {
  }
  return !status_.ok() || (sending_.empty() &&
                           std::ranges::all_of(distances_, [&](int distance) {
                             return left_[Behind(distance)];
                           }));
}

bool Wire::Release() {
  if (!status_.ok()) return false;
  if (incoming_ != nullptr) {
    library_.cancel(&receive_);
    if (!HasCompleted(receive_)) return false;
  }
  if (!sending_.empty()) return false;
  if (!tainted_) library_.comm_free(&communicator_);
  return true;
}

}  // namespace pardev::internal::mpi
