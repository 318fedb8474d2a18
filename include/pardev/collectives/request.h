#ifndef PARDEV_COLLECTIVES_REQUEST_H_
#define PARDEV_COLLECTIVES_REQUEST_H_

#include <memory>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace pardev {
namespace internal {
class RequestState;
}  // namespace internal

// A call of a Communicator that has been started. Its buffers must stay, and
// stay untouched, until it has finished. Move-only. Any thread may use it.
class [[nodiscard]] Request {
 public:
  explicit Request(std::shared_ptr<internal::RequestState> state);
  Request(Request&& other) noexcept;
  // Cancels and waits for what this held, as the destructor does.
  Request& operator=(Request&& other) noexcept;
  // Cancels and waits, unless the call has finished.
  ~Request();

  // Blocks until the call has finished, and returns its outcome, however often
  // it is asked. The timeout of a send or a receive runs from here.
  absl::Status Wait() const;

  // Blocks for at most `duration`, which is zero to poll. True if the call has
  // succeeded or failed.
  bool WaitFor(absl::Duration duration) const;

  // Aborts the group with CANCELLED, unless the call has finished. Does not
  // block.
  void Cancel() const;

  // The sender, once a receive has succeeded.
  int source() const;

 private:
  std::shared_ptr<internal::RequestState> state_;
};

}  // namespace pardev

#endif  // PARDEV_COLLECTIVES_REQUEST_H_
