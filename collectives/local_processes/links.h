#ifndef PARDEV_COLLECTIVES_LOCAL_PROCESSES_LINKS_H_
#define PARDEV_COLLECTIVES_LOCAL_PROCESSES_LINKS_H_

#include <cstddef>
#include <cstdint>
#include <list>
#include <vector>

#include "absl/status/status.h"
#include "collectives/distributed/message.h"
#include "collectives/local_processes/attachment.h"
#include "collectives/local_processes/segment.h"

namespace pardev::internal::local {

// One process's ends of the rings to and from every process, itself too.
// Nothing here waits, and every call needs the transport's lock.
class Links {
 public:
  using Message = distributed::Message;
  using MessagePtr = distributed::MessagePtr;

  explicit Links(const Attachment& attachment);

  // OK, or DATA_LOSS, after which nothing more is read.
  absl::Status status() const {
    return damaged_ ? DamageError() : absl::OkStatus();
  }
  void MarkDamaged() { damaged_ = true; }

  // False if the ring is full, or has a backlog. Then the message may be left
  // for later.
  bool TrySend(int process, const Message& message) {
    return links_[process].backlog.empty() && TryWrite(process, message);
  }
  void SendLater(int process, MessagePtr message);
  // Returns whether none of `type` is left.
  bool Flush(distributed::MessageType type);

  // A process from which a message has come, or -1. Flushes too.
  int FindSender();
  // Takes that message. False if it is damaged.
  bool Read(int process, Message& message);

  // Whether the next message from `process` has come, and is that vote.
  bool HasVote(int process, uint64_t round, uint64_t number) const;

  // Whether all that `process` has sent so far has been read.
  bool IsDrained(int process) const;

 private:
  struct Link {
    Ring* out;
    Ring* in;
    ProcessState* peer;
    uint64_t sent = 0;
    uint64_t known_taken = 0;
    uint64_t received = 0;
    std::list<MessagePtr> backlog;
  };

  bool TryWrite(int process, const Message& message);
  void FlushBacklogs();
  Ring::Cell& NextCellFrom(int process) const {
    return links_[process].in->cells[links_[process].received % Ring::kCells];
  }

  const Attachment& attachment_;
  const Segment& segment_;
  const int index_;
  std::vector<Link> links_;
  size_t backlog_size_ = 0;   // Of all links.
  std::vector<int> senders_;  // The processes whose rings are in use.
  uint32_t known_senders_ = 0;
  size_t next_sender_ = 0;
  bool damaged_ = false;
};

}  // namespace pardev::internal::local

#endif  // PARDEV_COLLECTIVES_LOCAL_PROCESSES_LINKS_H_
