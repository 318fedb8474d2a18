#ifndef PARDEV_COLLECTIVES_LOCAL_PROCESSES_ATTACHMENT_H_
#define PARDEV_COLLECTIVES_LOCAL_PROCESSES_ATTACHMENT_H_

#include <cstdint>
#include <future>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/distributed/transport.h"
#include "collectives/local_processes/segment.h"
#include "device_thread/descriptor.h"
#include "device_thread/fork_guard.h"
#include "device_thread/thread.h"

namespace pardev::internal::local {

// One process's place in a segment. A thread holds that place, so that the
// kernel shows the others its death at once; in process 0, the thread first
// hands them the segment. An exit with status 0 closes every attachment.
class Attachment {
 public:
  // For process 0: makes the segment, and offers it under `name`. Does not
  // block.
  static absl::StatusOr<std::unique_ptr<Attachment>> Offer(
      uint64_t name, const Segment::Layout& layout);

  // For the others. Fails as Fetch does, and with ALREADY_EXISTS if another
  // process has `index`.
  static absl::StatusOr<std::unique_ptr<Attachment>> Join(
      uint64_t name, const Segment::Layout& layout, int index,
      absl::Duration timeout);

  Attachment(const Attachment&) = delete;
  Attachment& operator=(const Attachment&) = delete;
  ~Attachment();

  const Segment& segment() const { return *segment_; }
  int index() const { return index_; }

  // Tells the others that this process will write nothing more. From any
  // thread.
  void Close();

  // One that has yet to attach is alive.
  distributed::PeerState StateOf(int process) const;

 private:
  Attachment(std::unique_ptr<Segment> segment, int index)
      : segment_(std::move(segment)), index_(index) {}

  static void CloseAll(int exit_status, void* unused);

  absl::Status Start();
  void Hold(std::promise<bool>& claimed);
  bool AllHaveAttached() const;

  const ForkGuard fork_guard_;
  const std::unique_ptr<Segment> segment_;
  const int index_;
  bool has_place_ = false;
  // Only in process 0, until all have attached. The thread's.
  Descriptor listener_;
  Descriptor file_;
  Descriptor stop_;  // An eventfd, which ends the thread.
  std::unique_ptr<Thread> thread_;
};

}  // namespace pardev::internal::local

#endif  // PARDEV_COLLECTIVES_LOCAL_PROCESSES_ATTACHMENT_H_
