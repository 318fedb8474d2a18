#include "tests/parallel_device/fixture.h"

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace pardev::testing {

std::shared_ptr<Device> ParallelDeviceTest::Cpu(int index) {
  return context_->FindDevice(absl::StrCat("cpu:", index)).value();
}

std::shared_ptr<ParallelDevice> ParallelDeviceTest::MakeDevice(
    int size, const ParallelDeviceOptions& options) {
  std::vector<std::shared_ptr<Device>> components(size);
  for (int i = 0; i < size; ++i) components[i] = Cpu(i);
  return ParallelDevice::Create(components, options).value();
}

Tensor PackValues(ParallelDevice& device, const Values& values) {
  Tensors replicas;
  for (int i = 0; i < device.size(); ++i) {
    replicas.push_back(MakeTensor<int32_t>(*device.replica_devices()[i],
                                           values.at(device.first_rank() + i))
                           .value());
  }
  return ParallelTensor::Create(device, replicas).value();
}

Values ValuesOf(const absl::StatusOr<Tensor>& tensor) {
  Values values;
  for (const Tensor& replica :
       ParallelTensor::From(tensor.value())->replicas()) {
    values.push_back(ToVector<int32_t>(replica).value());
  }
  return values;
}

Tensor Zeros(Device& device, const TensorSpec& spec) {
  return device
      .CopyFromHost(spec, std::vector<std::byte>(spec.ByteSize().value()))
      .value();
}

void ExpectWorks(ParallelDevice& device) {
  const int size = device.global_size();
  Values ramp(size);
  for (int rank = 0; rank < size; ++rank) ramp[rank] = {rank + 1};
  EXPECT_EQ(ValuesOf(device.AllReduce(PackValues(device, ramp), Reduction::kSum,
                                      {.timeout = absl::Minutes(1)})),
            Values(device.size(), {size * (size + 1) / 2}));
}

void WaitUntil(const std::function<bool()>& condition) {
  const absl::Time deadline = absl::Now() + absl::Minutes(1);
  while (!condition()) {
    ASSERT_LT(absl::Now(), deadline) << "the condition never held";
    absl::SleepFor(absl::Milliseconds(1));
  }
}

absl::Status AwaitStop(Replica& replica) {
  WaitUntil([&] { return replica.stop_token().stop_requested(); });
  return absl::OkStatus();
}

std::function<absl::Status(Replica&)> StuckInCollective(
    std::atomic<int>& started) {
  return [&started](Replica& replica) {
    ++started;
    return replica.rank() + 1 == replica.size() ? AwaitStop(replica)
                                                : replica.Barrier();
  };
}

absl::Status DoNothing(Replica& /*replica*/) { return absl::OkStatus(); }

}  // namespace pardev::testing
