#ifndef PARDEV_COLLECTIVES_LOCAL_PROCESSES_PIECE_POOL_H_
#define PARDEV_COLLECTIVES_LOCAL_PROCESSES_PIECE_POOL_H_

#include <cstdint>
#include <map>
#include <memory>

#include "collectives/call.h"
#include "collectives/distributed/message.h"
#include "collectives/distributed/transport.h"
#include "collectives/local_processes/segment.h"

namespace pardev::internal::local {

// Moves the data of transfers through the sender's buffers in the segment. A
// message announces each piece, and a buffer is reused only once the receiver
// has answered, which it does even for a transfer that it has given up. Nothing
// here waits, and every call needs the transport's lock.
class PiecePool {
 public:
  PiecePool(const Segment& segment, distributed::Transport& transport)
      : segment_(segment), transport_(transport) {}

  // Transport::CreateMover.
  std::unique_ptr<distributed::Mover> CreateMover(const Call& call, int process,
                                                  int channel);

  // Handles a kPiece or a kPieceTaken. False if it cannot be right.
  bool Accept(const distributed::Message::Header& header);

 private:
  class Sender;
  class Receiver;

  struct Buffer {
    int process = -1;          // That has yet to take its piece, if any.
    Sender* sender = nullptr;  // Null once that has been given up.
  };

  const Segment& segment_;
  distributed::Transport& transport_;
  Buffer buffers_[Segment::kBuffers];
  std::map<uint64_t, Receiver*> receivers_;  // By channel.
};

}  // namespace pardev::internal::local

#endif  // PARDEV_COLLECTIVES_LOCAL_PROCESSES_PIECE_POOL_H_
