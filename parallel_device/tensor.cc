#include "pardev/parallel_device/tensor.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <string>
#include <type_traits>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "parallel_device/host_bytes.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev {
namespace {

constexpr int kSummaryValues = 10;

double Float8Value(DType dtype, uint8_t bits) {
  constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
  if (dtype == DType::kFloat8E8M0Fnu) {
    return bits == 0xFF ? kNaN : std::ldexp(1, bits - 127);
  }
  // As in IEEE 754; or no infinity, and NaN is the last value; or it is -0.
  enum Specials : uint8_t { kIeee, kFn, kFnuz };
  struct Format {
    int mantissa_bits;
    int bias;
    Specials specials;
  };
  // In the order of DType.
  static constexpr Format kFormats[] = {
      {4, 3, kIeee}, {3, 7, kIeee},  {3, 11, kFnuz}, {3, 7, kFn},
      {3, 8, kFnuz}, {2, 15, kIeee}, {2, 16, kFnuz}};
  const auto [mantissa_bits, bias, specials] =
      kFormats[static_cast<int>(dtype) - static_cast<int>(DType::kFloat8E3M4)];
  const int one = 1 << mantissa_bits;
  const int magnitude = bits & 0x7F;
  const int exponent = magnitude / one;
  const int mantissa = magnitude % one;
  const double sign = bits < 0x80 ? 1 : -1;
  if (specials == kIeee && exponent == 0x7F / one) {
    return mantissa == 0 ? sign * std::numeric_limits<double>::infinity()
                         : kNaN;
  }
  if ((specials == kFn && magnitude == 0x7F) ||
      (specials == kFnuz && bits == 0x80)) {
    return kNaN;
  }
  return sign * std::ldexp(exponent == 0 ? mantissa : one + mantissa,
                           std::max(exponent, 1) - bias - mantissa_bits);
}

std::string ElementString(DType dtype, const std::byte* element) {
  if (IsFloat8(dtype)) {
    return absl::StrCat(Float8Value(dtype, std::to_integer<uint8_t>(*element)));
  }
  if (IsComplex(dtype)) {
    const DType part = RealType(dtype);
    const std::string imaginary =
        ElementString(part, element + ElementSize(part));
    return absl::StrCat(ElementString(part, element),
                        imaginary[0] == '-' ? "" : "+", imaginary, "j");
  }
  return VisitDType(dtype, [element]<typename T>(T value) -> std::string {
    if constexpr (std::is_same_v<T, bool>) {
      return *element == std::byte{0} ? "false" : "true";
    } else {
      std::memcpy(&value, element, sizeof(value));
      if constexpr (std::is_arithmetic_v<T>) {
        return absl::StrCat(+value);
      } else {
        return absl::StrCat(value.ToFloat());
      }
    }
  });
}

// Writes nested lists, and "..." for what follows the first few values.
class SummaryWriter {
 public:
  SummaryWriter(DType dtype, const std::byte* data)
      : dtype_(dtype), next_(data) {}

  // NOLINTNEXTLINE(misc-no-recursion): at most kMaxRank deep.
  std::string Write(absl::Span<const int64_t> shape) {
    if (shape.empty()) {
      ++written_;
      return ElementString(dtype_,
                           std::exchange(next_, next_ + ElementSize(dtype_)));
    }
    if (shape[0] == 0) ++written_;
    std::string text = "[";
    for (int64_t row = 0; row < shape[0]; ++row) {
      if (row > 0) text += ", ";
      if (written_ >= kSummaryValues) return text + "...]";
      text += Write(shape.subspan(1));
    }
    return text + "]";
  }

 private:
  DType dtype_;
  const std::byte* next_;
  int written_ = 0;
};

}  // namespace

absl::StatusOr<TensorSpec> TensorHandle::spec() const {
  PARDEV_ASSIGN_OR_RETURN(Shape dimensions, shape());
  return TensorSpec{dtype(), std::move(dimensions)};
}

std::string TensorHandle::Summary() const {
  if (!HasBytes(dtype())) return absl::StrCat("<", DTypeName(dtype()), ">");
  const absl::StatusOr<internal::HostBytes> copy =
      internal::HostBytes::CopyOf(*this);
  if (!copy.ok()) return absl::StrCat("<", copy.status().message(), ">");
  return SummaryWriter(dtype(), copy->bytes().data()).Write(copy->spec().shape);
}

}  // namespace pardev
