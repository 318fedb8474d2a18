#ifndef PARDEV_TESTS_TRAINING_FIXTURE_H_
#define PARDEV_TESTS_TRAINING_FIXTURE_H_

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::testing {

using Values = std::vector<double>;
using PerReplica = std::vector<Values>;

// The value, for use within an expression. An error throws, failing the test.
template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

inline Values ValuesOf(const Tensor& tensor) {
  return Must(ToVector<double>(tensor));
}

inline PerReplica ComponentsOf(const ParallelDevice& device,
                               const Tensor& tensor) {
  PerReplica values;
  for (const Tensor& component : Must(device.Unpack(tensor))) {
    values.push_back(ValuesOf(component));
  }
  return values;
}

inline Tensor PackVectors(ParallelDevice& device, const PerReplica& values) {
  Tensors components;
  for (size_t i = 0; i < values.size(); ++i) {
    components.push_back(
        Must(MakeTensor<double>(*device.components()[i], values[i])));
  }
  return Must(device.Pack(components));
}

inline Tensor NewVariable(Device& device, const Values& values) {
  return Must(
      ops::MakeVariable(device, Must(MakeTensor<double>(device, values))));
}

inline PerReplica ReadComponents(ParallelDevice& device,
                                 const Tensor& variable) {
  return ComponentsOf(device, Must(ops::ReadVariable(device, variable)));
}

class TrainingTest : public ::testing::Test {
 protected:
  Context& context() { return *context_; }
  Device& cpu() { return *cpu_; }

  Tensor Vector(const Values& values) {
    return Must(MakeTensor<double>(cpu(), values));
  }

  // The context keeps it.
  ParallelDevice& Parallel(int size, ParallelDeviceOptions options = {}) {
    std::vector<std::string> names(size);
    for (int i = 0; i < size; ++i) names[i] = absl::StrCat("cpu:", i);
    return On(names, std::move(options));
  }
  ParallelDevice& On(const std::vector<std::string>& names,
                     ParallelDeviceOptions options = {}) {
    return *Must(context_->CreateParallelDevice(
        absl::StrCat("custom:", parallel_devices_++), names,
        std::move(options)));
  }

 private:
  std::unique_ptr<Context> context_ = Must(Context::Create());
  std::shared_ptr<Device> cpu_ = Must(context_->FindDevice("cpu:0"));
  int parallel_devices_ = 0;
};

}  // namespace pardev::testing

#endif  // PARDEV_TESTS_TRAINING_FIXTURE_H_
