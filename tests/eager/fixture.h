// A context with two CPU devices, and checks of tensors' values.

#ifndef PARDEV_TESTS_EAGER_FIXTURE_H_
#define PARDEV_TESTS_EAGER_FIXTURE_H_

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "gtest/gtest.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/parallel_tensor.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::testing {

// The value of a step that the test relies on. An error fails the test.
template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

// Whether `tensor` has exactly this type, shape and values.
template <typename T = float>
::testing::AssertionResult Is(
    const absl::StatusOr<Tensor>& tensor, const Shape& shape,
    const std::vector<std::type_identity_t<T>>& values) {
  if (!tensor.ok()) return ::testing::AssertionFailure() << tensor.status();
  const TensorSpec spec = Must((*tensor)->spec());
  if (spec == TensorSpec{DTypeOf<T>(), shape} &&
      Must(ToVector<T>(*tensor)) == values) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure()
         << "got " << spec.ToString() << " " << (*tensor)->Summary();
}

// Whether `tensor` is a parallel tensor of these scalars, each on its replica.
template <typename T = float>
::testing::AssertionResult Are(
    const absl::StatusOr<Tensor>& tensor,
    const std::vector<std::type_identity_t<T>>& scalars) {
  if (!tensor.ok()) return ::testing::AssertionFailure() << tensor.status();
  const ParallelTensor* parallel = ParallelTensor::From(*tensor);
  bool right =
      parallel != nullptr && parallel->replicas().size() == scalars.size();
  for (size_t rank = 0; right && rank < scalars.size(); ++rank) {
    const Tensor& part = parallel->replicas()[rank];
    right =
        Is<T>(part, {}, {scalars[rank]}) &&
        part->device() == parallel->parallel_device().replica_devices()[rank];
  }
  if (right) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "got " << (*tensor)->Summary();
}

// The shape function of an op whose outputs are like its inputs.
inline absl::StatusOr<TensorSpecs> LikeInputs(
    const Attributes& /*attributes*/, absl::Span<const TensorSpec> inputs) {
  return TensorSpecs(inputs.begin(), inputs.end());
}

class EagerTest : public ::testing::Test {
 protected:
  explicit EagerTest(const ContextOptions& options = {})
      : context_(Must(Context::Create(options))) {}

  // These two make tensors on cpu:0.
  template <typename T = float>
  Tensor Make(absl::Span<const std::type_identity_t<T>> values, Shape shape) {
    return Must(MakeTensor<T>(*cpu0_, values, std::move(shape)));
  }
  template <typename T = float>
  Tensor Scalar(std::type_identity_t<T> value) {
    return Must(MakeScalar<T>(*cpu0_, value));
  }

  // Registers a parallel device as "custom:0".
  std::shared_ptr<ParallelDevice> Parallel(
      const std::vector<std::string>& components = {"cpu:0", "cpu:1"},
      ParallelDeviceOptions options = {}) {
    return Must(context_->CreateParallelDevice("custom:0", components,
                                               std::move(options)));
  }

  std::unique_ptr<Context> context_;
  std::shared_ptr<Device> cpu0_ = Must(context_->FindDevice("cpu:0"));
  std::shared_ptr<Device> cpu1_ = Must(context_->FindDevice("cpu:1"));
};

}  // namespace pardev::testing

#endif  // PARDEV_TESTS_EAGER_FIXTURE_H_
