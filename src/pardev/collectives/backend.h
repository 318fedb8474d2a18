// What a back end implements. It only moves data: arguments, agreement,
// deadlines and cancellation are settled before it is called.

#ifndef PARDEV_COLLECTIVES_BACKEND_H_
#define PARDEV_COLLECTIVES_BACKEND_H_

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "pardev/collectives/call.h"
#include "pardev/collectives/group.h"

namespace pardev::internal {

// One rank's view of a collective that every rank has entered and agrees on.
class Meeting {
 public:
  Meeting(Group& group, int rank, uint64_t number)
      : group_(group), rank_(rank), number_(number) {}

  int rank() const { return rank_; }
  int size() const { return group_.size(); }

  // Valid until this rank's next call.
  Signature SignatureOf(int rank) const {
    return group_.rendezvous().SignatureOf(rank, number_);
  }
  const std::byte* NoteOf(int rank) const {
    return group_.rendezvous().NoteOf(rank, number_);
  }

  // A hint that this rank's next note will have about `bytes`.
  void PrefetchNextNote(size_t bytes) const {
    group_.rendezvous().PrefetchNote(rank_, number_ + 1, bytes);
  }

  // Blocks until every rank has called it, and so is done with its peers'
  // buffers. It cannot be cancelled, so all ranks must get here or none.
  void Adjourn();

 private:
  Group& group_;
  int rank_;
  uint64_t number_;
};

// One rank's data path.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual absl::string_view name() const = 0;

  // Before the ranks meet: does whatever may fail, and writes what the peers
  // need to `note`, which has Rendezvous::kNoteBytes. They may yet disagree.
  virtual absl::Status Prepare(const Call& call, std::byte* note) = 0;

  // Moves the data of a collective.
  virtual absl::Status Move(const Call& call, Meeting& meeting) = 0;

  // Before a transfer is offered to the peers. Either call may be null.
  virtual absl::Status PrepareTransfer(const Call* /*send*/,
                                       const Call* /*receive*/) {
    return absl::OkStatus();
  }

  // Moves the data of a matched transfer, on the receiver's thread.
  virtual absl::Status Receive(const Call& send, const Call& receive) = 0;

  // On the sender's thread, once the receiver's Receive has returned.
  virtual absl::Status FinishSend(const Call& /*send*/) {
    return absl::OkStatus();
  }

  // Whether the peers are in other processes. Prepare then also posts their
  // calls in the group, and PrepareTransfer does all of a transfer.
  virtual bool spans_processes() const { return false; }

  // How long the current call may wait.
  absl::Duration timeout() const { return timeout_; }
  void set_timeout(absl::Duration timeout) { timeout_ = timeout; }

  // How the last call moved its data. Set from a string literal.
  absl::string_view algorithm() const { return algorithm_; }
  void set_algorithm(absl::string_view algorithm) { algorithm_ = algorithm; }

 private:
  absl::Duration timeout_;
  absl::string_view algorithm_ = "none";
};

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_BACKEND_H_
