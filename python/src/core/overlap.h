// Memory that several replicas pass to one collective. Peers read and write
// each other's arrays at once, so one's `out` must not be another's input.

#ifndef PARDEV_PYTHON_SRC_CORE_OVERLAP_H_
#define PARDEV_PYTHON_SRC_CORE_OVERLAP_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "hosts/eager/dlpack/foreign_array.h"
#include "pardev/parallel_device/tensor.h"
#include "python/src/core/collective.h"

namespace pardev::python {

// The memory of an array. The default is none.
class Region {
 public:
  Region() = default;
  explicit Region(const internal::dlpack::ForeignArray& array);
  // None, unless `tensor` is a value in host memory.
  explicit Region(const Tensor& tensor);

  bool operator==(const Region&) const = default;

  // These differ only for strided arrays, which may lie in each other's gaps.
  bool MayOverlap(const Region& other) const;
  bool SurelyOverlaps(const Region& other) const;

 private:
  bool HoldsAnEndOf(const Region& other) const;

  const std::byte* first_ = nullptr;  // The first element.
  uintptr_t begin_ = 0;
  uintptr_t end_ = 0;
  bool has_gaps_ = false;
  bool dense_ = true;
};

// Compares what the replicas of one execution pass to their collectives. The
// GIL guards it.
class OverlapCheck {
 public:
  OverlapCheck(int first_rank, int size)
      : first_rank_(first_rank), calls_(size) {}

  // For each replica before it joins a collective, which then cannot move data
  // until the last has been checked. INVALID_ARGUMENT names the two ranks.
  absl::Status Enter(int local_rank, Collective::Kind kind, const Region& input,
                     const Region& out);

  // For each replica whose call has ended, before it lets go of the memory.
  void Leave(int local_rank) {
    calls_[local_rank].input = calls_[local_rank].out = Region();
  }

 private:
  struct Call {
    uint64_t number = 0;
    Region input;
    Region out;
  };

  int first_rank_;
  std::vector<Call> calls_;  // Each replica's latest.
};

}  // namespace pardev::python

#endif  // PARDEV_PYTHON_SRC_CORE_OVERLAP_H_
