// Ops that compute each element from the same element of their inputs.

#include <cstddef>
#include <type_traits>

#include "absl/status/status.h"
#include "gpu/host_device.h"
#include "gpu/launch.h"
#include "hosts/eager/cuda/addressing.h"
#include "hosts/eager/cuda/fault_record.h"
#include "hosts/eager/cuda/kernels.h"
#include "hosts/eager/elements.h"
#include "hosts/eager/op_attributes.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/hosts/eager/ops.h"

namespace pardev::internal::gpu {
namespace {

Broadcast BroadcastOf(const KernelCall& call) {
  return {call.outputs[0].spec().shape, call.inputs[0].spec().shape,
          call.inputs[1].spec().shape};
}

template <typename Element, typename T>
struct Combine {
  PARDEV_HOST_DEVICE void operator()(size_t i) const {
    const Broadcast::Offsets at = broadcast.At(i);
    if constexpr (std::is_same_v<Element, elements::Div> &&
                  std::is_integral_v<T>) {
      if (b[at.b] == 0) faults->Report(Fault::kDiv);
    }
    out[i] = Element()(a[at.a], b[at.b]);
  }

  const T* a;
  const T* b;
  T* out;
  FaultRecord* faults;
  Broadcast broadcast;
};

template <typename Element>
absl::Status Binary(const KernelCall& call) {
  const KernelOutput& out = call.outputs[0];
  return VisitArithmetic(out.spec().dtype, [&]<typename T>(T) {
    return cuda::ForEach(
        StreamOf(call), out.size(),
        Combine<Element, T>{call.inputs[0].data<T>(), call.inputs[1].data<T>(),
                            out.data<T>(), FaultRecordOf(call),
                            BroadcastOf(call)});
  });
}

struct Compare {
  PARDEV_HOST_DEVICE void operator()(size_t i) const {
    const Broadcast::Offsets at = broadcast.At(i);
    const Number x = a[at.a];
    const Number y = b[at.b];
    out[i] = elements::Equal()(x.integer, y.integer) &&
             elements::Equal()(x.real, y.real);
  }

  AnyElements a;
  AnyElements b;
  bool* out;
  Broadcast broadcast;
};

absl::Status Equal(const KernelCall& call) {
  const KernelOutput& out = call.outputs[0];
  return cuda::ForEach(
      StreamOf(call), out.size(),
      Compare{AnyElements(call.inputs[0]), AnyElements(call.inputs[1]),
              out.data<bool>(), BroadcastOf(call)});
}

template <typename Element, typename T>
struct Transform {
  PARDEV_HOST_DEVICE void operator()(size_t i) const {
    out[i] = Element()(x[i]);
  }

  const T* x;
  T* out;
};

template <typename Element, typename T>
absl::Status LaunchTransform(const KernelCall& call) {
  const KernelInput& x = call.inputs[0];
  return cuda::ForEach(
      StreamOf(call), x.size(),
      Transform<Element, T>{x.data<T>(), call.outputs[0].data<T>()});
}

template <typename Element>
absl::Status Unary(const KernelCall& call) {
  return VisitArithmetic(call.inputs[0].spec().dtype, [&]<typename T>(T) {
    return LaunchTransform<Element, T>(call);
  });
}

template <typename Element>
absl::Status FloatUnary(const KernelCall& call) {
  return VisitFloat(call.inputs[0].spec().dtype, [&]<typename T>(T) {
    return LaunchTransform<Element, T>(call);
  });
}

absl::Status AssignAdd(const KernelCall& call) {
  const KernelOutput& total = call.outputs[0];
  const KernelInput inputs[] = {{total.spec(), total.size(), total.data()},
                                call.inputs[0]};
  KernelCall add = call;
  add.inputs = inputs;
  return Binary<elements::Add>(add);
}

template <typename T>
struct Momentum {
  PARDEV_HOST_DEVICE void operator()(size_t i) const {
    elements::MomentumStep(weight[i], velocity[i], gradient[i], learning_rate,
                           momentum);
  }

  const T* gradient;
  T* weight;
  T* velocity;
  T learning_rate;
  T momentum;
};

absl::Status ApplyMomentum(const KernelCall& call) {
  PARDEV_ASSIGN_OR_RETURN(const ops::MomentumOptions options,
                          ParseMomentum(call.attributes));
  const KernelInput& gradient = call.inputs[0];
  return VisitFloat(gradient.spec().dtype, [&]<typename T>(T) {
    return cuda::ForEach(
        StreamOf(call), gradient.size(),
        Momentum<T>{gradient.data<T>(), call.outputs[0].data<T>(),
                    call.outputs[1].data<T>(),
                    static_cast<T>(options.learning_rate),
                    static_cast<T>(options.momentum)});
  });
}

}  // namespace

KernelList ElementwiseKernels() {
  return {
      {"Add", Binary<elements::Add>},
      {"Sub", Binary<elements::Sub>},
      {"Mul", Binary<elements::Mul>},
      {"Div", Binary<elements::Div>},
      {"ReluGrad", Binary<elements::ReluGrad>},
      {"Equal", Equal},
      {"Neg", Unary<elements::Neg>},
      {"Square", Unary<elements::Square>},
      {"Relu", Unary<elements::Relu>},
      {"Sqrt", FloatUnary<elements::Sqrt>},
      {"Exp", FloatUnary<elements::Exp>},
      {"Log", FloatUnary<elements::Log>},
      {"Tanh", FloatUnary<elements::Tanh>},
      {"AssignAddVariableOp", AssignAdd},
      {"ApplyMomentum", ApplyMomentum},
  };
}

}  // namespace pardev::internal::gpu
