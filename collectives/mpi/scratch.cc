#include "collectives/mpi/scratch.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <new>

#include "device_thread/notifier.h"

namespace pardev::internal::mpi {

// MPI pins the pages of a long message, which costs less for huge ones.
std::byte* Scratch::Reserve(size_t bytes) {
  constexpr size_t kHugePage = 2 << 20;
  if (bytes_ != nullptr && bytes <= size_) return data();
  const size_t unit = bytes > kHugePage / 32 ? kHugePage : kCacheAlignment;
  const size_t size = (std::max<size_t>(bytes, 1) + unit - 1) / unit * unit;
  bytes_.reset(static_cast<std::byte*>(std::aligned_alloc(unit, size)));
  if (bytes_ == nullptr) throw std::bad_alloc();
  if (unit == kHugePage) madvise(data(), size, MADV_HUGEPAGE);
  size_ = size;
  return data();
}

}  // namespace pardev::internal::mpi
