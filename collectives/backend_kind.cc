#include "pardev/collectives/backend_kind.h"

#include <cstddef>
#include <iterator>

#include "absl/strings/string_view.h"

namespace pardev {

absl::string_view BackendName(BackendKind kind) {
  static constexpr absl::string_view kNames[] = {"shared_memory", "cuda",
                                                 "nccl", "mpi"};
  const auto index = static_cast<size_t>(kind);
  return index < std::size(kNames) ? kNames[index] : "unknown";
}

}  // namespace pardev
