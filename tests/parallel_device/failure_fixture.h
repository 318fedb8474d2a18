// The fixture of the failure suite, which runs on several kinds of device.

#ifndef PARDEV_TESTS_PARALLEL_DEVICE_FAILURE_FIXTURE_H_
#define PARDEV_TESTS_PARALLEL_DEVICE_FAILURE_FIXTURE_H_

#include <array>
#include <cstdint>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/strings/substitute.h"
#include "collectives/nccl/nccl_factory.h"
#include "gtest/gtest.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/parallel_device/parallel_device.h"

namespace pardev::testing {

struct Layout {
  friend std::ostream& operator<<(std::ostream& out, const Layout& layout) {
    return out << layout.name;
  }

  const char* name;
  std::array<const char*, 4> devices;
  BackendKind backend;
  // If set, the processes that share a device of `size` replicas.
  ProcessGroup (*processes)(int size) = nullptr;
};

// Each program that links the suite defines this.
std::vector<Layout> Layouts();

// Its helpers throw on an error, which fails the test.
class FailureTest : public ::testing::TestWithParam<Layout> {
 protected:
  void SetUp() override {
    for (const char* name : GetParam().devices) {
      const auto device = context_->FindDevice(name);
      // A machine may have fewer GPUs. Any other error is a fault.
      if (absl::IsNotFound(device.status())) GTEST_SKIP() << device.status();
      ASSERT_TRUE(device.ok()) << device.status();
    }
    if (GetParam().backend == BackendKind::kNccl) {
      const absl::Status loads = internal::CheckNcclLoads();
      if (absl::IsUnimplemented(loads)) GTEST_SKIP() << loads;  // Not built.
      ASSERT_TRUE(loads.ok()) << loads;
    }
  }

  std::shared_ptr<Device> Component(int index) {
    return context_->FindDevice(GetParam().devices.at(index)).value();
  }

  // Over the first `size` components.
  std::shared_ptr<ParallelDevice> MakeDevice(
      int size, ParallelDeviceOptions options = {}) {
    if (GetParam().processes != nullptr) {
      options.processes = GetParam().processes(size);
    }
    const ProcessGroup& processes = options.processes;
    const Shard own = ShardOf(size, processes.index(), processes.size());
    std::vector<std::shared_ptr<Device>> components(own.size);
    for (int i = 0; i < own.size; ++i) components[i] = Component(own.begin + i);
    if (processes.size() == 1 || GetParam().backend == BackendKind::kNccl) {
      options.backend = GetParam().backend;
    }
    return ParallelDevice::Create(components, options).value();
  }

  // `text` with the components' names in place of $0, $1 and $2.
  std::string Named(absl::string_view text) {
    return absl::Substitute(text, Component(0)->name(), Component(1)->name(),
                            Component(2)->name());
  }

  // A tensor in the memory that the communicator of `rank` works on.
  Tensor RawBuffer(int rank, const std::vector<int32_t>& values) {
    const auto device = GetParam().backend == BackendKind::kSharedMemory
                            ? context_->FindDevice("cpu:0").value()
                            : Component(rank);
    return MakeTensor<int32_t>(*device, values).value();
  }
  static void* Writable(const Tensor& buffer) {
    return const_cast<void*>(buffer->data());
  }

 private:
  const std::unique_ptr<Context> context_ = Context::Create().value();
};

}  // namespace pardev::testing

#endif  // PARDEV_TESTS_PARALLEL_DEVICE_FAILURE_FIXTURE_H_
