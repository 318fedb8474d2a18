// How a kernel reports a bad value without stopping. A trap would make the GPU
// unusable until the process ends.

#ifndef PARDEV_HOSTS_EAGER_CUDA_FAULT_RECORD_H_
#define PARDEV_HOSTS_EAGER_CUDA_FAULT_RECORD_H_

#include <atomic>
#include <cstdint>

#include "gpu/host_device.h"

namespace pardev::internal::gpu {

enum class Fault : uint64_t {
  kNone,
  kDiv,
  kGather,
  kGatherGrad,
  kCrossEntropy,
};

struct FaultDetails {
  uint64_t index = 0;
  uint64_t is_negative = 0;
  uint64_t limit = 0;
};

// Lies in pinned host memory, which kernels write and the host reads. The two
// share no atomic updates, so it takes only loads and stores of whole words.
// Of faults found at the same moment, any may give each word.
class FaultRecord {
 public:
  // Keeps an earlier fault.
  PARDEV_HOST_DEVICE void Report(Fault fault, FaultDetails details = {}) {
    if (Load(fault_) != 0) return;
    Store(details_.index, details.index);
    Store(details_.is_negative, details.is_negative);
    Store(details_.limit, details.limit);
    Store(fault_, static_cast<uint64_t>(fault));
  }

  Fault fault() { return static_cast<Fault>(Load(fault_)); }
  FaultDetails details() {
    return {Load(details_.index), Load(details_.is_negative),
            Load(details_.limit)};
  }
  void Clear() { Store(fault_, 0); }

 private:
  PARDEV_HOST_DEVICE static uint64_t Load(uint64_t& word) {
#ifdef __CUDA_ARCH__
    return *static_cast<volatile uint64_t*>(&word);
#else
    return std::atomic_ref(word).load();
#endif
  }

  PARDEV_HOST_DEVICE static void Store(uint64_t& word, uint64_t value) {
#ifdef __CUDA_ARCH__
    *static_cast<volatile uint64_t*>(&word) = value;
    __threadfence_system();
#else
    std::atomic_ref(word).store(value);
#endif
  }

  uint64_t fault_ = 0;
  FaultDetails details_;
};

}  // namespace pardev::internal::gpu

#endif  // PARDEV_HOSTS_EAGER_CUDA_FAULT_RECORD_H_
