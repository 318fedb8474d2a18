// Runs one table of calls on a CPU and on a GPU, and compares the results.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gtest/gtest.h"
#include "hosts/eager/builtin_ops.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/tensor.h"
#include "tests/eager/fixture.h"
#include "tests/support/status_matchers.h"

namespace pardev::testing {
namespace {

constexpr DType kArithmetic[] = {DType::kFloat32, DType::kFloat64,
                                 DType::kInt32, DType::kInt64};
constexpr DType kFloats[] = {DType::kFloat32, DType::kFloat64};
constexpr DType kIndexTypes[] = {DType::kInt8,   DType::kUint8, DType::kInt16,
                                 DType::kUint16, DType::kInt32, DType::kUint32,
                                 DType::kInt64,  DType::kUint64};
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

struct Case {
  Op op;
  // On cpu:0. Each device gets its own copy of a variable.
  std::vector<Tensor> inputs = {};
  // How far floats may differ, in epsilons of 1 + the CPU's magnitude.
  double epsilons = 0;
};

class GpuOpsTest : public EagerTest {
 protected:
  GpuOpsTest() {
    for (const DType dtype : kArithmetic) {
      AddElementwise(dtype);
      AddReductions(dtype);
      AddProducts(dtype);
    }
    for (const DType dtype : kFloats) AddFloatOps(dtype);
    for (const DType dtype : kDataTypes) AddOpsOfAnyType(dtype);
    for (const DType dtype : kIndexTypes) AddIndexing(dtype);
    Add({{"Assert"}, {Values(DType::kBool, {1, 1})}});
  }

  // The op's outputs and then its variables, with each variable read.
  std::vector<absl::StatusOr<Tensor>> Run(Device& device, const Case& call) {
    Tensors inputs;
    Tensors variables;
    for (const Tensor& input : call.inputs) {
      if (input->dtype() != DType::kResource) {
        inputs.push_back(Must(device.CopyIn(input)));
        continue;
      }
      variables.push_back(Must(
          ops::MakeVariable(device, Must(ops::ReadVariable(*cpu0_, input)))));
      inputs.push_back(variables.back());
    }
    Tensors outputs = Must(device.Execute(call.op, inputs));
    outputs.insert(outputs.end(), variables.begin(), variables.end());
    std::vector<absl::StatusOr<Tensor>> results;
    for (const Tensor& output : outputs) {
      EXPECT_EQ(output->device().get(), &device);
      results.push_back(output->dtype() == DType::kResource
                            ? ops::ReadVariable(device, output)
                            : output);
    }
    return results;
  }

  void ExpectClose(const Tensor& actual, const Tensor& expected,
                   double epsilons) {
    const TensorSpec spec = Must(expected->spec());
    ASSERT_EQ(Must(actual->spec()).ToString(), spec.ToString());
    if (!IsFloat(spec.dtype)) {
      EXPECT_EQ(Widened<int64_t>(actual), Widened<int64_t>(expected));
      return;
    }
    const double tolerance =
        epsilons * (spec.dtype == DType::kFloat64 ? 0x1p-52 : 0x1p-23);
    const std::vector<double> got = Widened<double>(actual);
    const std::vector<double> want = Widened<double>(expected);
    for (size_t i = 0; i < want.size(); ++i) {
      if (std::isnan(want[i])) {
        ASSERT_TRUE(std::isnan(got[i])) << "at " << i;
      } else if (epsilons == 0 || std::isinf(want[i])) {
        ASSERT_EQ(got[i], want[i]) << "at " << i;
        ASSERT_EQ(std::signbit(got[i]), std::signbit(want[i])) << "at " << i;
      } else {
        ASSERT_NEAR(got[i], want[i], tolerance * (1 + std::abs(want[i])))
            << "at " << i;
      }
    }
  }

  std::vector<Case> table_;

 private:
  template <typename T>
  std::vector<T> Widened(const Tensor& tensor) {
    return Must(ToVector<T>(Must(ops::Cast(*cpu0_, tensor, DTypeOf<T>()))));
  }

  void Add(Case call) { table_.push_back(std::move(call)); }

  Tensor Values(DType dtype, const std::vector<double>& values) {
    return Must(
        ops::Cast(*cpu0_, Must(MakeTensor<double>(*cpu0_, values)), dtype));
  }

  // Floats are of order 1, and integers large enough to wrap. None is 0.
  Tensor Random(DType dtype, const Shape& shape) {
    std::vector<int64_t> bits(Must(ElementCount(shape)));
    for (int64_t& value : bits) value = static_cast<int64_t>(random_() | 1);
    Tensor result = Make<int64_t>(bits, shape);
    if (IsFloat(dtype)) {
      result = Must(ops::Cast(*cpu0_, result, DType::kFloat64));
      result = Must(ops::Mul(*cpu0_, result, Scalar<double>(0x1p-62)));
    }
    return Must(ops::Cast(*cpu0_, result, dtype));
  }

  Tensor Edges(DType dtype) {
    return Values(
        dtype, {0, -0.0, 1, -1, 0.5, -2.5, 300, -70000, 65520, 1e-40, 6e-8,
                0x1p31, 0x1p63, 0x1p64, -1e300, kInfinity, -kInfinity, kNan});
  }

  Tensor Column(const Tensor& x) {
    return Must(ops::Reshape(*cpu0_, x, {-1, 1}));
  }

  Tensor Variable(DType dtype, const Shape& shape) {
    return Must(ops::MakeVariable(*cpu0_, Random(dtype, shape)));
  }

  void AddElementwise(DType dtype) {
    const std::pair<Shape, Shape> shapes[] = {
        {{}, {}},         {{1031}, {1031}},
        {{7, 5}, {}},     {{}, {7, 5}},
        {{7, 5}, {5}},    {{7, 1}, {1, 5}},
        {{0, 3}, {1, 3}}, {{2, 1, 4, 1, 3, 2}, {3, 1, 2, 3, 1}}};
    for (const char* name : {"Add", "Sub", "Mul", "Div"}) {
      for (const auto& [a, b] : shapes) {
        Add({{name}, {Random(dtype, a), Random(dtype, b)}});
      }
      Add({{name},
           {Column(Edges(dtype)),
            IsFloat(dtype) ? Edges(dtype) : Values(dtype, {-1, 1, 7, 1e30})}});
    }
    for (const Tensor& x :
         {Random(dtype, {3, 343}), Edges(dtype), Random(dtype, {0})}) {
      for (const char* name : {"Neg", "Square", "Relu"}) Add({{name}, {x}});
      const Shape shape = Must(x->shape());
      Add({{"ReluGrad"}, {Random(dtype, shape), x}});
      Add({{"AssignAddVariableOp"}, {Variable(dtype, shape), x}});
    }
  }

  void AddReductions(DType dtype) {
    // Short rows, long ones, and ones that are summed in pieces.
    const std::pair<Shape, Shape> reductions[] = {
        {{}, {}},       {{5, 3}, {}},           {{5, 3}, {0}},
        {{5, 32}, {1}}, {{33, 5}, {0}},         {{3, 700}, {-1}},
        {{3, 0}, {0}},  {{4, 3, 9, 2}, {0, 2}}, {{2, 3, 1, 40}, {1, 3}},
        {{24581}, {0}}, {{16411, 2}, {0}},      {{2, 16411}, {1}}};
    const bool is_float = IsFloat(dtype);
    for (const auto& [shape, axes] : reductions) {
      const Tensor x = Random(dtype, shape);
      // Both sum in float64, in different orders.
      const double epsilons =
          dtype == DType::kFloat32
              ? 1
              : 1 + static_cast<double>(Must(ElementCount(shape)));
      const Attributes over = {{"axes", axes}};
      Add({{"Sum", over}, {x}, epsilons});
      Add({{"Mean", {{"axes", axes}, {"keep_dims", true}}}, {x}, epsilons});
      const Tensor kept = Must(ops::Sum(*cpu0_, x, axes, /*keep_dims=*/true));
      Add({{"SumLike"}, {x, kept}, epsilons});
      Add({{"SumGrad", over}, {kept, x}});
      if (is_float) Add({{"MeanGrad", over}, {kept, x}});
      if (axes.size() == 1) Add({{"ArgMax", {{"axis", axes[0]}}}, {x}});
    }
    Add({{"Sum"}, {Random(dtype, {0, 3})}});
    Add({{"Sum"}, {Edges(dtype)}});
    if (is_float) Add({{"Mean"}, {Random(dtype, {0})}});
    // Ties, within one thread's share and across threads.
    for (const double winner : {2.0, kNan, -kInfinity}) {
      for (const size_t length : {9, 900}) {
        std::vector<double> values(length, -kInfinity);
        values[length / 3] = values[length / 3 + 1] = values.back() = winner;
        Add({{"ArgMax"}, {Values(dtype, values)}});
      }
    }
  }

  void AddProducts(DType dtype) {
    const int64_t sizes[][3] = {{1, 1, 1}, {3, 5, 7}, {33, 64, 17},
                                {4, 1, 2}, {2, 0, 3}, {0, 2, 3}};
    for (const auto& [m, k, n] : sizes) {
      for (const bool flip_a : {false, true}) {
        for (const bool flip_b : {false, true}) {
          // TF32 would be off by thousands of epsilons.
          Add({{"MatMul", {{"transpose_a", flip_a}, {"transpose_b", flip_b}}},
               {Random(dtype, flip_a ? Shape{k, m} : Shape{m, k}),
                Random(dtype, flip_b ? Shape{n, k} : Shape{k, n})},
               2 * static_cast<double>(k)});
        }
      }
    }
  }

  void AddFloatOps(DType dtype) {
    for (const Tensor& x : {Random(dtype, {517}), Edges(dtype)}) {
      Add({{"Sqrt"}, {x}});
      for (const char* name : {"Exp", "Log", "Tanh"}) Add({{name}, {x}, 4});
    }
    for (const int64_t offset : {int64_t{0}, (int64_t{1} << 40) + 3}) {
      Add({{"RandomUniform",
            {{"dtype", dtype},
             {"shape", Shape{13, 23}},
             {"seed", (int64_t{5} << 32) + 7},
             {"stream", (int64_t{3} << 32) + 1},
             {"offset", offset},
             {"minval", -3},
             {"maxval", 0.25}}}});
    }
    Add({{"ApplyMomentum", {{"learning_rate", 0.05}, {"momentum", 0.9}}},
         {Variable(dtype, {9, 31}), Variable(dtype, {9, 31}),
          Random(dtype, {9, 31}), Variable(dtype, {}), Variable(dtype, {}),
          Random(dtype, {})}});
  }

  void AddOpsOfAnyType(DType dtype) {
    const Tensor x = Random(dtype, {6, 5});
    for (const DType to : kDataTypes) {
      Add({{"Cast", {{"dtype", to}}}, {Edges(dtype)}});
      Add({{"Cast", {{"dtype", to}}}, {x}});
    }
    Add({{"Equal"}, {Column(Edges(dtype)), Edges(dtype)}});
    Add({{"Fill", {{"dtype", dtype}, {"shape", Shape{301}}, {"value", 77.5}}}});
    for (const char* name : {"ZerosLike", "OnesLike", "Identity", "Alias",
                             "Size", "VarHandleOp"}) {
      Add({{name}, {x}});
    }
    Add({{"CollectiveReduce", {{"merge_op", "Max"}}}, {x}});
    Add({{"Reshape", {{"shape", Shape{-1, 3}}}}, {x}});
    Add({{"ReshapeLike"}, {x, Random(dtype, {30})}});
    Add({{"Gather"}, {x, Values(DType::kInt32, {5, 0, 5, 2})}});
    Add({{"ReadVariableOp"}, {Variable(dtype, {3})}});
    Add({{"AssignVariableOp"}, {Variable(dtype, {6, 5}), x}});
    Add({{"DestroyResourceOp"}, {Variable(dtype, {3})}});
  }

  void AddIndexing(DType index_type) {
    const Tensor rows = Column(Values(index_type, {69, 0, 5, 37, 5, 69, 5}));
    const Tensor none = Values(index_type, {});
    for (const DType dtype : kArithmetic) {
      for (const Shape& shape : {Shape{70}, Shape{70, 3, 2}, Shape{70, 0}}) {
        for (const Tensor& indices : {rows, none}) {
          const Tensor x = Random(dtype, shape);
          const Tensor gathered = Must(ops::Gather(*cpu0_, x, indices));
          Add({{"Gather"}, {x, indices}});
          Add({{"GatherGrad"},
               {Random(dtype, Must(gathered->shape())), x, indices}});
        }
      }
    }
    for (const DType dtype : kFloats) {
      const Op op = {"SparseSoftmaxCrossEntropy"};
      Add({op, {Random(dtype, {3, 10}), Values(index_type, {9, 0, 4})}, 8});
      Add({op, {Random(dtype, {0, 10}), none}});
    }
  }

  std::mt19937_64 random_{1};
};

TEST_F(GpuOpsTest, TheTableHasEveryBuiltInOp) {
  std::set<std::string> tested;
  for (const Case& call : table_) tested.insert(call.op.name);
  for (const auto name : internal::BuiltinOpNames()) {
    if (name.substr(0, 7) == "pardev.") continue;  // See tests/training.
    EXPECT_TRUE(tested.contains(std::string(name))) << name;
  }
}

TEST_F(GpuOpsTest, EveryOpGivesTheResultOfTheCpu) {
  const std::shared_ptr<Device> gpu = Must(context_->FindDevice("gpu:0"));
  for (size_t row = 0; row < table_.size(); ++row) {
    const Case& call = table_[row];
    std::string label = "case " + std::to_string(row) + ": " + call.op.name;
    for (const Tensor& x : call.inputs) {
      label += " " + Must(x->spec()).ToString();
    }
    SCOPED_TRACE(label);
    const auto expected = Run(*cpu1_, call);
    const auto actual = Run(*gpu, call);
    ASSERT_EQ(actual.size(), expected.size());
    for (size_t i = 0; i < expected.size(); ++i) {
      ASSERT_EQ(actual[i].status().code(), expected[i].status().code());
      if (expected[i].ok())
        ExpectClose(*actual[i], *expected[i], call.epsilons);
    }
    ASSERT_OK(gpu->Synchronize());
  }
}

// A GPU faults on a misaligned word, and so does the double under UBSan.
TEST_F(GpuOpsTest, GathersFromAViewAtAnOddOffset) {
  const std::shared_ptr<Device> gpu = Must(context_->FindDevice("gpu:0"));
  const Tensor bytes =
      Must(MakeTensor<uint8_t>(*gpu, {0, 1, 2, 3, 4, 5, 6, 7, 8}));
  const Tensor rows = Must(gpu->ExecuteOne(
      {"pardev.Slice", {{"offset", 1}, {"shape", Shape{2, 4}}}}, {bytes}));
  const Tensor gathered =
      Must(ops::Gather(*gpu, rows, Must(MakeTensor<int32_t>(*gpu, {1, 0}))));
  EXPECT_EQ(Must(ToVector<uint8_t>(gathered)),
            (std::vector<uint8_t>{5, 6, 7, 8, 1, 2, 3, 4}));
}

}  // namespace
}  // namespace pardev::testing
