#ifndef PARDEV_COLLECTIVES_MPI_PACER_H_
#define PARDEV_COLLECTIVES_MPI_PACER_H_

#include <cstdint>

#include "absl/time/time.h"
#include "device_thread/notifier.h"

namespace pardev::internal::mpi {

// Paces one wait for another process, which cannot wake this one. It spins
// briefly, and then takes naps that are short beside the time waited so far.
class Pacer {
 public:
  explicit Pacer(bool may_spin) : may_spin_(may_spin) {}

  // Counts a poll. True for the first few, which need no pause.
  bool HasJustBegun() { return ++polls_ <= kFirstPolls; }

  // Call between polls, holding no lock.
  void Pause();

  // From the first pause to the last.
  absl::Duration elapsed() const { return elapsed_; }

 private:
  static constexpr int kFirstPolls = 48;

  bool may_spin_;
  int64_t polls_ = 0;
  Clock::time_point start_;
  absl::Duration elapsed_;
};

}  // namespace pardev::internal::mpi

#endif  // PARDEV_COLLECTIVES_MPI_PACER_H_
