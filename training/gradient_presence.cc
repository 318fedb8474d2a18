#include "training/gradient_presence.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/replica.h"

namespace pardev::internal {
namespace {

// Returns every replica's `value`, which travels as a row count. They must
// agree on `common`, and the product may be up to kMaxElements.
absl::StatusOr<std::vector<int64_t>> Exchange(Replica& replica, int64_t value,
                                              int64_t common) {
  PARDEV_ASSIGN_OR_RETURN(Communicator* const peers, replica.communicator());
  return peers->AllGatherRows({DType::kBool, {value, common}});
}

}  // namespace

absl::StatusOr<GradientPresence> ReduceGradientPresence(Replica& replica,
                                                        GradientPresence own) {
  const int64_t variables = std::ssize(own.present);
  bool complete = std::ranges::count(own.present, true) == variables;
  PARDEV_ASSIGN_OR_RETURN(
      const std::vector<int64_t> reports,
      Exchange(replica, (2 * own.examples) + (complete ? 1 : 0), variables + own.blends));
  GradientPresence all = {.present = std::move(own.present),
                          .blends = own.blends};
  for (const int64_t report : reports) {
    all.examples += report / 2;
    complete |= report % 2 != 0;
  }
  if (complete) {
    all.present.assign(variables, true);
    return all;
  }
  constexpr int64_t kFlagsPerCall = 48;
  for (int64_t first = 0; first < variables; first += kFlagsPerCall) {
    const int64_t count = std::min(kFlagsPerCall, variables - first);
    int64_t flags = 0;
    for (int64_t i = 0; i < count; ++i) {
      if (all.present[first + i]) flags |= int64_t{1} << i;
    }
    PARDEV_ASSIGN_OR_RETURN(const std::vector<int64_t> others,
                            Exchange(replica, flags, 1));
    for (const int64_t theirs : others) flags |= theirs;
    for (int64_t i = 0; i < count; ++i) {
      all.present[first + i] = ((flags >> i) & 1) != 0;
    }
  }
  return all;
}

absl::StatusOr<bool> AllAgree(Replica& replica, uint64_t value) {
  const auto own = static_cast<int64_t>(value % kMaxElements);
  PARDEV_ASSIGN_OR_RETURN(const std::vector<int64_t> all,
                          Exchange(replica, own, 1));
  return std::ranges::count(all, own) == std::ssize(all);
}

}  // namespace pardev::internal
