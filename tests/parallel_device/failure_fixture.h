// The fixture of the failure suite, which runs on several kinds of device.

#ifndef PARDEV_TESTS_PARALLEL_DEVICE_FAILURE_FIXTURE_H_
#define PARDEV_TESTS_PARALLEL_DEVICE_FAILURE_FIXTURE_H_

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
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
#include "tests/parallel_device/fixture.h"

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
  // The back end to force if they are several.
  std::optional<BackendKind> between_processes;
};

// Each program that links the suite defines this.
std::vector<Layout> Layouts();

// Its helpers throw on an error, which fails the test.
class FailureTest : public ::testing::TestWithParam<Layout> {
 protected:
  using Part = std::function<absl::Status(Replica&)>;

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
    options.backend = processes.size() == 1 ? GetParam().backend
                                            : GetParam().between_processes;
    return ParallelDevice::Create(components, options).value();
  }

  // Runs one part on each replica, then checks that the device has recovered.
  absl::Status RunParts(const std::vector<Part>& parts,
                        const CallOptions& options = {}) {
    const auto device = MakeDevice(static_cast<int>(parts.size()));
    absl::Status status = device->Run(
        [&](Replica& replica) { return parts[replica.rank()](replica); },
        options);
    ExpectWorks(*device);
    return device->size() == device->global_size() ? status
                                                   : WithoutPlaces(status);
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
  // Across processes, " in process 1 on node7" follows each device's name.
  static absl::Status WithoutPlaces(const absl::Status& status) {
    std::string text(status.message());
    for (size_t at = 0;
         (at = text.find(" in process ")) != std::string::npos;) {
      text.erase(at, text.find(')', at) - at);
    }
    return {status.code(), text};
  }

  const std::unique_ptr<Context> context_ = Context::Create().value();
};

}  // namespace pardev::testing

#endif  // PARDEV_TESTS_PARALLEL_DEVICE_FAILURE_FIXTURE_H_
