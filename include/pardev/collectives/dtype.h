#ifndef PARDEV_COLLECTIVES_DTYPE_H_
#define PARDEV_COLLECTIVES_DTYPE_H_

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
};

// Every type whose elements are plain bytes.
inline constexpr DType kDataTypes[] = {
    DType::kBool,   DType::kInt8,    DType::kUint8,    DType::kInt16,
    DType::kUint16, DType::kInt32,   DType::kUint32,   DType::kInt64,
    DType::kUint64, DType::kFloat16, DType::kBFloat16, DType::kFloat32,
    DType::kFloat64};

constexpr bool IsData(DType dtype) { return dtype <= DType::kFloat64; }

constexpr bool IsFloat(DType dtype) {
  return dtype >= DType::kFloat16 && dtype <= DType::kFloat64;
}

// "float32", "bool" and so on.
absl::string_view DTypeName(DType dtype);

// Returns `visitor(T{})`, where T is the C++ type of `dtype`, a data type.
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

// Bytes per element; 0 unless IsData(dtype).
constexpr size_t ElementSize(DType dtype) {
  if (!IsData(dtype)) return 0;
  return VisitDType(dtype, [](auto element) { return sizeof(element); });
}

// The DType of the C++ type T.
template <typename T>
consteval DType DTypeOf() {
  for (DType dtype : kDataTypes) {
    if (VisitDType(dtype, []<typename U>(U) { return std::is_same_v<T, U>; })) {
      return dtype;
    }
  }
  throw "T is not the type of any DType";  // A compile-time error.
}

}  // namespace pardev

#endif  // PARDEV_COLLECTIVES_DTYPE_H_
