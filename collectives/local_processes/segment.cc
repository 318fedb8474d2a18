#include "collectives/local_processes/segment.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <ctime>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"

namespace pardev::internal::local {

namespace {

constexpr size_t kPageBytes = 4096;
constexpr size_t kLeastSlotBytes = 1 << 20;
constexpr size_t kLargestElementBytes = 16;

size_t WholePages(size_t bytes) {
  return (bytes + kPageBytes - 1) / kPageBytes * kPageBytes;
}

}  // namespace

void Doorbell::Sleep(uint32_t alarm, absl::Duration timeout) {
  const timespec limit = absl::ToTimespec(timeout);
  syscall(SYS_futex, &word_, FUTEX_WAIT, alarm, &limit);
}

void Doorbell::Wake() {
  uint32_t word = word_.load();
  if ((word & kArmed) != 0 && word_.compare_exchange_strong(word, word + 1)) {
    syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX);
  }
}

// A slot has room for an element from each local rank to each rank.
Segment::Layout Segment::Layout::For(int processes, int ranks,
                                     int most_local_ranks) {
  return {processes,
          std::max(kLeastSlotBytes, WholePages(kLargestElementBytes * ranks *
                                               most_local_ranks))};
}

Segment::Offsets::Offsets(const Layout& layout) {
  const size_t processes = layout.processes;
  links = processes * sizeof(ProcessState);
  rings = WholePages(links + (processes * processes));
  slots = WholePages(rings + (processes * processes * sizeof(Ring)));
  buffers = slots + (processes * kSlots * layout.slot_bytes);
  end = buffers + (processes * kBuffers * kBufferBytes);
}

absl::StatusOr<Descriptor> Segment::CreateFile(const Layout& layout) {
  const size_t bytes = Offsets(layout).end;
  // Past this limit, the kernel would send a signal that ends the process.
  if (rlimit limit = {};
      getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "shared memory needs a file of ", bytes, " bytes; raise `ulimit -f`"));
  }
  Descriptor file(memfd_create("pardev", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file.is_open() ||
      ftruncate(file.descriptor(), static_cast<off_t>(bytes)) != 0 ||
      fcntl(file.descriptor(), F_ADD_SEALS,
            F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return absl::ErrnoToStatus(errno, "cannot make shared memory");
  }
  return file;
}

absl::StatusOr<std::unique_ptr<Segment>> Segment::Map(const Descriptor& file,
                                                      const Layout& layout) {
  std::unique_ptr<Segment> segment(new Segment(layout));
  const size_t bytes = segment->offsets_.end;
  struct stat info = {};
  const int seals = fcntl(file.descriptor(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 ||
      fstat(file.descriptor(), &info) != 0 ||
      std::cmp_not_equal(info.st_size, bytes)) {
    return absl::FailedPreconditionError(
        "the memory that process 0 offers is not that of this group");
  }
  void* const base = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED,
                          file.descriptor(), 0);
  if (base == MAP_FAILED)
    return absl::ErrnoToStatus(errno, "cannot map shared memory");
  segment->base_ = static_cast<std::byte*>(base);
  // A core dump would allocate every page.
  madvise(base, bytes, MADV_DONTDUMP);
  return segment;
}

Segment::~Segment() {
  if (base_ != nullptr) munmap(base_, offsets_.end);
}

absl::Status DamageError() {
  return absl::DataLossError(
      "the memory that the processes share is damaged; look for a stray write "
      "in one of them");
}

}  // namespace pardev::internal::local
