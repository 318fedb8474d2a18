// Holds every built-in gradient to central differences, in float64.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <ostream>
#include <random>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "gtest/gtest.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/gradient_tape.h"
#include "tests/training/fixture.h"

namespace pardev::testing {
namespace {

// A dimension that differs between the replicas, and is 0 on the last.
constexpr int64_t kRows = -1;
constexpr int64_t kRowsOfReplica[] = {3, 2, 0};

enum class Kind : uint8_t { kSigned, kPositive, kIndex };

struct Input {
  Shape shape;
  Kind kind = Kind::kSigned;
};

struct Case {
  std::string variant;
  Op op;
  std::vector<Input> inputs;
};

void PrintTo(const Case& test, std::ostream* out) {
  *out << test.op.name << test.variant;
}

std::vector<Case> Cases() {
  const Input matrix = {{kRows, 3}};
  const Input column = {{kRows, 1}};
  const Input row = {{3}};
  const Input scalar;
  const Input positive = {{kRows, 3}, Kind::kPositive};
  const Input indices = {{kRows}, Kind::kIndex};
  const Input table = {{2, 3}};
  std::vector<Case> cases = {
      {"", {"Neg"}, {matrix}},
      {"", {"Square"}, {matrix}},
      {"", {"Relu"}, {matrix}},
      {"", {"ReluGrad"}, {matrix, matrix}},
      {"", {"Sqrt"}, {positive}},
      {"", {"Exp"}, {matrix}},
      {"", {"Log"}, {positive}},
      {"", {"Tanh"}, {matrix}},
      {"", {"Cast", {{"dtype", DType::kFloat64}}}, {matrix}},
      {"", {"Alias"}, {matrix}},
      {"", {"Identity"}, {matrix}},
      {"", {"ZerosLike"}, {matrix}},
      {"", {"OnesLike"}, {matrix}},
      {"", {"Reshape", {{"shape", Shape{-1}}}}, {matrix}},
      {"", {"ReshapeLike"}, {matrix, {{3, kRows}}}},
      {"", {"SumLike"}, {matrix, row}},
      {"", {"Gather"}, {table, indices}},
      {"", {"GatherGrad"}, {matrix, table, indices}},
      {"", {"SparseSoftmaxCrossEntropy"}, {matrix, indices}},
      {"Sum",
       {"CollectiveReduce", {{"merge_op", "Add"}, {"final_op", "Id"}}},
       {table}},
      {"Mean",
       {"CollectiveReduce", {{"merge_op", "Add"}, {"final_op", "Div"}}},
       {table}},
      {"", {"MatMul"}, {matrix, {{3, 2}}}},
      {"TransposeA",
       {"MatMul", {{"transpose_a", true}}},
       {matrix, {{kRows, 2}}}},
      {"TransposeB", {"MatMul", {{"transpose_b", true}}}, {matrix, table}},
      {"TransposeBoth",
       {"MatMul", {{"transpose_a", true}, {"transpose_b", true}}},
       {{{3, kRows}}, table}},
  };
  for (const char* name : {"Add", "Sub", "Mul", "Div"}) {
    cases.push_back({"", {name}, {matrix, matrix}});
    cases.push_back({"Scalar", {name}, {scalar, matrix}});
    cases.push_back({"Broadcast", {name}, {column, row}});
  }
  for (const std::string name : {"Sum", "Mean"}) {
    const Attributes last = {{"axes", Shape{-1}}};
    const Attributes kept = {{"axes", Shape{0, 2}}, {"keep_dims", true}};
    cases.push_back({"", {name}, {table}});
    cases.push_back({"Axis", {name, last}, {matrix}});
    cases.push_back({"KeepDims", {name, kept}, {{{2, kRows, 3}}}});
    cases.push_back({"", {name + "Grad"}, {scalar, table}});
    cases.push_back({"Axis", {name + "Grad", last}, {column, matrix}});
  }
  return cases;
}

enum class Mode : uint8_t { kPlain, kOpByOp, kThroughContext, kInsideRun };

class GradientCheck : public TrainingTest,
                      public ::testing::WithParamInterface<Case> {
 protected:
  // `parallel` is null for kPlain.
  void Check(Mode mode, ParallelDevice* parallel) {
    mode_ = mode;
    parallel_ = parallel;
    const std::vector<Input>& inputs = GetParam().inputs;
    for (const Input& input : inputs) values_.push_back(RandomValues(input));
    const Tensors gradients = Gradients();
    size_t next = 0;
    for (size_t input = 0; input < inputs.size(); ++input) {
      if (inputs[input].kind == Kind::kIndex) continue;
      const Tensor& gradient = gradients[next++];
      for (int rank = 0; rank < Replicas(); ++rank) {
        SCOPED_TRACE(::testing::Message()
                     << "input " << input << ", rank " << rank);
        CheckComponent(input, rank, gradient);
      }
    }
  }

 private:
  int Replicas() const { return parallel_ != nullptr ? parallel_->size() : 1; }

  Executor& OpExecutor() {
    if (mode_ == Mode::kPlain || mode_ == Mode::kThroughContext)
      return context();
    return *parallel_;
  }

  Tensors Components(const Tensor& tensor) const {
    return parallel_ != nullptr ? Must(parallel_->Unpack(tensor))
                                : Tensors{tensor};
  }

  static Shape ShapeOn(const Input& input, int rank) {
    Shape shape = input.shape;
    for (int64_t& size : shape) {
      if (size == kRows) size = kRowsOfReplica[rank];
    }
    return shape;
  }

  // Stays clear of 0, where Relu has a kink and Div a pole. Indices are 0 or 1.
  PerReplica RandomValues(const Input& input) {
    PerReplica values(Replicas());
    for (int rank = 0; rank < Replicas(); ++rank) {
      values[rank].resize(Must(ElementCount(ShapeOn(input, rank))));
      for (double& value : values[rank]) {
        value = std::uniform_real_distribution(0.5, 1.5)(random_);
        if (input.kind == Kind::kSigned && random_() % 2 == 0) value = -value;
      }
    }
    return values;
  }

  Tensors Inputs() {
    Tensors tensors;
    for (size_t i = 0; i < values_.size(); ++i) {
      const Input& input = GetParam().inputs[i];
      Tensors components;
      for (int rank = 0; rank < Replicas(); ++rank) {
        Tensor tensor = Must(
            MakeTensor<double>(cpu(), values_[i][rank], ShapeOn(input, rank)));
        if (input.kind == Kind::kIndex) {
          tensor = Must(ops::Cast(cpu(), tensor, DType::kInt32));
        }
        components.push_back(tensor);
      }
      tensors.push_back(parallel_ != nullptr ? Must(parallel_->Pack(components))
                                             : components[0]);
    }
    return tensors;
  }

  // Tanh gives every element of the output a different upstream gradient.
  static Tensor Target(Executor& executor, absl::Span<const Tensor> inputs) {
    const Tensors outputs = Must(executor.Execute(GetParam().op, inputs));
    return Must(ops::Tanh(executor, outputs[0]));
  }

  // Gives zeros for a gradient that is null.
  static Tensors Differentiate(Executor& executor, const Tensors& inputs) {
    Tensors sources;
    for (const Tensor& input : inputs) {
      if (IsFloat(input->dtype())) sources.push_back(input);
    }
    GradientTape tape(executor);
    EXPECT_TRUE(tape.Watch(sources).ok());
    Tensors gradients = Must(tape.Gradients(Target(tape, inputs), sources));
    for (size_t i = 0; i < sources.size(); ++i) {
      if (gradients[i] == nullptr) {
        gradients[i] = Must(ops::ZerosLike(executor, sources[i]));
      }
    }
    return gradients;
  }

  Tensors Gradients() {
    const Tensors inputs = Inputs();
    if (mode_ != Mode::kInsideRun) return Differentiate(OpExecutor(), inputs);
    return Must(
        parallel_->RunAndPack([&](Replica& replica) -> absl::StatusOr<Tensors> {
          return Differentiate(replica, inputs);
        }));
  }

  // The sum of the target's elements over all replicas.
  double Objective() {
    double sum = 0;
    for (const Tensor& component : Components(Target(OpExecutor(), Inputs()))) {
      for (const double value : ValuesOf(component)) sum += value;
    }
    return sum;
  }

  void CheckComponent(size_t input, int rank, const Tensor& gradient) {
    constexpr double kStep = 1e-6;
    const Tensor component = Components(gradient)[rank];
    ASSERT_EQ(Must(component->shape()),
              ShapeOn(GetParam().inputs[input], rank));
    const Values actual = ValuesOf(component);
    for (size_t i = 0; i < actual.size(); ++i) {
      double& value = values_[input][rank][i];
      const double original = value;
      value = original + kStep;
      const double above = Objective();
      value = original - kStep;
      const double below = Objective();
      value = original;
      EXPECT_NEAR(actual[i], (above - below) / (2 * kStep), 1e-7) << "at " << i;
    }
  }

  Mode mode_ = Mode::kPlain;
  ParallelDevice* parallel_ = nullptr;
  std::vector<PerReplica> values_;  // By input.
  std::mt19937 random_{1};
};

TEST_P(GradientCheck, Plain) { Check(Mode::kPlain, nullptr); }

TEST_P(GradientCheck, OpByOpOnAStrictDevice) {
  Check(Mode::kOpByOp, &Parallel(3, {.strict = true}));
}

TEST_P(GradientCheck, ThroughTheContext) {
  Check(Mode::kThroughContext, &Parallel(2));
}

TEST_P(GradientCheck, InsideRun) { Check(Mode::kInsideRun, &Parallel(3)); }

INSTANTIATE_TEST_SUITE_P(Ops, GradientCheck, ::testing::ValuesIn(Cases()),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace pardev::testing
