#include "collectives/mpi/partial.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "absl/types/span.h"
#include "collectives/shared_memory/reduce_kernel.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"

namespace pardev::internal::mpi {
namespace {

using Inputs = absl::Span<const std::byte* const>;

template <typename T>
void CombineHalfFloats(Inputs inputs, bool multiply, size_t count,
                       float* partial) {
  // Unlike +0, -0 leaves every value as it is.
  std::fill_n(partial, count, multiply ? 1.0F : -0.0F);
  for (const std::byte* input : inputs) {
    const auto* values = reinterpret_cast<const T*>(input);
    for (size_t i = 0; i < count; ++i) {
      const float value = values[i].ToFloat();
      partial[i] = multiply ? partial[i] * value : partial[i] + value;
    }
  }
}

template <typename T>
void SumIntegers(Inputs inputs, size_t count, int64_t* partial) {
  std::fill_n(partial, sizeof(T) == 8 ? 2 * count : count, 0);
  for (const std::byte* input : inputs) {
    const auto* values = reinterpret_cast<const T*>(input);
    for (size_t i = 0; i < count; ++i) {
      if constexpr (sizeof(T) == 8) {
        partial[2 * i] += static_cast<int64_t>(values[i] >> 32);
        partial[(2 * i) + 1] += static_cast<uint32_t>(values[i]);
      } else {
        partial[i] += values[i];
      }
    }
  }
}

template <typename T>
void DivideIntegers(const int64_t* total, int ranks, size_t count, T* result) {
  for (size_t i = 0; i < count; ++i) {
    if constexpr (sizeof(T) == 8) {
      const __int128_t high = total[2 * i];
      const __int128_t sum = (high * (int64_t{1} << 32)) + total[(2 * i) + 1];
      result[i] = static_cast<T>(sum / ranks);
    } else {
      result[i] = static_cast<T>(total[i] / ranks);
    }
  }
}

template <bool kDivide, typename T, typename Wide>
void FinishFloats(const Wide* total, int ranks, size_t count, T* result) {
  for (size_t i = 0; i < count; ++i) {
    Wide value = kDivide ? total[i] / static_cast<Wide>(ranks) : total[i];
    if (std::isnan(value)) value = std::numeric_limits<Wide>::quiet_NaN();
    if constexpr (std::is_class_v<T>) {
      result[i] = T::FromFloat(value);
    } else {
      result[i] = value;
    }
  }
}

}  // namespace

Partial::Partial(DType dtype, Reduction reduction, int ranks)
    : dtype_(dtype), reduction_(reduction), ranks_(ranks), wide_dtype_(dtype) {
  if (!IsFloat(dtype) && reduction == Reduction::kMean) {
    wide_dtype_ = DType::kInt64;
    lanes_ = ElementSize(dtype) == 8 ? 2 : 1;
  } else if (IsFloat(dtype) && ElementSize(dtype) == 2 &&
             reduction != Reduction::kMin && reduction != Reduction::kMax) {
    wide_dtype_ = DType::kFloat32;
  }
}

void Partial::Combine(Inputs inputs, size_t count, std::byte* partial) const {
  if (!is_wider()) {
    ReduceElements({dtype_, reduction(), inputs, {&partial, 1}, count});
    return;
  }
  VisitDType(dtype_, [&]<typename T>(T) {
    if constexpr (std::is_class_v<T>) {
      CombineHalfFloats<T>(inputs, reduction_ == Reduction::kProd, count,
                           reinterpret_cast<float*>(partial));
    } else if constexpr (std::is_integral_v<T>) {
      SumIntegers<T>(inputs, count, reinterpret_cast<int64_t*>(partial));
    }
  });
}

void Partial::Finish(const std::byte* total, size_t count,
                     std::byte* result) const {
  // MPI's own float32 and float64 totals may hold any kind of NaN.
  if (!is_wider() && (!IsFloat(dtype_) || ElementSize(dtype_) == 2)) {
    std::memcpy(result, total, count * bytes());
    return;
  }
  VisitDType(dtype_, [&]<typename T>(T) {
    auto* to = reinterpret_cast<T*>(result);
    if constexpr (std::is_integral_v<T>) {
      DivideIntegers(reinterpret_cast<const int64_t*>(total), ranks_, count,
                     to);
    } else {
      using Wide = std::conditional_t<std::is_class_v<T>, float, T>;
      const auto* from = reinterpret_cast<const Wide*>(total);
      if (reduction_ == Reduction::kMean) {
        FinishFloats<true>(from, ranks_, count, to);
      } else {
        FinishFloats<false>(from, ranks_, count, to);
      }
    }
  });
}

}  // namespace pardev::internal::mpi
