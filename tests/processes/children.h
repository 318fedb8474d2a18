// Processes that a test forks for itself. The test's own process starts no
// thread, and joins no group.

#ifndef PARDEV_TESTS_PROCESSES_CHILDREN_H_
#define PARDEV_TESTS_PROCESSES_CHILDREN_H_

#include <sys/mman.h>
#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <new>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/process_group.h"
#include "pardev/parallel_device/parallel_device.h"
#include "tests/support/status_matchers.h"  // IWYU pragma: export
#include "tests/training/idx_files.h"

namespace pardev::testing {

// A value that children share with their parent.
template <typename T>
class Shared {
 public:
  Shared() = default;
  Shared(const Shared&) = delete;
  Shared& operator=(const Shared&) = delete;
  ~Shared() { munmap(value_, sizeof(T)); }

  T& operator*() const { return *value_; }
  T* operator->() const { return value_; }

 private:
  T* const value_ = new (mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE,
                              MAP_SHARED | MAP_ANONYMOUS, -1, 0)) T();
};

// Calls `body(index)` in each of `count` children. A failed expectation there,
// a crash, or two minutes without an end, fails the test.
class Children {
 public:
  Children(int count, const std::function<void(int index)>& body);
  Children(const Children&) = delete;
  Children& operator=(const Children&) = delete;
  ~Children();  // Waits for them.

  void Signal(int index, int signal);

  // Ends a child at once, without destructors.
  [[noreturn]] static void Leave();

 private:
  std::vector<pid_t> pids_;
  std::vector<bool> killed_;
};

// Children that have formed a group through a file store.
class Job {
 public:
  Job(int size, const std::function<void(const ProcessGroup&)>& body);

  void Signal(int index, int signal) { children_.Signal(index, signal); }

 private:
  TemporaryFolder folder_;
  Children children_;
};

// These two throw on an error. Each gives the process one rank.
std::unique_ptr<Communicator> Connect(const ProcessGroup& processes,
                                      const CommunicatorOptions& options = {});
std::shared_ptr<ParallelDevice> DeviceOver(const ProcessGroup& processes);

// Sums `count` copies of rank + `salt`. A wrong result fails the test.
absl::Status Sum(Communicator& peers, int count = 1, int salt = 0);

// Polls until `condition` holds. Fails the test after a minute.
void Await(const std::function<bool()>& condition);

// Where this process has mapped pardev's shared memory.
std::vector<absl::Span<std::byte>> Mappings();

}  // namespace pardev::testing

#endif  // PARDEV_TESTS_PROCESSES_CHILDREN_H_
