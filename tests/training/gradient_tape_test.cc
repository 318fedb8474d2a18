#include "pardev/training/gradient_tape.h"

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "pardev/collectives/dtype.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/gradient_registry.h"
#include "tests/support/status_matchers.h"
#include "tests/training/fixture.h"

namespace pardev::testing {
namespace {

using ::testing::ElementsAre;

class OpLog final : public Executor {
 public:
  explicit OpLog(Executor& executor) : executor_(executor) {}

  absl::StatusOr<Tensors> Execute(const Op& op,
                                  absl::Span<const Tensor> inputs) override {
    names_.push_back(op.name);
    return executor_.Execute(op, inputs);
  }

  std::vector<std::string>& names() { return names_; }

 private:
  Executor& executor_;
  std::vector<std::string> names_;
};

class GradientTapeTest : public TrainingTest {
 protected:
  // "Echo" returns the very handle that it gets, and has no gradient.
  void SetUp() override {
    ASSERT_OK(context().RegisterFunction(
        "Echo",
        [](FunctionScope&, absl::Span<const Tensor> inputs, const Attributes&)
            -> absl::StatusOr<Tensors> { return Tensors{inputs[0]}; }));
  }

  static Values GradientOf(GradientTape& tape, const Tensor& target,
                           const Tensor& source) {
    return ValuesOf(Must(tape.Gradients(target, {source}))[0]);
  }

  absl::Status EchoGradientStatus(const GradientFunction& function) {
    GradientRegistry registry;
    PARDEV_RETURN_IF_ERROR(registry.Register("Echo", function));
    const Tensor x = Vector({3});
    GradientTape tape(context(), &registry);
    PARDEV_RETURN_IF_ERROR(tape.Watch({x}));
    return tape.Gradients(Must(tape.ExecuteOne({"Echo"}, {x})), {x}).status();
  }
};

TEST_F(GradientTapeTest, AddsUpEveryReadOfAVariable) {
  const Tensor initial = Vector({3, 4});
  const Tensor w = Must(ops::MakeVariable(context(), initial));
  GradientTape tape(context());
  ASSERT_OK(tape.Watch({w}));
  const Tensor square = Must(ops::Mul(tape, Must(ops::ReadVariable(tape, w)),
                                      Must(ops::ReadVariable(tape, w))));
  // `initial` may share the variable's memory, but is a constant.
  const Tensor y = Must(ops::Mul(tape, square, initial));
  EXPECT_THAT(GradientOf(tape, y, w), ElementsAre(18, 32));
}

TEST_F(GradientTapeTest, AnUnwatchedVariableIsConstantWhateverItHolds) {
  const Tensor x = Vector({3});
  const Tensor w = Must(ops::MakeVariable(context(), x));
  GradientTape tape(context());
  ASSERT_OK(tape.Watch({x}));
  const Tensor y = Must(ops::Mul(tape, x, Must(ops::ReadVariable(tape, w))));
  EXPECT_THAT(GradientOf(tape, y, x), ElementsAre(3));
}

TEST_F(GradientTapeTest, GivesNullForAnUnusedSourceAndTakesIntermediates) {
  const Tensor x = Vector({3});
  const Tensor unused = Vector({1});
  GradientTape tape(context());
  ASSERT_OK(tape.Watch({x, unused}));
  const Tensor square = Must(ops::Square(tape, x));
  const Tensor y = Must(ops::Square(tape, square));
  const Tensors gradients = Must(tape.Gradients(y, {x, unused, square, y, x}));
  EXPECT_THAT(ValuesOf(gradients[0]), ElementsAre(108));
  EXPECT_EQ(gradients[1], nullptr);
  EXPECT_THAT(ValuesOf(gradients[2]), ElementsAre(18));
  EXPECT_THAT(ValuesOf(gradients[3]), ElementsAre(1));
  EXPECT_THAT(ValuesOf(gradients[4]), ElementsAre(108));
}

TEST_F(GradientTapeTest, RunsOnlyTheOpsThatTheSourcesNeed) {
  const Tensor x = Must(MakeTensor<double>(cpu(), {1, 2}, {1, 2}));
  const Tensor w = Must(MakeTensor<double>(cpu(), {3, 4}, {2, 1}));
  OpLog log(context());
  GradientTape tape(log);
  ASSERT_OK(tape.Watch({x, w}));
  const Tensor echo = Must(tape.ExecuteOne({"Echo"}, {x}));
  const Tensor y = Must(ops::MatMul(tape, echo, w));
  ASSERT_OK(ops::Exp(tape, w));
  log.names().clear();
  EXPECT_THAT(GradientOf(tape, y, w), ElementsAre(1, 2));
  EXPECT_THAT(log.names(), ElementsAre("OnesLike", "MatMul"));
}

TEST_F(GradientTapeTest, CastsAGradientBackAndTreatsIntegersAsConstants) {
  const Tensor x = Must(MakeTensor<float>(cpu(), {2.5}));
  GradientTape tape(context());
  ASSERT_OK(tape.Watch({x}));
  const Tensor whole = Must(ops::Cast(tape, x, DType::kInt32));
  const Tensor y =
      Must(ops::Mul(tape, Must(ops::Cast(tape, x, DType::kFloat64)),
                    Must(ops::Cast(tape, whole, DType::kFloat64))));
  EXPECT_THAT(Must(ToVector<float>(Must(tape.Gradients(y, {x}))[0])),
              ElementsAre(2));
}

TEST_F(GradientTapeTest, StopsAGradient) {
  ParallelDevice& device = Parallel(2);
  const Tensor x = PackVectors(device, {{3}, {4, 5}});
  const auto gradient = [&](Executor& executor) -> absl::StatusOr<Tensors> {
    GradientTape tape(executor);
    PARDEV_RETURN_IF_ERROR(tape.Watch({x}));
    return tape.Gradients(Must(ops::Mul(tape, x, Must(tape.StopGradient(x)))),
                          {x});
  };
  const PerReplica expected = {{3}, {4, 5}};
  EXPECT_EQ(ComponentsOf(device, Must(gradient(device))[0]), expected);
  EXPECT_EQ(ComponentsOf(device, Must(device.RunAndPack(gradient))[0]),
            expected);
}

TEST_F(GradientTapeTest, NestsForSecondDerivatives) {
  const Tensor x = Vector({2});
  GradientTape inner(context());
  GradientTape outer(inner);
  ASSERT_OK(inner.Watch({x}));
  ASSERT_OK(outer.Watch({x}));
  const Tensor cube = Must(ops::Mul(outer, Must(ops::Square(outer, x)), x));
  const Tensor slope = Must(outer.Gradients(cube, {x}))[0];
  EXPECT_THAT(ValuesOf(slope), ElementsAre(12));
  EXPECT_THAT(GradientOf(inner, Must(ops::Square(inner, slope)), x),
              ElementsAre(2 * 12 * 12));
}

TEST_F(GradientTapeTest, AParallelVariableAndItsComponentAreOneInsideRun) {
  ParallelDevice& device = Parallel(2);
  const Tensor w =
      Must(ops::MakeVariable(device, PackVectors(device, {{3}, {5}})));
  const Tensors gradients =
      Must(device.RunAndPack([&](Replica& replica) -> absl::StatusOr<Tensors> {
        const Tensor local = Must(replica.Local(w));
        GradientTape tape(replica);
        PARDEV_RETURN_IF_ERROR(tape.Watch({replica.rank() == 0 ? w : local}));
        const Tensor y = Must(ops::Mul(tape, Must(ops::ReadVariable(tape, w)),
                                       Must(ops::ReadVariable(tape, local))));
        return tape.Gradients(y, {w});
      }));
  EXPECT_EQ(ComponentsOf(device, gradients[0]), (PerReplica{{6}, {10}}));
}

TEST_F(GradientTapeTest, LetsGoOfEverythingOnceItHasGivenGradients) {
  const Tensor x = Vector({1});
  GradientTape tape(context());
  ASSERT_OK(tape.Watch({x}));
  Tensor middle = Must(ops::Exp(tape, x));
  const Tensor y = Must(ops::Square(tape, middle));
  const std::weak_ptr<const TensorHandle> weak = middle;
  middle = nullptr;
  EXPECT_FALSE(weak.expired());
  ASSERT_OK(tape.Gradients(y, {x}));
  EXPECT_TRUE(weak.expired());
  EXPECT_THAT(ValuesOf(Must(ops::Neg(tape, x))), ElementsAre(-1));
  EXPECT_EQ(x.use_count(), 1);
  EXPECT_ERROR(tape.Gradients(y, {x}), kFailedPrecondition, "new tape");
  EXPECT_ERROR(tape.Watch({x}), kFailedPrecondition, "new tape");
}

TEST_F(GradientTapeTest, AnOpWithoutAGradientIsAnError) {
  const Tensor x = Must(MakeTensor<double>(cpu(), {1, 2}, {1, 2}));
  const Tensor labels = Must(MakeTensor<int>(cpu(), {0}));
  const auto status = [&](const Op& op, const Tensors& inputs) {
    GradientTape tape(context());
    EXPECT_OK(tape.Watch({x}));
    const Tensor y =
        Must(ops::Add(tape, x, Must(tape.Execute(op, inputs)).back()));
    return tape.Gradients(y, {x}).status();
  };
  EXPECT_ERROR(status({"Echo"}, {x}), kUnimplemented, "Echo",
               "GradientRegistry");
  EXPECT_ERROR(status({"CollectiveReduce", {{"merge_op", "Max"}}}, {x}),
               kUnimplemented, "CollectiveReduce", "Max");
  EXPECT_ERROR(status({"SparseSoftmaxCrossEntropy"}, {x, labels}),
               kUnimplemented, "backprop");
}

TEST_F(GradientTapeTest, UsesARegisteredGradientOnlyForThatOp) {
  const auto reverse = [](const GradientCall& call) {
    return ops::Neg(call.executor, call.output_gradients[0]);
  };
  GradientRegistry registry;
  ASSERT_OK(registry.Register("Echo", reverse));
  EXPECT_ERROR(registry.Register("Echo", reverse), kAlreadyExists, "Echo");
  EXPECT_ERROR(registry.Register("Add", reverse), kAlreadyExists, "Add");
  EXPECT_ERROR(registry.Register("Other", nullptr), kInvalidArgument, "empty");

  const Tensor x = Vector({3});
  GradientTape tape(context(), &registry);
  ASSERT_OK(tape.Watch({x}));
  const Tensor echo = Must(tape.ExecuteOne({"Echo"}, {x}));
  const Tensor y = Must(ops::Add(tape, echo, Must(ops::Square(tape, x))));
  EXPECT_THAT(GradientOf(tape, y, x), ElementsAre(-1 + 6));
}

TEST_F(GradientTapeTest, ReportsAFaultyGradientFunction) {
  EXPECT_ERROR(EchoGradientStatus([](const GradientCall&) -> Tensor {
                 throw std::runtime_error("broken");
               }),
               kUnknown, "Echo", "broken");
  EXPECT_ERROR(EchoGradientStatus([](const GradientCall& call) {
                 return ops::Cast(call.executor, call.inputs[0],
                                  DType::kFloat32);
               }),
               kInvalidArgument, "Echo", "float32", "float64");
}

TEST_F(GradientTapeTest, RefusesBadArguments) {
  const Tensor x = Vector({1});
  const Tensor integer = Must(MakeScalar(cpu(), 1));
  GradientTape tape(context());
  EXPECT_ERROR(tape.Watch({x, integer}), kInvalidArgument, "1 is int32");
  EXPECT_ERROR(tape.Watch({Tensor()}), kInvalidArgument, "null");
  EXPECT_ERROR(tape.StopGradient(nullptr), kInvalidArgument, "null");
  EXPECT_ERROR(tape.Gradients(x, {x}), kInvalidArgument, "0 is not watched");
  EXPECT_ERROR(GradientTape(context()).Gradients(integer, {}), kInvalidArgument,
               "int32");
}

}  // namespace
}  // namespace pardev::testing
