// Ops that reduce along axes, their gradients, and the product of matrices.
// None uses atomics, so each gives the same bits in every run.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "absl/status/status.h"
#include "gpu/host_device.h"
#include "gpu/launch.h"
#include "gpu/stream.h"
#include "gpu/transfer.h"
#include "hosts/eager/cuda/addressing.h"
#include "hosts/eager/cuda/cublas.h"
#include "hosts/eager/cuda/kernels.h"
#include "hosts/eager/elements.h"
#include "hosts/eager/op_attributes.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/parallel_device/device.h"

namespace pardev::internal::gpu {
namespace {

// A row up to this long takes one thread, and a longer one a block of them.
constexpr size_t kShortRow = 32;
// A sum is split into pieces at least this long, for up to this many blocks.
constexpr size_t kMinPiece = 8192;
constexpr size_t kBlocksWanted = 1024;

template <typename Reducer>
struct ReduceInOrder {
  PARDEV_HOST_DEVICE void operator()(size_t row) const {
    auto total = reducer.Identity();
    for (size_t i = 0; i < length; ++i) {
      total = reducer.Combine(total, reducer.Load(row, i));
    }
    reducer.Store(row, total);
  }

  Reducer reducer;
  size_t length;
};

template <typename Reducer>
absl::Status Reduce(cuda::Stream& stream, size_t rows, size_t length,
                    const Reducer& reducer) {
  if (length > kShortRow) {
    return cuda::ReduceRows(stream, rows, length, reducer);
  }
  return cuda::ForEach(stream, rows, ReduceInOrder<Reducer>{reducer, length});
}

// With `partials`, a long sum takes two passes: the first has a row for each
// piece, and the second, in which `x` is null, adds those up.
template <typename T>
struct Summation {
  // What sums accumulate in, so that long ones stay accurate.
  using Total =
      std::conditional_t<std::is_floating_point_v<T>, double, __int128_t>;

  PARDEV_HOST_DEVICE Total Identity() const { return 0; }
  PARDEV_HOST_DEVICE Total Combine(Total a, Total b) const { return a + b; }

  PARDEV_HOST_DEVICE Total Load(size_t row, size_t i) const {
    if (x == nullptr) return partials[(row * pieces) + i];
    if (pieces > 1) {
      i += row % pieces * piece_length;
      row /= pieces;
    }
    return i < length ? x[broadcast.DenseIndex(row, i)] : T{0};
  }

  PARDEV_HOST_DEVICE void Store(size_t row, Total total) const {
    if (x != nullptr && pieces > 1) {
      partials[row] = total;
    } else {
      out[row] = static_cast<T>(
          divisor == 1 ? total : total / static_cast<Total>(divisor));
    }
  }

  const T* x;
  T* out;
  Total* partials;
  size_t length;
  size_t pieces;
  size_t piece_length;
  int64_t divisor;
  Broadcast broadcast;
};

// Sums the input down to `kept`, and divides by `divisor`.
template <typename T>
absl::Status SumAs(const KernelCall& call, const Shape& kept, int64_t divisor) {
  using Total = typename Summation<T>::Total;
  const KernelInput& x = call.inputs[0];
  const size_t rows = call.outputs[0].size();
  if (rows == 0) return absl::OkStatus();
  const size_t length = x.size() / rows;
  const size_t pieces =
      std::max<size_t>(std::min(length / kMinPiece, kBlocksWanted / rows), 1);
  Summation<T> sum = {x.data<T>(), call.outputs[0].data<T>(),
                      nullptr,     length,
                      pieces,      (length + pieces - 1) / pieces,
                      divisor,     Broadcast(x.spec().shape, kept, kept)};
  cuda::Stream& stream = StreamOf(call);
  if (pieces == 1) return Reduce(stream, rows, length, sum);

  const auto bytes = static_cast<int64_t>(rows * pieces * sizeof(Total));
  PARDEV_ASSIGN_OR_RETURN(const Allocation scratch,
                          call.device.Allocate({DType::kUint8, {bytes}}));
  sum.partials = static_cast<Total*>(scratch.data);
  PARDEV_RETURN_IF_ERROR(Reduce(stream, rows * pieces, sum.piece_length, sum));
  sum.x = nullptr;
  return Reduce(stream, rows, pieces, sum);
}

absl::Status SumTo(const KernelCall& call, const Shape& kept, int64_t divisor) {
  return VisitArithmetic(call.inputs[0].spec().dtype, [&]<typename T>(T) {
    return SumAs<T>(call, kept, divisor);
  });
}

template <bool kMean>
absl::Status SumOrMean(const KernelCall& call) {
  PARDEV_ASSIGN_OR_RETURN(
      const ReducedAxes axes,
      ParseAxes(call.attributes, call.inputs[0].spec().shape));
  return SumTo(call, axes.kept, kMean ? axes.count : 1);
}

absl::Status SumLike(const KernelCall& call) {
  return SumTo(call, call.outputs[0].spec().shape, 1);
}

template <typename T>
struct Share {
  PARDEV_HOST_DEVICE void operator()(size_t i) const {
    out[i] =
        elements::Div()(gradient[broadcast.At(i).a], static_cast<T>(divisor));
  }

  const T* gradient;
  T* out;
  int64_t divisor;
  Broadcast broadcast;
};

template <bool kMean>
absl::Status SumOrMeanGrad(const KernelCall& call) {
  const KernelOutput& out = call.outputs[0];
  const Shape& shape = out.spec().shape;
  PARDEV_ASSIGN_OR_RETURN(const ReducedAxes axes,
                          ParseAxes(call.attributes, shape));
  const int64_t divisor = kMean ? axes.count : 1;
  return VisitArithmetic(out.spec().dtype, [&]<typename T>(T) {
    return cuda::ForEach(
        StreamOf(call), out.size(),
        Share<T>{call.inputs[0].data<T>(), out.data<T>(), divisor,
                 Broadcast(shape, axes.kept, axes.kept)});
  });
}

template <typename T>
struct FindLargest {
  struct Candidate {
    T value;
    size_t index;
  };

  // Comes last, and exceeds nothing.
  PARDEV_HOST_DEVICE Candidate Identity() const {
    if constexpr (std::is_floating_point_v<T>) {
      return {-std::numeric_limits<T>::infinity(), ~size_t{0}};
    } else {
      return {std::numeric_limits<T>::min(), ~size_t{0}};
    }
  }

  PARDEV_HOST_DEVICE Candidate Load(size_t row, size_t i) const {
    return {x[((row / stride * length) + i) * stride + (row % stride)], i};
  }

  PARDEV_HOST_DEVICE Candidate Combine(Candidate a, Candidate b) const {
    const Candidate first = a.index < b.index ? a : b;
    const Candidate second = a.index < b.index ? b : a;
    return elements::Exceeds(second.value, first.value) ? second : first;
  }

  PARDEV_HOST_DEVICE void Store(size_t row, Candidate best) const {
    out[row] = static_cast<int64_t>(best.index);
  }

  const T* x;
  int64_t* out;
  size_t length;
  size_t stride;
};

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
  return VisitArithmetic(x.spec().dtype, [&]<typename T>(T) {
    return Reduce(
        StreamOf(call), out.size(), length,
        FindLargest<T>{x.data<T>(), out.data<int64_t>(), length, stride});
  });
}

// For integers, which cuBLAS does not multiply. A thread for each result.
template <typename T>
struct DotProduct {
  PARDEV_HOST_DEVICE void operator()(size_t i) const {
    const T* a_row = a + (i / n * a_row_stride);
    const T* b_column = b + (i % n * b_column_stride);
    T total = 0;
    for (size_t inner = 0; inner < k; ++inner) {
      total = elements::Add()(total, elements::Mul()(a_row[inner * a_step],
                                                     b_column[inner * b_step]));
    }
    out[i] = total;
  }

  const T* a;
  const T* b;
  T* out;
  size_t k;
  size_t n;
  size_t a_row_stride;
  size_t a_step;
  size_t b_column_stride;
  size_t b_step;
};

template <typename T>
absl::Status MultiplyAs(const KernelCall& call, const MatMulSizes& sizes) {
  const T* a = call.inputs[0].data<T>();
  const T* b = call.inputs[1].data<T>();
  T* out = call.outputs[0].data<T>();
  const size_t m = sizes.m;
  const size_t k = sizes.k;
  const size_t n = sizes.n;
  if (m == 0 || n == 0 || k == 0) {
    return cuda::Fill(StreamOf(call), out, 0, m * n * sizeof(T));
  }
  if constexpr (std::is_floating_point_v<T>) {
    return Multiply(StreamOf(call), sizes, a, b, out);
  } else {
    return cuda::ForEach(
        StreamOf(call), m * n,
        DotProduct<T>{a, b, out, k, n, sizes.transpose_a ? 1 : k,
                      sizes.transpose_a ? m : 1, sizes.transpose_b ? k : 1,
                      sizes.transpose_b ? 1 : n});
  }
}

absl::Status MatMul(const KernelCall& call) {
  const TensorSpec& a = call.inputs[0].spec();
  PARDEV_ASSIGN_OR_RETURN(
      const MatMulSizes sizes,
      ParseMatMul(call.attributes, a, call.inputs[1].spec()));
  return VisitArithmetic(
      a.dtype, [&]<typename T>(T) { return MultiplyAs<T>(call, sizes); });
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
      {"MatMul", MatMul},
  };
}

}  // namespace pardev::internal::gpu
