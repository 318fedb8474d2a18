// Ops that compute each element from the same element of their inputs.

#include <algorithm>
#include <cstddef>

#include "absl/algorithm/container.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "hosts/eager/broadcast.h"
#include "hosts/eager/cpu/kernels.h"
#include "hosts/eager/cpu/loops.h"
#include "hosts/eager/elements.h"
#include "hosts/eager/op_attributes.h"
#include "pardev/collectives/dtype.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/hosts/eager/ops.h"

namespace pardev::internal::cpu {
namespace {

BroadcastPlan PlanOf(const KernelCall& call) {
  return PlanBroadcast(call.outputs[0].spec().shape,
                       call.inputs[0].spec().shape,
                       call.inputs[1].spec().shape);
}

template <BinaryOp kOp>
absl::Status Binary(const KernelCall& call) {
  const KernelInput& a = call.inputs[0];
  const KernelInput& b = call.inputs[1];
  const KernelOutput& out = call.outputs[0];
  VisitArithmetic(out.spec().dtype, [&]<typename T>(T) {
    const auto loop = LoopsOf<T>().binary[static_cast<size_t>(kOp)];
    if (a.size() == out.size() && b.size() == out.size()) {
      loop(a.data<T>(), b.data<T>(), Repeat::kNeither, out.data<T>(),
           out.size());
      return;
    }
    const BroadcastPlan plan = PlanOf(call);
    Repeat repeat = Repeat::kNeither;
    if (plan.row.a_stride == 0) repeat = Repeat::kA;
    if (plan.row.b_stride == 0) repeat = Repeat::kB;
    plan.ForEachRow([&](size_t at, size_t a_at, size_t b_at) {
      loop(a.data<T>() + a_at, b.data<T>() + b_at, repeat, out.data<T>() + at,
           plan.row.size);
    });
  });
  return absl::OkStatus();
}

absl::Status Div(const KernelCall& call) {
  const KernelInput& b = call.inputs[1];
  const auto has_zero = [&]<typename T>(T zero) {
    return absl::c_linear_search(absl::MakeSpan(b.data<T>(), b.size()), zero);
  };
  if (!IsFloat(b.spec().dtype) && call.outputs[0].size() > 0 &&
      VisitArithmetic(b.spec().dtype, has_zero)) {
    return absl::InvalidArgumentError("integer division by zero");
  }
  return Binary<BinaryOp::kDiv>(call);
}

absl::Status Equal(const KernelCall& call) {
  const BroadcastPlan plan = PlanOf(call);
  const BroadcastPlan::Dimension row = plan.row;
  VisitDType(call.inputs[0].spec().dtype, [&]<typename T>(T) {
    plan.ForEachRow([&](size_t at, size_t a_at, size_t b_at) {
      const T* a = call.inputs[0].data<T>() + a_at;
      const T* b = call.inputs[1].data<T>() + b_at;
      bool* out = call.outputs[0].data<bool>() + at;
      for (size_t i = 0; i < row.size; ++i) {
        out[i] = elements::Equal()(a[i * row.a_stride], b[i * row.b_stride]);
      }
    });
  });
  return absl::OkStatus();
}

template <UnaryOp kOp>
absl::Status Unary(const KernelCall& call) {
  const KernelInput& x = call.inputs[0];
  VisitArithmetic(x.spec().dtype, [&]<typename T>(T) {
    LoopsOf<T>().unary[static_cast<size_t>(kOp)](
        x.data<T>(), call.outputs[0].data<T>(), x.size());
  });
  return absl::OkStatus();
}

// Calls the C library for each element, for its accuracy over the whole range.
template <typename Element>
absl::Status Transcendental(const KernelCall& call) {
  const KernelInput& x = call.inputs[0];
  VisitFloat(x.spec().dtype, [&]<typename T>(T) {
    std::transform(x.data<T>(), x.data<T>() + x.size(),
                   call.outputs[0].data<T>(), Element());
  });
  return absl::OkStatus();
}

absl::Status AssignAdd(const KernelCall& call) {
  const KernelInput& x = call.inputs[0];
  VisitArithmetic(x.spec().dtype, [&]<typename T>(T) {
    LoopsOf<T>().add_to(x.data<T>(), call.outputs[0].data<T>(), x.size());
  });
  return absl::OkStatus();
}

absl::Status ApplyMomentum(const KernelCall& call) {
  PARDEV_ASSIGN_OR_RETURN(const ops::MomentumOptions options,
                          ParseMomentum(call.attributes));
  const KernelInput& gradient = call.inputs[0];
  VisitFloat(gradient.spec().dtype, [&]<typename T>(T) {
    LoopsOf<T>().momentum(gradient.data<T>(), call.outputs[0].data<T>(),
                          call.outputs[1].data<T>(), gradient.size(),
                          static_cast<T>(options.learning_rate),
                          static_cast<T>(options.momentum));
  });
  return absl::OkStatus();
}

}  // namespace

KernelList ElementwiseKernels() {
  return {
      {"Add", Binary<BinaryOp::kAdd>},
      {"Sub", Binary<BinaryOp::kSub>},
      {"Mul", Binary<BinaryOp::kMul>},
      {"Div", Div},
      {"ReluGrad", Binary<BinaryOp::kReluGrad>},
      {"Equal", Equal},
      {"Neg", Unary<UnaryOp::kNeg>},
      {"Square", Unary<UnaryOp::kSquare>},
      {"Relu", Unary<UnaryOp::kRelu>},
      {"Sqrt", Unary<UnaryOp::kSqrt>},
      {"Exp", Transcendental<elements::Exp>},
      {"Log", Transcendental<elements::Log>},
      {"Tanh", Transcendental<elements::Tanh>},
      {"AssignAddVariableOp", AssignAdd},
      {"ApplyMomentum", ApplyMomentum},
  };
}

}  // namespace pardev::internal::cpu
