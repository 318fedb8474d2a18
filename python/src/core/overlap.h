// Memory that several replicas pass to one collective. Peers read and write
// each other's arrays at once, so one's `out` must not be another's input.

#ifndef PARDEV_PYTHON_SRC_CORE_OVERLAP_H_
#define PARDEV_PYTHON_SRC_CORE_OVERLAP_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <utility>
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

// Compares what the replicas of one execution, or of one of its groups, pass to
// their collectives. The GIL guards it.
class OverlapCheck {
 public:
  // One replica's arrays in one call. Destroy it once the call has ended,
  // before letting go of their memory.
  class Entry {
   public:
    Entry(OverlapCheck& check, int local_rank);
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry();

    // For each array before the replica joins the collective, which then cannot
    // move data until the last has been checked. INVALID_ARGUMENT names the two
    // ranks.
    absl::Status Add(Collective::Kind kind, const Region& input,
                     const Region& out);

   private:
    OverlapCheck& check_;
    int local_rank_;
    uint64_t begin_;  // The numbers of its arrays.
    uint64_t end_;
  };

  OverlapCheck(int first_rank, int size)
      : first_rank_(first_rank), ranks_(size) {}

  // For each replica that has split. Returns the check of its new group.
  OverlapCheck& Split(int local_rank, int color);

 private:
  struct Arrays {
    uint64_t number;  // The same in the replicas whose arrays pair up.
    Region input;
    Region out;
  };

  struct Rank {
    uint64_t next_number = 0;
    std::vector<Arrays> in_use;  // By number.
  };

  int first_rank_;
  std::vector<Rank> ranks_;
  std::map<std::pair<uint64_t, int>, std::unique_ptr<OverlapCheck>> groups_;
};

}  // namespace pardev::python

#endif  // PARDEV_PYTHON_SRC_CORE_OVERLAP_H_
