#include "collectives/local_processes/attachment.h"

#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <new>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "collectives/distributed/join.h"
#include "collectives/distributed/message.h"
#include "collectives/local_processes/socket.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::local {

namespace {

// How often process 0 looks whether all have attached.
constexpr int kAttachPollMilliseconds = 5;

struct OpenAttachments {
  std::mutex mutex;
  std::vector<Attachment*> all;
};

OpenAttachments* open_attachments = nullptr;

// While it lives, the kernel marks `word` if the calling thread dies. A robust
// pthread mutex would do that too, but keeps pointers in the shared memory.
class RobustFutex {
 public:
  explicit RobustFutex(std::atomic<uint32_t>& word) {
    head_.futex_offset =
        reinterpret_cast<intptr_t>(&word) - reinterpret_cast<intptr_t>(&entry_);
    syscall(SYS_get_robust_list, 0, &previous_, &previous_size_);
    // If the system lacks this, a death shows as a timeout.
    syscall(SYS_set_robust_list, &head_, sizeof(head_));
  }

  RobustFutex(const RobustFutex&) = delete;
  RobustFutex& operator=(const RobustFutex&) = delete;
  ~RobustFutex() { syscall(SYS_set_robust_list, previous_, sizeof(head_)); }

 private:
  robust_list_head head_ = {.list = {&entry_}};
  robust_list entry_ = {&head_.list};
  robust_list_head* previous_ = nullptr;
  size_t previous_size_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Attachment>> Attachment::Offer(
    uint64_t name, const Segment::Layout& layout) {
  PARDEV_ASSIGN_OR_RETURN(Descriptor listener, Listen(name));
  PARDEV_ASSIGN_OR_RETURN(Descriptor file, Segment::CreateFile(layout));
  PARDEV_ASSIGN_OR_RETURN(std::unique_ptr<Segment> segment,
                          Segment::Map(file, layout));
  std::unique_ptr<Attachment> attachment(new Attachment(std::move(segment), 0));
  attachment->listener_ = std::move(listener);
  attachment->file_ = std::move(file);
  PARDEV_RETURN_IF_ERROR(attachment->Start());
  return attachment;
}

absl::StatusOr<std::unique_ptr<Attachment>> Attachment::Join(
    uint64_t name, const Segment::Layout& layout, int index,
    absl::Duration timeout) {
  Greeting greeting = {};
  PARDEV_ASSIGN_OR_RETURN(const Descriptor file,
                          Fetch(name, timeout, greeting));
  PARDEV_RETURN_IF_ERROR(distributed::CheckVersion(
      greeting.version, index, distributed::kProtocolVersion));
  if (greeting.processes != layout.processes) {
    return absl::InvalidArgumentError(absl::StrCat(
        "process 0 counts ", greeting.processes, " processes, but process ",
        index, " counts ", layout.processes));
  }
  PARDEV_ASSIGN_OR_RETURN(std::unique_ptr<Segment> segment,
                          Segment::Map(file, layout));
  std::unique_ptr<Attachment> attachment(
      new Attachment(std::move(segment), index));
  PARDEV_RETURN_IF_ERROR(attachment->Start());
  return attachment;
}

absl::Status Attachment::Start() {
  [[maybe_unused]] static const bool registered = [] {
    open_attachments = new OpenAttachments;
    on_exit(CloseAll, nullptr);
    // The child's copy may be locked, and lists the parent's.
    pthread_atfork(nullptr, nullptr,
                   [] { new (open_attachments) OpenAttachments; });
    return true;
  }();
  stop_ = Descriptor(eventfd(0, EFD_CLOEXEC));
  if (!stop_.is_open())
    return absl::ErrnoToStatus(errno, "cannot make an eventfd");
  std::promise<bool> promise;
  std::future<bool> claimed = promise.get_future();
  PARDEV_ASSIGN_OR_RETURN(
      thread_,
      Thread::Start(
          {.name = "pardev:member"},
          [this, promise = std::move(promise)]() mutable { Hold(promise); }));
  has_place_ = claimed.get();
  if (!has_place_) {
    return absl::AlreadyExistsError(
        absl::StrCat("another process has joined this job as process ", index_,
                     " already; give each process its own rank, and each job "
                     "its own MASTER_PORT"));
  }
  const std::scoped_lock lock(open_attachments->mutex);
  open_attachments->all.push_back(this);
  return absl::OkStatus();
}

Attachment::~Attachment() {
  if (fork_guard_.forked()) {
    Abandon(std::move(thread_));
    return;
  }
  if (has_place_) {
    Close();
    const std::scoped_lock lock(open_attachments->mutex);
    std::erase(open_attachments->all, this);
  }
  if (thread_ != nullptr) eventfd_write(stop_.descriptor(), 1);
}

void Attachment::Hold(std::promise<bool>& claimed) {
  std::atomic<uint32_t>& life = segment_->state(index_).life;
  const RobustFutex futex(life);
  uint32_t vacant = 0;
  claimed.set_value(life.compare_exchange_strong(vacant, gettid()));
  while (true) {
    pollfd events[] = {{stop_.descriptor(), POLLIN},
                       {listener_.descriptor(), POLLIN}};
    poll(events, 2, listener_.is_open() ? kAttachPollMilliseconds : -1);
    if (events[0].revents != 0) return;
    if (events[1].revents != 0) {
      HandOver(listener_, file_,
               {distributed::kProtocolVersion, segment_->processes()});
    } else if (listener_.is_open() && AllHaveAttached()) {
      listener_ = Descriptor();
      file_ = Descriptor();
    }
  }
}

bool Attachment::AllHaveAttached() const {
  for (int process = 0; process < segment_->processes(); ++process) {
    if (segment_->state(process).life.load() == 0) return false;
  }
  return true;
}

void Attachment::Close() {
  segment_->state(index_).closed.store(1);
  for (int process = 0; process < segment_->processes(); ++process)
    segment_->state(process).doorbell.Ring();
}

void Attachment::CloseAll(int exit_status, void* /*unused*/) {
  if (exit_status != 0) return;
  const std::scoped_lock lock(open_attachments->mutex);
  for (Attachment* attachment : open_attachments->all) attachment->Close();
}

distributed::PeerState Attachment::StateOf(int process) const {
  const ProcessState& state = segment_->state(process);
  // In this order, since a process closes and then ends.
  const bool has_ended = (state.life.load() & FUTEX_OWNER_DIED) != 0;
  if (state.closed.load() != 0) return distributed::PeerState::kClosed;
  return has_ended ? distributed::PeerState::kDead
                   : distributed::PeerState::kAlive;
}

}  // namespace pardev::internal::local
