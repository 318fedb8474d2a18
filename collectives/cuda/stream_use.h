#ifndef PARDEV_COLLECTIVES_CUDA_STREAM_USE_H_
#define PARDEV_COLLECTIVES_CUDA_STREAM_USE_H_

#include <memory>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "collectives/call.h"
#include "collectives/local_group.h"
#include "device_thread/notifier.h"
#include "gpu/stream.h"

namespace pardev::internal {

// The buffer that a call changes on this rank, or null.
inline const void* WrittenBy(const Call& call) {
  const bool is_source =
      call.kind == CallKind::kBroadcast && call.output == call.input;
  return is_source ? nullptr : call.output;
}

// Where one rank's current call stands on its stream. The rank prepares it
// before the ranks meet, and its peers may read it until the call ends.
class alignas(kCacheAlignment) StreamUse {
 public:
  // Takes the calling thread's stream, paces it, checks the buffers and orders
  // it after their other users. After the rendezvous, any of these could wait
  // for a peer that waits for this rank. An abort of `group` ends the wait.
  absl::Status Prepare(int gpu, const void* input, const void* output,
                       const LocalGroup& group, absl::Duration timeout);

  cuda::Stream& stream() const { return *stream_; }

  // What the call writes counts as written here.
  cuda::Stream::Position position() const { return position_; }

  // Makes this rank's results garbage if the input of `peer` turns out to be.
  // That passes from rank to rank, so a ring of these serves a collective.
  void DependOn(const StreamUse& peer) const {
    stream_->DependOn(*peer.stream_, peer.position_, position_);
  }

 private:
  std::shared_ptr<cuda::Stream> stream_;
  cuda::Stream::Position position_ = 0;
};

}  // namespace pardev::internal

#endif  // PARDEV_COLLECTIVES_CUDA_STREAM_USE_H_
