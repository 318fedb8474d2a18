#include "collectives/local_processes/links.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <list>
#include <utility>

#include "collectives/distributed/membership.h"
#include "device_thread/prefetch.h"

namespace pardev::internal::local {

namespace {

constexpr int kCountBits = 24;

// The rest of a message's header.
struct Stamp {
  static Stamp Of(const Ring::Cell& cell) {
    return std::bit_cast<Stamp>(cell.stamp.load());
  }

  bool Counts(uint64_t messages) const {
    return count == messages % (1 << kCountBits);
  }

  uint64_t count : kCountBits;  // Of the ring's messages so far.
  uint64_t type : 4;
  uint64_t peer_suspected : 1;
  uint64_t blocking : 1;
  uint64_t signature_words : 8;
  uint64_t text_bytes : 13;
  uint64_t inline_payload_bytes : 13;
};

static_assert(distributed::kMaxGlobalRanks <= 1 << 16,
              "a cell has 16 bits for a rank");

// So much of a body shares the stamp's cache line.
constexpr size_t kBodyInFirstLine = kCacheLine - offsetof(Ring::Cell, body);

}  // namespace

Links::Links(const Attachment& attachment)
    : attachment_(attachment),
      segment_(attachment.segment()),
      index_(attachment.index()) {
  links_.resize(segment_.processes());
  for (int process = 0; process < segment_.processes(); ++process) {
    links_[process] = {&segment_.ring(index_, process),
                       &segment_.ring(process, index_),
                       &segment_.state(process)};
  }
}

void Links::SendLater(int process, MessagePtr message) {
  links_[process].backlog.push_back(std::move(message));
  ++backlog_size_;
  FlushBacklogs();
}

bool Links::TryWrite(int process, const Message& message) {
  Link& link = links_[process];
  Ring& ring = *link.out;
  ProcessState& receiver = *link.peer;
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
  const Message::Header& header = message.header;
  const Message::Lengths& lengths = message.lengths();
  const size_t size = message.body_size();
  // The receiver polls the first line, which is thus written last, all at once.
  if (size > kBodyInFirstLine) {
    std::memcpy(cell.body + kBodyInFirstLine, message.body() + kBodyInFirstLine,
                size - kBodyInFirstLine);
  }
  std::memcpy(cell.body, message.body(), kBodyInFirstLine);
  cell.round = header.round;
  cell.number = header.number;
  cell.value = header.value;
  cell.from = header.from;
  cell.to = header.to;
  cell.stamp.store(std::bit_cast<uint64_t>(
      Stamp{++link.sent % (1 << kCountBits), static_cast<uint64_t>(header.type),
            header.peer_suspected, header.blocking, lengths.signature_words,
            lengths.text_bytes, lengths.inline_payload_bytes}));
  // The next message is likely to resemble this one.
  PrefetchForWrite(&ring.cells[link.sent % Ring::kCells],
                   offsetof(Ring::Cell, body) + size);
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
    const Stamp stamp = Stamp::Of(NextCellFrom(process));
    if (stamp.Counts(expected)) return process;
    if (!stamp.Counts(expected > Ring::kCells ? expected - Ring::kCells : 0))
      damaged_ = true;
  }
  return -1;
}

bool Links::Read(int process, Message& message) {
  Ring::Cell& cell = NextCellFrom(process);
  const Stamp stamp = Stamp::Of(cell);
  message.header = {
      .round = cell.round,
      .number = cell.number,
      .source = process,
      .value = cell.value,
      .from = cell.from,
      .to = cell.to,
      .type = static_cast<distributed::MessageType>(stamp.type),
      .peer_suspected = static_cast<uint8_t>(stamp.peer_suspected),
      .blocking = static_cast<uint8_t>(stamp.blocking)};
  if (!message.SetLengths(
          {static_cast<uint16_t>(stamp.signature_words),
           static_cast<uint16_t>(stamp.text_bytes),
           static_cast<uint32_t>(stamp.inline_payload_bytes)})) {
    damaged_ = true;
    return false;
  }
  std::memcpy(message.body(), cell.body, kBodyInFirstLine);
  if (const size_t size = message.body_size(); size > kBodyInFirstLine) {
    std::memcpy(message.body() + kBodyInFirstLine, cell.body + kBodyInFirstLine,
                size - kBodyInFirstLine);
    ReleaseLines(cell.body + kBodyInFirstLine, size - kBodyInFirstLine);
  }
  links_[process].in->taken.store(++links_[process].received,
                                  std::memory_order_release);
  return true;
}

bool Links::HasVote(int process, uint64_t round, uint64_t number) const {
  const Ring::Cell& cell = NextCellFrom(process);
  const Stamp stamp = Stamp::Of(cell);
  return stamp.Counts(links_[process].received + 1) && !damaged_ &&
         stamp.type == static_cast<uint64_t>(distributed::MessageType::kVote) &&
         cell.round == round && cell.number == number;
}

bool Links::IsDrained(int process) const {
  return !Stamp::Of(NextCellFrom(process)).Counts(links_[process].received + 1);
}

}  // namespace pardev::internal::local
