#ifndef PARDEV_COLLECTIVES_CUDA_REPLICA_STREAM_H_
#define PARDEV_COLLECTIVES_CUDA_REPLICA_STREAM_H_

#include <stop_token>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace pardev::internal {

// Looks after the streams of one replica on a GPU. For its own thread only.
//
// Aborted work fails a stream until it is recovered. What that work wrote stays
// unreadable, so the next execution may safely go on; the error is kept for
// Synchronize.
class ReplicaStream {
 public:
  explicit ReplicaStream(int gpu) : gpu_(gpu) {}

  // Before each execution: makes the GPU current, has `timeout` and `stop`
  // bound the thread's waits for it, and recovers the streams. Blocks first
  // while the work of a cancelled execution may yet be aborted.
  void BeginWork(absl::Duration timeout, const std::stop_token& stop);

  // Blocks until the enqueued work has ended, `timeout` has passed or `stop`
  // asks. Returns the first error since the last call.
  absl::Status Synchronize(absl::Duration timeout, const std::stop_token& stop);

 private:
  int gpu_;
  bool is_current_ = false;
  absl::Status late_error_;
};

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_CUDA_REPLICA_STREAM_H_
