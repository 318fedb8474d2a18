#include "collectives/distributed/transport.h"

#include <cstring>
#include <memory>
#include <mutex>
#include <utility>

#include "collectives/distributed/message.h"

namespace pardev::internal::distributed {

Transport::Transport(int index, int size, std::mutex& mutex)
    : index_(index), size_(size), mutex_(mutex) {
  for (int unit = 1; unit < size; unit *= kRadix) {
    for (int times = 1; times < kRadix && times * unit < size; ++times) {
      distances_.push_back(times * unit);
    }
  }
}

MessagePtr Transport::Compose(const Message::Header& header) {
  if (spare_.empty()) spare_.push_back(std::make_unique<Message>());
  MessagePtr message = std::move(spare_.back());
  spare_.pop_back();
  message->Reset(header);
  return message;
}

MessagePtr Transport::Copy(const Message& message) {
  MessagePtr copy = Compose({});
  std::memcpy(static_cast<void*>(copy.get()), &message, message.size());
  return copy;
}

void Transport::Pause(Lock& lock, Waiter& waiter) {
  lock.unlock();
  waiter.poller.Pause();
  lock.lock();
}

void Transport::SendToNeighbours(const Message& message) {
  for (const int distance : distances_) Send(Ahead(distance), Copy(message));
}

}  // namespace pardev::internal::distributed
