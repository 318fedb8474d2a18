#include "pardev/hosts/eager/ops.h"

#include <cstdint>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::ops {

absl::StatusOr<Tensor> Add(Executor& executor, const Tensor& a,
                           const Tensor& b) {
  return executor.ExecuteOne({"Add"}, {a, b});
}

absl::StatusOr<Tensor> Sub(Executor& executor, const Tensor& a,
                           const Tensor& b) {
  return executor.ExecuteOne({"Sub"}, {a, b});
}

absl::StatusOr<Tensor> Mul(Executor& executor, const Tensor& a,
                           const Tensor& b) {
  return executor.ExecuteOne({"Mul"}, {a, b});
}

absl::StatusOr<Tensor> Div(Executor& executor, const Tensor& a,
                           const Tensor& b) {
  return executor.ExecuteOne({"Div"}, {a, b});
}

absl::StatusOr<Tensor> Equal(Executor& executor, const Tensor& a,
                             const Tensor& b) {
  return executor.ExecuteOne({"Equal"}, {a, b});
}

absl::StatusOr<Tensor> Neg(Executor& executor, const Tensor& x) {
  return executor.ExecuteOne({"Neg"}, {x});
}

absl::StatusOr<Tensor> Square(Executor& executor, const Tensor& x) {
  return executor.ExecuteOne({"Square"}, {x});
}

absl::StatusOr<Tensor> Relu(Executor& executor, const Tensor& x) {
  return executor.ExecuteOne({"Relu"}, {x});
}

absl::StatusOr<Tensor> ReluGrad(Executor& executor, const Tensor& gradient,
                                const Tensor& x) {
  return executor.ExecuteOne({"ReluGrad"}, {gradient, x});
}

absl::StatusOr<Tensor> Sqrt(Executor& executor, const Tensor& x) {
  return executor.ExecuteOne({"Sqrt"}, {x});
}

absl::StatusOr<Tensor> Exp(Executor& executor, const Tensor& x) {
  return executor.ExecuteOne({"Exp"}, {x});
}

absl::StatusOr<Tensor> Log(Executor& executor, const Tensor& x) {
  return executor.ExecuteOne({"Log"}, {x});
}

absl::StatusOr<Tensor> Tanh(Executor& executor, const Tensor& x) {
  return executor.ExecuteOne({"Tanh"}, {x});
}

absl::StatusOr<Tensor> Cast(Executor& executor, const Tensor& x, DType dtype) {
  return executor.ExecuteOne({"Cast", {{"dtype", dtype}}}, {x});
}

absl::StatusOr<Tensor> MatMul(Executor& executor, const Tensor& a,
                              const Tensor& b, bool transpose_a,
                              bool transpose_b) {
  return executor.ExecuteOne(
      {"MatMul", {{"transpose_a", transpose_a}, {"transpose_b", transpose_b}}},
      {a, b});
}

absl::StatusOr<Tensor> Sum(Executor& executor, const Tensor& x) {
  return executor.ExecuteOne({"Sum"}, {x});
}

absl::StatusOr<Tensor> Sum(Executor& executor, const Tensor& x, Shape axes,
                           bool keep_dims) {
  return executor.ExecuteOne(
      {"Sum", {{"axes", std::move(axes)}, {"keep_dims", keep_dims}}}, {x});
}

absl::StatusOr<Tensor> Mean(Executor& executor, const Tensor& x) {
  return executor.ExecuteOne({"Mean"}, {x});
}

absl::StatusOr<Tensor> Mean(Executor& executor, const Tensor& x, Shape axes,
                            bool keep_dims) {
  return executor.ExecuteOne(
      {"Mean", {{"axes", std::move(axes)}, {"keep_dims", keep_dims}}}, {x});
}

absl::StatusOr<Tensor> ArgMax(Executor& executor, const Tensor& x,
                              int64_t axis) {
  return executor.ExecuteOne({"ArgMax", {{"axis", axis}}}, {x});
}

absl::StatusOr<Tensor> Identity(Executor& executor, const Tensor& x) {
  return executor.ExecuteOne({"Identity"}, {x});
}

absl::StatusOr<Tensor> Reshape(Executor& executor, const Tensor& x,
                               Shape shape) {
  return executor.ExecuteOne({"Reshape", {{"shape", std::move(shape)}}}, {x});
}

absl::StatusOr<Tensor> Size(Executor& executor, const Tensor& x) {
  return executor.ExecuteOne({"Size"}, {x});
}

absl::StatusOr<Tensor> Fill(Executor& executor, const TensorSpec& spec,
                            double value) {
  return executor.ExecuteOne(
      {"Fill",
       {{"dtype", spec.dtype}, {"shape", spec.shape}, {"value", value}}},
      {});
}

absl::StatusOr<Tensor> ZerosLike(Executor& executor, const Tensor& x) {
  return executor.ExecuteOne({"ZerosLike"}, {x});
}

absl::StatusOr<Tensor> OnesLike(Executor& executor, const Tensor& x) {
  return executor.ExecuteOne({"OnesLike"}, {x});
}

absl::StatusOr<Tensor> RandomUniform(Executor& executor, const TensorSpec& spec,
                                     const RandomOptions& options) {
  return executor.ExecuteOne({"RandomUniform",
                              {{"dtype", spec.dtype},
                               {"shape", spec.shape},
                               {"seed", options.seed},
                               {"stream", options.stream},
                               {"offset", options.offset},
                               {"minval", options.minval},
                               {"maxval", options.maxval}}},
                             {});
}

absl::StatusOr<Tensor> Gather(Executor& executor, const Tensor& x,
                              const Tensor& indices) {
  return executor.ExecuteOne({"Gather"}, {x, indices});
}

absl::StatusOr<CrossEntropy> SparseSoftmaxCrossEntropy(Executor& executor,
                                                       const Tensor& logits,
                                                       const Tensor& labels) {
  PARDEV_ASSIGN_OR_RETURN(
      Tensors outputs,
      executor.Execute({"SparseSoftmaxCrossEntropy"}, {logits, labels}));
  if (outputs.size() != 2) {
    return absl::InternalError(absl::StrCat("SparseSoftmaxCrossEntropy gave ",
                                            outputs.size(),
                                            " outputs, not two"));
  }
  return CrossEntropy{std::move(outputs[0]), std::move(outputs[1])};
}

absl::Status Assert(Executor& executor, const Tensor& condition,
                    absl::string_view message) {
  return executor
      .Execute({"Assert", {{"message", std::string(message)}}}, {condition})
      .status();
}

absl::StatusOr<Tensor> Alias(Executor& executor, const Tensor& x) {
  return executor.ExecuteOne({"Alias"}, {x});
}

absl::StatusOr<Tensor> SumLike(Executor& executor, const Tensor& x,
                               const Tensor& like) {
  return executor.ExecuteOne({"SumLike"}, {x, like});
}

absl::StatusOr<Tensor> ReshapeLike(Executor& executor, const Tensor& x,
                                   const Tensor& like) {
  return executor.ExecuteOne({"ReshapeLike"}, {x, like});
}

absl::StatusOr<Tensor> SumGrad(Executor& executor, const Tensor& gradient,
                               const Tensor& x) {
  return executor.ExecuteOne({"SumGrad"}, {gradient, x});
}

absl::StatusOr<Tensor> SumGrad(Executor& executor, const Tensor& gradient,
                               const Tensor& x, Shape axes) {
  return executor.ExecuteOne({"SumGrad", {{"axes", std::move(axes)}}},
                             {gradient, x});
}

absl::StatusOr<Tensor> MeanGrad(Executor& executor, const Tensor& gradient,
                                const Tensor& x) {
  return executor.ExecuteOne({"MeanGrad"}, {gradient, x});
}

absl::StatusOr<Tensor> MeanGrad(Executor& executor, const Tensor& gradient,
                                const Tensor& x, Shape axes) {
  return executor.ExecuteOne({"MeanGrad", {{"axes", std::move(axes)}}},
                             {gradient, x});
}

absl::StatusOr<Tensor> GatherGrad(Executor& executor, const Tensor& gradient,
                                  const Tensor& x, const Tensor& indices) {
  return executor.ExecuteOne({"GatherGrad"}, {gradient, x, indices});
}

absl::StatusOr<Tensor> CollectiveReduce(Executor& executor, const Tensor& x,
                                        absl::string_view merge_op,
                                        absl::string_view final_op) {
  return executor.ExecuteOne({"CollectiveReduce",
                              {{"merge_op", std::string(merge_op)},
                               {"final_op", std::string(final_op)}}},
                             {x});
}

absl::StatusOr<Tensor> MakeVariable(Executor& executor) {
  return executor.ExecuteOne({"VarHandleOp"}, {});
}

absl::StatusOr<Tensor> MakeVariable(Executor& executor,
                                    const Tensor& initial_value) {
  return executor.ExecuteOne({"VarHandleOp"}, {initial_value});
}

absl::StatusOr<Tensor> ReadVariable(Executor& executor,
                                    const Tensor& variable) {
  return executor.ExecuteOne({"ReadVariableOp"}, {variable});
}

absl::Status AssignVariable(Executor& executor, const Tensor& variable,
                            const Tensor& value) {
  return executor.Execute({"AssignVariableOp"}, {variable, value}).status();
}

absl::Status AssignAddVariable(Executor& executor, const Tensor& variable,
                               const Tensor& value) {
  return executor.Execute({"AssignAddVariableOp"}, {variable, value}).status();
}

absl::Status DestroyVariable(Executor& executor, const Tensor& variable) {
  return executor.Execute({"DestroyResourceOp"}, {variable}).status();
}

absl::Status ApplyMomentum(Executor& executor, absl::Span<const Tensor> triples,
                           const MomentumOptions& options) {
  const Op op = {"ApplyMomentum",
                 {{"learning_rate", options.learning_rate},
                  {"momentum", options.momentum},
                  {"synchronized", options.synchronized}}};
  return executor.Execute(op, triples).status();
}

}  // namespace pardev::ops
