#include "hosts/eager/variable.h"

#include <limits>
#include <thread>
#include <vector>

#include "gtest/gtest.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/tensor.h"
#include "tests/eager/fixture.h"
#include "tests/support/status_matchers.h"

namespace pardev::testing {
namespace {

class VariableTest : public EagerTest {
 protected:
  Tensor NewVariable(const Tensor& value) {
    return Must(ops::MakeVariable(cpu_, value));
  }
  Tensor Read(const Tensor& variable) {
    return Must(ops::ReadVariable(*context_, variable));
  }

  Device& cpu_ = *cpu0_;
};

TEST_F(VariableTest, LivesFromAssignmentToDestruction) {
  const Tensor variable = Must(ops::MakeVariable(cpu_));
  EXPECT_EQ(variable->dtype(), DType::kResource);
  EXPECT_EQ(Must(variable->shape()), Shape());
  EXPECT_ERROR(ops::ReadVariable(cpu_, variable), kFailedPrecondition,
               "no value");
  EXPECT_ERROR(ops::AssignAddVariable(cpu_, variable, Scalar(1)),
               kFailedPrecondition, "no value");
  EXPECT_OK(ops::AssignVariable(cpu_, variable, Scalar(20)));
  EXPECT_OK(ops::AssignAddVariable(cpu_, variable, Scalar(3)));
  EXPECT_TRUE(Is(Read(variable), {}, {23}));
  EXPECT_EQ(variable->Summary(), "23");
  EXPECT_OK(ops::DestroyVariable(cpu_, variable));
  EXPECT_ERROR(ops::ReadVariable(cpu_, variable), kNotFound, "destroyed");
  EXPECT_ERROR(ops::AssignVariable(cpu_, variable, Scalar(1)), kNotFound,
               "destroyed");
}

TEST_F(VariableTest, RefusesWhatDoesNotFit) {
  const Tensor variable = NewVariable(Scalar(1));
  EXPECT_ERROR(ops::AssignVariable(cpu_, variable, Make({1}, {1})),
               kInvalidArgument, "float32[]", "float32[1]");
  EXPECT_ERROR(ops::AssignAddVariable(cpu_, variable, Scalar<double>(1)),
               kInvalidArgument, "float64");
  EXPECT_ERROR(ops::AssignVariable(cpu_, variable, variable), kInvalidArgument,
               "read the variable");
  EXPECT_ERROR(ops::Neg(cpu_, variable), kInvalidArgument, "read the variable");
  EXPECT_ERROR(ToScalar<float>(variable), kInvalidArgument,
               "read the variable");
  EXPECT_ERROR(ops::ReadVariable(cpu_, Scalar(1)), kInvalidArgument,
               "must be a variable");
  EXPECT_ERROR(
      cpu_.Execute({"VarHandleOp", {{"dtype", DType::kInt32}}}, {Scalar(1)}),
      kInvalidArgument, "int32[]");
  EXPECT_TRUE(Is(Read(variable), {}, {1}));
}

TEST_F(VariableTest, UpdatesInPlaceUnlessShared) {
  const Tensor one = Make({1, 1}, {2});
  const Tensor variable = NewVariable(one);
  EXPECT_EQ(Read(variable)->data(), one->data());
  EXPECT_OK(ops::AssignAddVariable(cpu_, variable, one));
  EXPECT_TRUE(Is(one, {2}, {1, 1}));

  const void* memory = Read(variable)->data();
  EXPECT_OK(ops::AssignAddVariable(cpu_, variable, one));
  EXPECT_EQ(Read(variable)->data(), memory);

  const Tensor view = Must(ops::Reshape(cpu_, Read(variable), {1, 2}));
  EXPECT_OK(ops::AssignAddVariable(cpu_, variable, one));
  EXPECT_TRUE(Is(view, {1, 2}, {3, 3}));
  EXPECT_TRUE(Is(Read(variable), {2}, {4, 4}));

  const Tensor of_view = NewVariable(Must(ops::Reshape(cpu_, view, {2})));
  EXPECT_OK(ops::AssignAddVariable(cpu_, of_view, one));
  EXPECT_TRUE(Is(view, {1, 2}, {3, 3}));
}

TEST_F(VariableTest, CopyInGivesAReadOnlySnapshot) {
  for (Device* device : {cpu0_.get(), cpu1_.get()}) {
    const Tensor variable = NewVariable(Scalar(1));
    const Tensor snapshot = Must(device->CopyIn(variable));
    EXPECT_EQ(snapshot->device().get(), device);
    EXPECT_OK(ops::AssignAddVariable(cpu_, variable, Scalar(1)));
    EXPECT_TRUE(Is(Read(snapshot), {}, {1}));
    EXPECT_ERROR(ops::AssignVariable(*device, snapshot, Scalar(5)),
                 kInvalidArgument,
                 "create the variable on the parallel device");
    EXPECT_ERROR(ops::AssignAddVariable(*device, snapshot, Scalar(5)),
                 kInvalidArgument, "read-only");
    EXPECT_ERROR(ops::DestroyVariable(*device, snapshot), kInvalidArgument,
                 "read-only");
    EXPECT_TRUE(Is(Read(variable), {}, {2}));
  }
}

TEST_F(VariableTest, ConcurrentUpdatesAreAtomic) {
  constexpr int kSteps = 500;
  const Tensor ones = Must(ops::Fill(cpu_, {DType::kFloat32, {100}}, 1));
  const Tensor variable = NewVariable(Must(ops::ZerosLike(cpu_, ones)));
  const Tensor velocity = NewVariable(ones);
  {
    const std::jthread adder([&] {
      for (int i = 0; i < kSteps; ++i) {
        EXPECT_OK(ops::AssignAddVariable(cpu_, variable, ones));
      }
    });
    const std::jthread stepper([&] {
      for (int i = 0; i < kSteps; ++i) {
        EXPECT_OK(ops::ApplyMomentum(cpu_, {variable, velocity, ones},
                                     {.learning_rate = -1}));
      }
    });
    for (int i = 0; i < kSteps; ++i) {
      const std::vector<float> values = Must(ToVector<float>(Read(variable)));
      EXPECT_EQ(values, std::vector<float>(100, values[0]));
    }
  }
  EXPECT_TRUE(Is(Read(variable), {100}, std::vector<float>(100, 2 * kSteps)));
}

TEST_F(VariableTest, ApplyMomentumUpdatesEveryTriple) {
  const Tensor w = NewVariable(Make({8, 16}, {2}));
  const Tensor w_velocity = NewVariable(Make({0, 4}, {2}));
  const Tensor b = NewVariable(Scalar<double>(1));
  const Tensor b_velocity = NewVariable(Scalar<double>(0));
  const Tensors triples = {w, w_velocity, Make({4, 2}, {2}),
                           b, b_velocity, Scalar<double>(-8)};
  const ops::MomentumOptions options = {
      .learning_rate = 0.25, .momentum = 0.5, .synchronized = true};
  const Tensor before = Read(w);
  EXPECT_OK(ops::ApplyMomentum(cpu_, triples, options));
  const void* memory = Read(w)->data();
  EXPECT_OK(ops::ApplyMomentum(cpu_, triples, options));
  EXPECT_TRUE(Is(Read(w_velocity), {2}, {6, 4}));
  EXPECT_TRUE(Is(Read(w), {2}, {5.5, 14}));
  EXPECT_TRUE(Is<double>(Read(b), {}, {6}));
  EXPECT_TRUE(Is(before, {2}, {8, 16}));
  EXPECT_EQ(Read(w)->data(), memory);
}

TEST_F(VariableTest, AFailedApplyMomentumChangesNothing) {
  const Tensor w = NewVariable(Scalar(1));
  const Tensor v = NewVariable(Scalar(0));
  const Tensor g = Scalar(1);
  const ops::MomentumOptions options = {.learning_rate = 1};
  EXPECT_ERROR(
      ops::ApplyMomentum(cpu_, {w, v, g, w, v, Make({1}, {1})}, options),
      kInvalidArgument, "triple 1", "float32[1]");
  EXPECT_ERROR(ops::ApplyMomentum(cpu_, {w, v}, options), kInvalidArgument,
               "triples");
  EXPECT_ERROR(ops::ApplyMomentum(cpu_, {w, w, g}, options), kInvalidArgument,
               "its own velocity");
  EXPECT_ERROR(ops::ApplyMomentum(
                   cpu_, {w, v, g},
                   {.learning_rate = std::numeric_limits<double>::infinity()}),
               kInvalidArgument, "finite");
  EXPECT_TRUE(Is(Read(w), {}, {1}));
  EXPECT_TRUE(Is(Read(v), {}, {0}));
}

// As when another thread uses a variable while ApplyMomentum is at its barrier.
TEST_F(VariableTest, AClaimedVariableSharesNoMemory) {
  const Tensor variable = NewVariable(Scalar(1));
  const auto access = Must(internal::Variable::From(variable)->AcquireFor({}));
  const Tensor read = Read(variable);
  *Must(access.Memory()).data<float>() = 2;
  EXPECT_TRUE(Is(read, {}, {1}));
  const Tensor assigned = Scalar(3);
  EXPECT_OK(ops::AssignVariable(cpu_, variable, assigned));
  *Must(access.Memory()).data<float>() += 1;
  EXPECT_TRUE(Is(assigned, {}, {3}));
  EXPECT_TRUE(Is(Read(variable), {}, {4}));
  EXPECT_OK(ops::DestroyVariable(cpu_, variable));
  EXPECT_EQ(*Must(access.Memory()).data<float>(), 4);
}

}  // namespace
}  // namespace pardev::testing
