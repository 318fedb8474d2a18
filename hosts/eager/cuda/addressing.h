// How kernels find their elements, and read them whatever the data type.

#ifndef PARDEV_HOSTS_EAGER_CUDA_ADDRESSING_H_
#define PARDEV_HOSTS_EAGER_CUDA_ADDRESSING_H_

#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "gpu/host_device.h"
#include "hosts/eager/broadcast.h"
#include "hosts/eager/elements.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/hosts/eager/kernel.h"

namespace pardev::internal::gpu {

// A BroadcastPlan that a kernel can take by value.
class Broadcast {
 public:
  struct Offsets {
    size_t a = 0;
    size_t b = 0;
  };

  Broadcast(const Shape& dense, const Shape& a, const Shape& b) {
    const BroadcastPlan plan = PlanBroadcast(dense, a, b);
    Append(plan.row);
    for (const BroadcastPlan::Dimension& outer : plan.outer) Append(outer);
  }

  // Where `a` and `b` hold the element at `index` of the dense tensor.
  PARDEV_HOST_DEVICE Offsets At(size_t index) const {
    Offsets offsets;
    size_t a_stride = 1;
    size_t b_stride = 1;
    for (size_t d = 0; d < rank_; ++d) {
      const size_t position = TakePosition(index, d, d + 1 == rank_);
      if (!Repeats(a_repeats_, d)) {
        offsets.a += position * a_stride;
        a_stride *= sizes_[d];
      }
      if (!Repeats(b_repeats_, d)) {
        offsets.b += position * b_stride;
        b_stride *= sizes_[d];
      }
    }
    return offsets;
  }

  // The inverse: where the dense tensor repeats element `a` for time `copy`.
  PARDEV_HOST_DEVICE size_t DenseIndex(size_t a, size_t copy) const {
    size_t index = 0;
    size_t stride = 1;
    for (size_t d = 0; d < rank_; ++d) {
      const bool last = d + 1 == rank_;
      index += stride * (Repeats(a_repeats_, d) ? TakePosition(copy, d, last)
                                                : TakePosition(a, d, last));
      stride *= sizes_[d];
    }
    return index;
  }

 private:
  // A plan's dimensions are at least 2 long, unless it has only one.
  static constexpr size_t kMaxDimensions =
      std::countr_zero(static_cast<uint64_t>(kMaxElements));

  void Append(const BroadcastPlan::Dimension& dimension) {
    if (dimension.a_stride == 0) a_repeats_ |= uint64_t{1} << rank_;
    if (dimension.b_stride == 0) b_repeats_ |= uint64_t{1} << rank_;
    sizes_[rank_++] = dimension.size;
  }

  PARDEV_HOST_DEVICE static bool Repeats(uint64_t mask, size_t d) {
    return ((mask >> d) & 1) != 0;
  }

  // Splits the position along dimension `d` off `index`.
  PARDEV_HOST_DEVICE size_t TakePosition(size_t& index, size_t d,
                                         bool last) const {
    if (last) return index;
    const size_t position = index % sizes_[d];
    index /= sizes_[d];
    return position;
  }

  size_t rank_ = 0;
  uint64_t a_repeats_ = 0;
  uint64_t b_repeats_ = 0;
  size_t sizes_[kMaxDimensions] = {};  // From the inside out.
};

// The exact value of an element: one of the two fields, by its data type.
struct Number {
  int64_t integer = 0;  // A uint64 keeps its bits.
  double real = 0;
};

// Elements whose data type is known only at run time, so that one kernel serves
// all types. Every thread takes the same branch.
class AnyElements {
 public:
  explicit AnyElements(const KernelInput& input)
      : data_(input.data()), dtype_(static_cast<size_t>(input.spec().dtype)) {}

  PARDEV_HOST_DEVICE DType dtype() const { return static_cast<DType>(dtype_); }

  PARDEV_HOST_DEVICE Number operator[](size_t index) const {
    return VisitDType(dtype(), Loader{data_, index});
  }

 private:
  struct Loader {
    template <typename T>
    PARDEV_HOST_DEVICE Number operator()(T /*type*/) const {
      const T value = static_cast<const T*>(data)[index];
      if constexpr (std::is_integral_v<T>) {
        return {static_cast<int64_t>(value), 0};
      } else {
        return {0, elements::Cast<double>(value)};
      }
    }

    const void* data;
    size_t index;
  };

  const void* data_;
  size_t dtype_;
};

}  // namespace pardev::internal::gpu

#endif  // PARDEV_HOSTS_EAGER_CUDA_ADDRESSING_H_
