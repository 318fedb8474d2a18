// The processes that run the tests together. Each transport has a main.cc that
// defines these.

#ifndef PARDEV_TESTS_PROCESSES_WORLD_H_
#define PARDEV_TESTS_PROCESSES_WORLD_H_

#include <sys/resource.h>

#include <optional>

#include "gtest/gtest.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/collectives/process_group.h"
#include "pardev/parallel_device/parallel_device.h"

namespace pardev::testing {

const ProcessGroup& World();

// The first `count` processes, or all if there are fewer. Unset in the others.
std::optional<ProcessGroup> FirstProcesses(int count);

// Blocks until every process has called it. Returns the `value` of `process`.
int ValueOf(int process, int value);

// What selects the transport under test: nothing, for shared memory.
std::optional<BackendKind> ForcedBackend();

inline BackendKind HostBackendKind() {
  return ForcedBackend().value_or(BackendKind::kSharedMemory);
}

// `options`, for a device that spans the world over that transport.
inline ParallelDeviceOptions Spanning(ParallelDeviceOptions options = {}) {
  options.processes = World();
  options.backend = ForcedBackend();
  return options;
}

// While it lives, this process cannot make a file as large as a group's memory.
class NoSharedMemory {
 public:
  NoSharedMemory() {
    getrlimit(RLIMIT_FSIZE, &outer_);
    const rlimit limit = {8 << 20, outer_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  NoSharedMemory(const NoSharedMemory&) = delete;
  NoSharedMemory& operator=(const NoSharedMemory&) = delete;
  ~NoSharedMemory() { setrlimit(RLIMIT_FSIZE, &outer_); }

 private:
  rlimit outer_ = {};
};

// Runs the tests that the flags select, with all processes in the same one.
// Returns the exit status.
inline int RunTestsTogether(int argc, char** argv) {
  class BarrierBetweenTests : public ::testing::EmptyTestEventListener {
    void OnTestStart(const ::testing::TestInfo& /*test*/) override {
      ValueOf(0, 0);
    }
  };
  ::testing::InitGoogleTest(&argc, argv);
  ::testing::UnitTest& tests = *::testing::UnitTest::GetInstance();
  tests.listeners().Append(new BarrierBetweenTests);
  const int result = RUN_ALL_TESTS();
  return tests.test_to_run_count() == 0 ? 1 : result;
}

}  // namespace pardev::testing

#endif  // PARDEV_TESTS_PROCESSES_WORLD_H_
