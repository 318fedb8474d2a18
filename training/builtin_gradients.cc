// No gradient here makes a constant or reads a shape, so each runs wherever its
// op's inputs live, on components of different shapes too.

#include "training/builtin_gradients.h"

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/gradient_registry.h"
#include "training/gradient_sink.h"
#include "training/op_names.h"

namespace pardev::internal {
namespace {

namespace op = op_names;
using Call = GradientCall;
using Result = absl::StatusOr<Tensor>;

Result Run(const Call& call, const Op& op, absl::Span<const Tensor> inputs) {
  return call.executor.ExecuteOne(op, inputs);
}

// As Run, for the op that gives the gradient itself.
Result RunLast(const Call& call, const Op& op,
               absl::Span<const Tensor> inputs) {
  auto* const direct = dynamic_cast<DirectExecutor*>(&call.executor);
  if (direct == nullptr) return Run(call, op, inputs);
  PARDEV_RETURN_IF_ERROR(direct->Deliver(op, inputs));
  return Tensor();
}

// The gradient by the op's first output.
const Tensor& Upstream(const Call& call) { return call.output_gradients[0]; }

Result Unbroadcast(const Call& call, const Tensor& gradient) {
  return RunLast(call, {op::kSumLike}, {gradient, call.inputs[call.input]});
}

Result PassThrough(const Call& call) { return Upstream(call); }

Result NoDependence(const Call& /*call*/) { return Tensor(); }

// For an op that takes only a shape or a mask from its other inputs.
template <Result (*kGradient)(const Call&)>
Result FirstInputOnly(const Call& call) {
  return call.input == 0 ? kGradient(call) : NoDependence(call);
}

Result AddGradient(const Call& call) {
  return Unbroadcast(call, Upstream(call));
}

Result SubGradient(const Call& call) {
  if (call.input == 0) return AddGradient(call);
  PARDEV_ASSIGN_OR_RETURN(
      const Tensor gradient,
      Run(call, {op::kSumLike}, {Upstream(call), call.inputs[1]}));
  return RunLast(call, {op::kNeg}, {gradient});
}

Result MulGradient(const Call& call) {
  PARDEV_ASSIGN_OR_RETURN(
      const Tensor product,
      Run(call, {op::kMul}, {Upstream(call), call.inputs[1 - call.input]}));
  return Unbroadcast(call, product);
}

Result DivGradient(const Call& call) {
  PARDEV_ASSIGN_OR_RETURN(
      Tensor gradient, Run(call, {op::kDiv}, {Upstream(call), call.inputs[1]}));
  if (call.input == 1) {
    PARDEV_ASSIGN_OR_RETURN(gradient,
                            Run(call, {op::kMul}, {gradient, call.outputs[0]}));
    PARDEV_ASSIGN_OR_RETURN(gradient, Run(call, {op::kNeg}, {gradient}));
  }
  return Unbroadcast(call, gradient);
}

// For a linear op that is its own transpose.
Result SameOp(const Call& call) { return Run(call, call.op, {Upstream(call)}); }

Result SquareGradient(const Call& call) {
  PARDEV_ASSIGN_OR_RETURN(
      const Tensor half,
      Run(call, {op::kMul}, {Upstream(call), call.inputs[0]}));
  return Run(call, {op::kAdd}, {half, half});
}

Result ReluGradient(const Call& call) {
  return Run(call, {op::kReluGrad}, {Upstream(call), call.outputs[0]});
}

Result ReluGradGradient(const Call& call) {
  return Run(call, {op::kReluGrad}, {Upstream(call), call.inputs[1]});
}

Result SqrtGradient(const Call& call) {
  PARDEV_ASSIGN_OR_RETURN(
      const Tensor twice,
      Run(call, {op::kAdd}, {call.outputs[0], call.outputs[0]}));
  return Run(call, {op::kDiv}, {Upstream(call), twice});
}

Result ExpGradient(const Call& call) {
  return Run(call, {op::kMul}, {Upstream(call), call.outputs[0]});
}

Result LogGradient(const Call& call) {
  return Run(call, {op::kDiv}, {Upstream(call), call.inputs[0]});
}

Result TanhGradient(const Call& call) {
  PARDEV_ASSIGN_OR_RETURN(const Tensor square,
                          Run(call, {op::kSquare}, {call.outputs[0]}));
  PARDEV_ASSIGN_OR_RETURN(const Tensor product,
                          Run(call, {op::kMul}, {Upstream(call), square}));
  return Run(call, {op::kSub}, {Upstream(call), product});
}

Result CastGradient(const Call& call) {
  return Run(call, {op::kCast, {{"dtype", call.inputs[0]->dtype()}}},
             {Upstream(call)});
}

Result MatMulGradient(const Call& call) {
  PARDEV_ASSIGN_OR_RETURN(const bool transpose_a,
                          call.op.attributes.GetOr("transpose_a", false));
  PARDEV_ASSIGN_OR_RETURN(const bool transpose_b,
                          call.op.attributes.GetOr("transpose_b", false));
  const auto multiply = [&call](const Tensor& left, bool transpose_left,
                                const Tensor& right, bool transpose_right) {
    return RunLast(
        call,
        {op::kMatMul,
         {{"transpose_a", transpose_left}, {"transpose_b", transpose_right}}},
        {left, right});
  };
  const Tensor& a = call.inputs[0];
  const Tensor& b = call.inputs[1];
  const Tensor& upstream = Upstream(call);
  if (call.input == 0) {
    return transpose_a ? multiply(b, transpose_b, upstream, true)
                       : multiply(upstream, false, b, !transpose_b);
  }
  return transpose_b ? multiply(upstream, true, a, transpose_a)
                     : multiply(a, !transpose_a, upstream, false);
}

// For Sum and Mean, given the op that spreads a gradient as each needs.
template <const char* kSpread>
Result ReductionGradient(const Call& call) {
  return Run(call, {kSpread, call.op.attributes},
             {Upstream(call), call.inputs[0]});
}

// The reverse: for SumGrad and MeanGrad, given Sum or Mean.
template <const char* kReduce>
Result SpreadGradient(const Call& call) {
  PARDEV_ASSIGN_OR_RETURN(
      const Tensor reduced,
      Run(call, {kReduce, call.op.attributes}, {Upstream(call)}));
  return Run(call, {op::kReshapeLike}, {reduced, call.inputs[0]});
}

Result ReshapeGradient(const Call& call) {
  return Run(call, {op::kReshapeLike}, {Upstream(call), call.inputs[0]});
}

Result SumLikeGradient(const Call& call) {
  PARDEV_ASSIGN_OR_RETURN(const Tensor zeros,
                          Run(call, {op::kZerosLike}, {call.inputs[0]}));
  return Run(call, {op::kAdd}, {zeros, Upstream(call)});
}

Result GatherGradient(const Call& call) {
  return RunLast(call, {op::kGatherGrad},
                 {Upstream(call), call.inputs[0], call.inputs[1]});
}

Result GatherGradGradient(const Call& call) {
  return Run(call, {op::kGather}, {Upstream(call), call.inputs[2]});
}

Result CrossEntropyGradient(const Call& call) {
  if (call.output_gradients[1] != nullptr) {
    return absl::UnimplementedError(
        "its second output, backprop, has no gradient");
  }
  const Tensor& backprop = call.outputs[1];
  PARDEV_ASSIGN_OR_RETURN(const Tensor weights,
                          Run(call, {op::kSumGrad, {{"axes", Shape{1}}}},
                              {Upstream(call), backprop}));
  return Run(call, {op::kMul}, {weights, backprop});
}

Result CollectiveReduceGradient(const Call& call) {
  PARDEV_ASSIGN_OR_RETURN(
      const std::string merge_op,
      call.op.attributes.GetOr<std::string>("merge_op", op::kAdd));
  if (merge_op != op::kAdd) {
    return absl::UnimplementedError(absl::StrCat(
        "merge_op \"", merge_op, "\" has no gradient; only \"Add\" has one"));
  }
  return SameOp(call);
}

// The mean and the deviation are those of the global batch, and this includes
// what flows through them.
Result StandardizeGradient(const Call& call) {
  PARDEV_ASSIGN_OR_RETURN(
      Tensor moments,
      Run(call, {op::kMoments}, {Upstream(call), call.outputs[0]}));
  PARDEV_ASSIGN_OR_RETURN(moments,
                          Run(call, {op::kCollectiveReduce}, {moments}));
  return Run(call, {op::kStandardizeGrad},
             {Upstream(call), call.outputs[0], call.inputs[2], moments});
}

struct Builtin {
  const char* op;
  Result (*gradient)(const Call&);
};

constexpr Builtin kBuiltins[] = {
    {op::kAdd, AddGradient},
    {op::kAlias, PassThrough},
    {op::kCast, CastGradient},
    {op::kCollectiveReduce, CollectiveReduceGradient},
    {op::kDiv, DivGradient},
    {op::kDropout, SameOp},
    {op::kExp, ExpGradient},
    {op::kGather, GatherGradient},
    {op::kGatherGrad, FirstInputOnly<GatherGradGradient>},
    {op::kIdentity, PassThrough},
    {op::kLog, LogGradient},
    {op::kMatMul, MatMulGradient},
    {op::kMean, ReductionGradient<op::kMeanGrad>},
    {op::kMeanGrad, FirstInputOnly<SpreadGradient<op::kMean>>},
    {op::kMul, MulGradient},
    {op::kNeg, SameOp},
    {op::kOnesLike, NoDependence},
    {op::kReadVariableOp, PassThrough},
    {op::kRelu, ReluGradient},
    {op::kReluGrad, FirstInputOnly<ReluGradGradient>},
    {op::kReshape, ReshapeGradient},
    {op::kReshapeLike, FirstInputOnly<ReshapeGradient>},
    {op::kSparseSoftmaxCrossEntropy, CrossEntropyGradient},
    {op::kSqrt, SqrtGradient},
    {op::kSquare, SquareGradient},
    {op::kStandardize, FirstInputOnly<StandardizeGradient>},
    {op::kSub, SubGradient},
    {op::kSum, ReductionGradient<op::kSumGrad>},
    {op::kSumGrad, FirstInputOnly<SpreadGradient<op::kSum>>},
    {op::kSumLike, FirstInputOnly<SumLikeGradient>},
    {op::kTanh, TanhGradient},
    {op::kZerosLike, NoDependence},
};

}  // namespace

GradientFunction FindBuiltinGradient(absl::string_view op) {
  for (const Builtin& builtin : kBuiltins) {
    if (builtin.op == op) return builtin.gradient;
  }
  return nullptr;
}

}  // namespace pardev::internal
