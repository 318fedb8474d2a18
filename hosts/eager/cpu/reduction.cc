// Ops that reduce along axes, and their gradients.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "absl/numeric/int128.h"
#include "absl/status/status.h"
#include "hosts/eager/broadcast.h"
#include "hosts/eager/cpu/kernels.h"
#include "hosts/eager/cpu/loops.h"
#include "hosts/eager/elements.h"
#include "hosts/eager/op_attributes.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/parallel_device/device.h"

namespace pardev::internal::cpu {
namespace {

// What sums of T accumulate in, so that long ones stay accurate.
template <typename T>
using Total =
    std::conditional_t<std::is_floating_point_v<T>, double, absl::int128>;

template <typename T>
void Accumulate(const BroadcastPlan& plan, const T* x, Total<T>* totals) {
  const BroadcastPlan::Dimension row = plan.row;
  const TypedLoops<T>& loops = LoopsOf<T>();
  plan.ForEachRow([&](size_t at, size_t total_at, size_t /*unused*/) {
    if constexpr (std::is_integral_v<T>) {
      for (size_t i = 0; i < row.size; ++i) {
        totals[total_at + (i * row.a_stride)] += x[at + i];
      }
    } else if (row.a_stride == 0) {
      totals[total_at] += loops.sum(x + at, row.size);
    } else {
      loops.add_to_doubles(x + at, totals + total_at, row.size);
    }
  });
}

// Sums the input down to `kept`, and divides by `divisor`.
absl::Status Reduce(const KernelCall& call, const Shape& kept,
                    int64_t divisor) {
  const KernelInput& x = call.inputs[0];
  const KernelOutput& out = call.outputs[0];
  return VisitArithmetic(x.spec().dtype, [&]<typename T>(T) -> absl::Status {
    const auto bytes = static_cast<int64_t>(out.size() * sizeof(Total<T>));
    PARDEV_ASSIGN_OR_RETURN(const Allocation scratch, call.device.Allocate({DType::kUint8, {bytes}}));
    auto* totals = static_cast<Total<T>*>(scratch.data);
    std::fill_n(totals, out.size(), Total<T>{0});
    Accumulate(PlanBroadcast(x.spec().shape, kept, kept), x.data<T>(), totals);
    std::transform(
        totals, totals + out.size(), out.data<T>(), [divisor](Total<T> total) {
          return static_cast<T>(
              divisor == 1 ? total : total / static_cast<Total<T>>(divisor));
        });
    return absl::OkStatus();
  });
}

template <bool kMean>
absl::Status SumOrMean(const KernelCall& call) {
  PARDEV_ASSIGN_OR_RETURN(
      const ReducedAxes axes,
      ParseAxes(call.attributes, call.inputs[0].spec().shape));
  return Reduce(call, axes.kept, kMean ? axes.count : 1);
}

absl::Status SumLike(const KernelCall& call) {
  return Reduce(call, call.outputs[0].spec().shape, 1);
}

template <bool kMean>
absl::Status SumOrMeanGrad(const KernelCall& call) {
  const TensorSpec& spec = call.outputs[0].spec();
  PARDEV_ASSIGN_OR_RETURN(const ReducedAxes axes,
                          ParseAxes(call.attributes, spec.shape));
  const BroadcastPlan plan = PlanBroadcast(spec.shape, axes.kept, axes.kept);
  VisitArithmetic(spec.dtype, [&]<typename T>(T) {
    const auto share = [count = static_cast<T>(axes.count)](T gradient) {
      return elements::Div()(gradient, kMean ? count : T{1});
    };
    plan.ForEachRow([&](size_t at, size_t gradient_at, size_t /*unused*/) {
      const T* gradient = call.inputs[0].data<T>() + gradient_at;
      T* out = call.outputs[0].data<T>() + at;
      if (plan.row.a_stride == 0) {
        std::fill_n(out, plan.row.size, share(*gradient));
      } else {
        std::transform(gradient, gradient + plan.row.size, out, share);
      }
    });
  });
  return absl::OkStatus();
}

absl::Status ArgMax(const KernelCall& call) {
  const KernelInput& x = call.inputs[0];
  const KernelOutput& out = call.outputs[0];
  const Shape& shape = x.spec().shape;
  PARDEV_ASSIGN_OR_RETURN(const size_t axis, ParseAxis(call.attributes, shape));
  const auto length = static_cast<size_t>(shape[axis]);
  size_t stride = 1;
  for (size_t inner = axis + 1; inner < shape.size(); ++inner) {
    stride *= shape[inner];
  }
  VisitArithmetic(x.spec().dtype, [&]<typename T>(T) {
    for (size_t index = 0; index < out.size(); ++index) {
      const T* first =
          x.data<T>() + (index / stride * stride * length) + (index % stride);
      size_t best = 0;
      for (size_t i = 1; i < length; ++i) {
        if (elements::Exceeds(first[i * stride], first[best * stride])) {
          best = i;
        }
      }
      out.data<int64_t>()[index] = static_cast<int64_t>(best);
    }
  });
  return absl::OkStatus();
}

}  // namespace

KernelList ReductionKernels() {
  return {
      {"Sum", SumOrMean<false>},
      {"Mean", SumOrMean<true>},
      {"SumLike", SumLike},
      {"SumGrad", SumOrMeanGrad<false>},
      {"MeanGrad", SumOrMeanGrad<true>},
      {"ArgMax", ArgMax},
  };
}

}  // namespace pardev::internal::cpu
