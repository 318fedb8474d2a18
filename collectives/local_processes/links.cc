#include "collectives/local_processes/links.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <list>
#include <utility>

namespace pardev::internal::local {

namespace {

constexpr int kSizeBits = 16;

}  // namespace

void Links::Send(int process, MessagePtr& message) {
  Link& link = links_[process];
  if (link.backlog.empty() && TryWrite(process, *message)) return;
  link.backlog.push_back(std::move(message));
  ++backlog_size_;
  FlushBacklogs();
}

bool Links::TryWrite(int process, const Message& message) {
  Link& link = links_[process];
  Ring& ring = segment_.ring(index_, process);
  ProcessState& receiver = segment_.state(process);
  if (link.sent - link.known_taken >= Ring::kCells) {
    link.known_taken = ring.taken.load(std::memory_order_acquire);
    if (link.sent - link.known_taken > Ring::kCells) damaged_ = true;
    if (link.sent - link.known_taken >= Ring::kCells) return false;
  }
  if (link.sent == 0) {
    segment_.is_linked(index_, process).store(1);
    ++receiver.senders;
  }
  Ring::Cell& cell = ring.cells[link.sent % Ring::kCells];
  const size_t size = message.size();
  std::memcpy(cell.bytes, &message, size);
  cell.stamp.store(++link.sent << kSizeBits | size);
  receiver.doorbell.Ring();
  return true;
}

void Links::FlushBacklogs() {
  for (int process = 0; backlog_size_ != 0 && process < segment_.processes();
       ++process) {
    std::list<MessagePtr>& backlog = links_[process].backlog;
    while (!backlog.empty() &&
           (TryWrite(process, *backlog.front()) ||
            attachment_.StateOf(process) != distributed::PeerState::kAlive)) {
      backlog.pop_front();
      --backlog_size_;
    }
  }
}

bool Links::Flush(distributed::MessageType type) {
  if (backlog_size_ == 0) return true;
  FlushBacklogs();
  return std::ranges::none_of(links_, [type](const Link& link) {
    return std::ranges::any_of(link.backlog, [type](const MessagePtr& message) {
      return message->header.type == type;
    });
  });
}

uint64_t Links::NextStampOf(int process) const {
  return segment_.ring(process, index_)
      .cells[links_[process].received % Ring::kCells]
      .stamp.load();
}

int Links::FindSender() {
  if (backlog_size_ != 0) FlushBacklogs();
  if (const uint32_t count = segment_.state(index_).senders.load();
      count != known_senders_) {
    senders_.clear();
    for (int process = 0; process < segment_.processes(); ++process) {
      if (segment_.is_linked(process, index_).load() != 0)
        senders_.push_back(process);
    }
    known_senders_ = count;
  }
  for (size_t i = 0; i < senders_.size() && !damaged_; ++i) {
    if (++next_sender_ >= senders_.size()) next_sender_ = 0;
    const int process = senders_[next_sender_];
    const uint64_t expected = links_[process].received + 1;
    const uint64_t number = NextStampOf(process) >> kSizeBits;
    if (number == expected) return process;
    if (number != (expected > Ring::kCells ? expected - Ring::kCells : 0))
      damaged_ = true;
  }
  return -1;
}

bool Links::Read(int process, Message& message) {
  Ring& ring = segment_.ring(process, index_);
  uint64_t& received = links_[process].received;
  const size_t size =
      std::min(NextStampOf(process) % (1 << kSizeBits), sizeof(Message));
  std::memcpy(static_cast<void*>(&message),
              ring.cells[received % Ring::kCells].bytes, size);
  ring.taken.store(++received, std::memory_order_release);
  message.header.source = process;
  if (!message.IsWellFormed(size)) damaged_ = true;
  return !damaged_;
}

bool Links::IsDrained(int process) const {
  return segment_.is_linked(process, index_).load() == 0 ||
         NextStampOf(process) >> kSizeBits != links_[process].received + 1;
}

}  // namespace pardev::internal::local
