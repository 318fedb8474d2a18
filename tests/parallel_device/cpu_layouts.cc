#include <vector>

#include "pardev/collectives/backend_kind.h"
#include "tests/parallel_device/failure_fixture.h"

namespace pardev::testing {

std::vector<Layout> Layouts() {
  return {{"Cpus",
           {"cpu:0", "cpu:1", "cpu:2", "cpu:3"},
           BackendKind::kSharedMemory}};
}

}  // namespace pardev::testing
