// Memory accesses of up to 16 bytes, for kernels.

#ifndef PARDEV_COLLECTIVES_CUDA_PACK_H_
#define PARDEV_COLLECTIVES_CUDA_PACK_H_

#include <cstddef>
#include <cstdint>

#include "gpu/host_device.h"

namespace pardev::internal::cuda {

inline constexpr size_t kPackBytes = 16;

// The elements that one thread handles.
struct Run {
  size_t begin;
  size_t size;
};

// Cuts an array into runs of kPackBytes, the first and last of which may be
// shorter, so that the others are aligned.
template <typename T>
class Runs {
 public:
  Runs(const void* array, size_t size)
      : skew_(reinterpret_cast<uintptr_t>(array) / sizeof(T) % kLanes),
        size_(size) {}

  size_t count() const { return (skew_ + size_ + kLanes - 1) / kLanes; }

  PARDEV_HOST_DEVICE Run operator[](size_t index) const {
    const size_t begin = index == 0 ? 0 : (index * kLanes) - skew_;
    const size_t end = ((index + 1) * kLanes) - skew_;
    return {begin, (end < size_ ? end : size_) - begin};
  }

 private:
  static constexpr size_t kLanes = kPackBytes / sizeof(T);

  size_t skew_;
  size_t size_;
};

// One run in registers. It moves in one access if it is whole and aligned, and
// otherwise element by element. Lanes past the run's end hold zero.
template <typename T>
struct alignas(kPackBytes) Pack {
  static constexpr size_t kLanes = kPackBytes / sizeof(T);

  PARDEV_HOST_DEVICE static Pack Load(const std::byte* array, Run run) {
    const T* const from = reinterpret_cast<const T*>(array) + run.begin;
    if (MovesAtOnce(from, run)) return *reinterpret_cast<const Pack*>(from);
    Pack pack = {};
    for (size_t i = 0; i < kLanes; ++i) {
      if (i < run.size) pack.lanes[i] = from[i];
    }
    return pack;
  }

  PARDEV_HOST_DEVICE void Store(std::byte* array, Run run) const {
    T* const to = reinterpret_cast<T*>(array) + run.begin;
    if (MovesAtOnce(to, run)) {
      *reinterpret_cast<Pack*>(to) = *this;
      return;
    }
    for (size_t i = 0; i < kLanes; ++i) {
      if (i < run.size) to[i] = lanes[i];
    }
  }

  PARDEV_HOST_DEVICE static bool MovesAtOnce(const T* address, Run run) {
    return run.size == kLanes &&
           reinterpret_cast<uintptr_t>(address) % kPackBytes == 0;
  }

  T lanes[kLanes];
};

}  // namespace pardev::internal::cuda

#endif  // PARDEV_COLLECTIVES_CUDA_PACK_H_
