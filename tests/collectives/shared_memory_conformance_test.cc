#include "absl/status/statusor.h"
#include "gtest/gtest.h"
#include "pardev/collectives/communicator.h"
#include "tests/collectives/conformance.h"
#include "tests/collectives/host_backend.h"

namespace pardev::test {
namespace {

class SharedMemory : public HostBackend {
  absl::StatusOr<Communicators> Create(int ranks) const override {
    return CreateSharedMemoryCommunicators(ranks);
  }
};

PARDEV_CONFORMANCE_SUITE(SharedMemory);

}  // namespace
}  // namespace pardev::test
