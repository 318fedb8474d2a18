// The conformance suite's view of a back end over host memory.

#ifndef PARDEV_TESTS_COLLECTIVES_HOST_BACKEND_H_
#define PARDEV_TESTS_COLLECTIVES_HOST_BACKEND_H_

#include <cstddef>
#include <fstream>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pardev/collectives/communicator.h"
#include "pardev/device_thread/status_macros.h"
#include "tests/collectives/conformance.h"
#include "tests/collectives/reference.h"

namespace pardev::test {

class HostBuffer : public Buffer {
 public:
  explicit HostBuffer(size_t size) : bytes_(new char[size]) {}

  std::byte* data() override {
    return reinterpret_cast<std::byte*>(bytes_.get());
  }
  void Upload(size_t offset, ByteView bytes) override {
    bytes.copy(&bytes_[offset], bytes.size());
  }
  Bytes Download(size_t offset, size_t size) override {
    return {&bytes_[offset], size};
  }

 private:
  std::unique_ptr<char[]> bytes_;
};

// What the machine has free, within the container's limit.
inline size_t AvailableMemory() {
  std::ifstream meminfo("/proc/meminfo");
  std::string word;
  while (meminfo >> word && word != "MemAvailable:") {
  }
  size_t kibibytes = 0;
  meminfo >> kibibytes;
  size_t limit = 0;
  const bool limited = !!(std::ifstream("/sys/fs/cgroup/memory.max") >> limit);
  return limited && limit < kibibytes * 1024 ? limit : kibibytes * 1024;
}

class HostBackend : public Backend {
 public:
  bool CanRun(int ranks, size_t bytes) const override {
    // A third is left for everything else.
    return ranks * bytes <= AvailableMemory() / 3 * 2;
  }

  absl::Status RunRanks(
      int ranks, absl::FunctionRef<void(Communicator&)> body) const override {
    PARDEV_ASSIGN_OR_RETURN(const auto group, Create(ranks));
    std::vector<std::jthread> threads;
    threads.reserve(ranks);
    for (const auto& communicator : group) {
      threads.emplace_back([body, end = communicator.get()] { body(*end); });
    }
    return absl::OkStatus();
  }

  std::unique_ptr<Buffer> Allocate(size_t size) const override {
    return std::make_unique<HostBuffer>(size);
  }

 protected:
  using Communicators = std::vector<std::unique_ptr<Communicator>>;

  // Those of the group's ranks that are in this process.
  virtual absl::StatusOr<Communicators> Create(int ranks) const = 0;
};

}  // namespace pardev::test

#endif  // PARDEV_TESTS_COLLECTIVES_HOST_BACKEND_H_
