// Collectives in place on arrays that are dense but not row-major, such as
// channels-last and Fortran ones. If every replica has the same layout, the
// order of the elements does not matter, and none needs a copy.

#ifndef PARDEV_PYTHON_SRC_CORE_LAYOUT_H_
#define PARDEV_PYTHON_SRC_CORE_LAYOUT_H_

#include <atomic>
#include <cstdint>
#include <stop_token>
#include <vector>

#include "hosts/eager/dlpack/foreign_array.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/parallel_device/parallel_device.h"
#include "python/src/core/collective.h"
#include "python/src/core/overlap.h"

namespace pardev::python {

// Lets the replicas of one execution agree, call by call, on whether to use
// their arrays in memory order. Across processes they never do: a row-major
// call, which asks nobody, could not be told from one that does.
class LayoutAgreement {
 public:
  explicit LayoutAgreement(const ParallelDevice& device)
      : is_local_(device.size() == device.global_size()),
        calls_(device.size()) {}

  // For each replica before each collective, under the GIL. `in_place` is the
  // array that is both its input and its `out`, or null.
  void Enter(int local_rank, Collective::Kind kind,
             const internal::dlpack::ForeignArray* in_place);

  // Whether all replicas use memory order for the call entered last. Blocks
  // until that is known, so call it without the GIL unless all have entered.
  bool UsesMemoryOrder(int local_rank, const std::stop_token& stop = {});

 private:
  struct Call {
    uint64_t number = 0;
    Shape strides;
    Region region;
  };

  // The first decision on a call stands.
  void Decide(uint64_t number, bool memory_order);

  bool is_local_;
  std::vector<Call> calls_;  // Each replica's latest.
  // Twice the number of the last call decided, plus 1 for memory order.
  std::atomic<uint64_t> decision_ = 0;
};

}  // namespace pardev::python

#endif  // PARDEV_PYTHON_SRC_CORE_LAYOUT_H_
