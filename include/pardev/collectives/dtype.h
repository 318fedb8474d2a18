#ifndef PARDEV_COLLECTIVES_DTYPE_H_
#define PARDEV_COLLECTIVES_DTYPE_H_

#include <complex>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "absl/strings/string_view.h"
#include "pardev/collectives/float16.h"

namespace pardev {

enum class DType : uint8_t {
  kBool,
  kInt8,
  kUint8,
  kInt16,
  kUint16,
  kInt32,
  kUint32,
  kInt64,
  kUint64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  // A handle to a variable. Like kOpaque, it has no bytes to move.
  kResource,
  // Any other type that a host knows, such as a string.
  kOpaque,
  // std::complex<float> and std::complex<double>.
  kComplex64,
  kComplex128,
  // The 8-bit floats of ml_dtypes and DLPack. They are moved, never computed
  // on.
  kFloat8E3M4,
  kFloat8E4M3,
  kFloat8E4M3B11Fnuz,
  kFloat8E4M3Fn,
  kFloat8E4M3Fnuz,
  kFloat8E5M2,
  kFloat8E5M2Fnuz,
  kFloat8E8M0Fnu,
};

// The types that VisitDType and every kind of op know.
inline constexpr DType kDataTypes[] = {
    DType::kBool,   DType::kInt8,    DType::kUint8,    DType::kInt16,
    DType::kUint16, DType::kInt32,   DType::kUint32,   DType::kInt64,
    DType::kUint64, DType::kFloat16, DType::kBFloat16, DType::kFloat32,
    DType::kFloat64};

// Every type whose elements are plain bytes, which collectives can move.
inline constexpr DType kTypesWithBytes[] = {
    DType::kBool,           DType::kInt8,           DType::kUint8,
    DType::kInt16,          DType::kUint16,         DType::kInt32,
    DType::kUint32,         DType::kInt64,          DType::kUint64,
    DType::kFloat16,        DType::kBFloat16,       DType::kFloat32,
    DType::kFloat64,        DType::kComplex64,      DType::kComplex128,
    DType::kFloat8E3M4,     DType::kFloat8E4M3,     DType::kFloat8E4M3B11Fnuz,
    DType::kFloat8E4M3Fn,   DType::kFloat8E4M3Fnuz, DType::kFloat8E5M2,
    DType::kFloat8E5M2Fnuz, DType::kFloat8E8M0Fnu};

// Whether `dtype` is one of kDataTypes.
constexpr bool IsData(DType dtype) { return dtype <= DType::kFloat64; }

constexpr bool IsComplex(DType dtype) {
  return dtype == DType::kComplex64 || dtype == DType::kComplex128;
}

constexpr bool IsFloat8(DType dtype) {
  return dtype >= DType::kFloat8E3M4 && dtype <= DType::kFloat8E8M0Fnu;
}

// Whether `dtype` is one of kTypesWithBytes.
constexpr bool HasBytes(DType dtype) {
  return IsData(dtype) || IsComplex(dtype) || IsFloat8(dtype);
}

// The type of a complex number's two parts. Any other type is its own.
constexpr DType RealType(DType dtype) {
  if (!IsComplex(dtype)) return dtype;
  return dtype == DType::kComplex64 ? DType::kFloat32 : DType::kFloat64;
}

// Whether `dtype` is a real float of 16 to 64 bits.
constexpr bool IsFloat(DType dtype) {
  return dtype >= DType::kFloat16 && dtype <= DType::kFloat64;
}

// "float32", "bool" and so on.
absl::string_view DTypeName(DType dtype);

// Returns `visitor(T{})`, where T is the C++ type of `dtype`, which must be one
// of kDataTypes.
template <typename Visitor>
constexpr decltype(auto) VisitDType(DType dtype, Visitor&& visitor) {
  // NOLINTBEGIN(bugprone-branch-clone): the branches differ in type.
  switch (dtype) {
    case DType::kBool:
      return visitor(bool{});
    case DType::kInt8:
      return visitor(int8_t{});
    case DType::kUint8:
      return visitor(uint8_t{});
    case DType::kInt16:
      return visitor(int16_t{});
    case DType::kUint16:
      return visitor(uint16_t{});
    case DType::kInt32:
      return visitor(int32_t{});
    case DType::kUint32:
      return visitor(uint32_t{});
    case DType::kInt64:
      return visitor(int64_t{});
    case DType::kUint64:
      return visitor(uint64_t{});
    case DType::kFloat16:
      return visitor(Float16{});
    case DType::kBFloat16:
      return visitor(BFloat16{});
    case DType::kFloat32:
      return visitor(float{});
    default:
      return visitor(double{});
  }
  // NOLINTEND(bugprone-branch-clone)
}

// Bytes per element; 0 unless HasBytes(dtype).
constexpr size_t ElementSize(DType dtype) {
  if (IsComplex(dtype)) return dtype == DType::kComplex64 ? 8 : 16;
  if (!IsData(dtype)) return IsFloat8(dtype) ? 1 : 0;
  return VisitDType(dtype, [](auto element) { return sizeof(element); });
}

// The DType of the C++ type T.
template <typename T>
consteval DType DTypeOf() {
  if (std::is_same_v<T, std::complex<float>>) return DType::kComplex64;
  if (std::is_same_v<T, std::complex<double>>) return DType::kComplex128;
  for (DType dtype : kDataTypes) {
    if (VisitDType(dtype, []<typename U>(U) { return std::is_same_v<T, U>; })) {
      return dtype;
    }
  }
  throw "T is not the type of any DType";  // A compile-time error.
}

}  // namespace pardev

#endif  // PARDEV_COLLECTIVES_DTYPE_H_
