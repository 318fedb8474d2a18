#include "pardev/collectives/dtype.h"

#include <cstddef>
#include <iterator>

#include "absl/strings/string_view.h"

namespace pardev {

absl::string_view DTypeName(DType dtype) {
  static constexpr absl::string_view kNames[] = {
      "bool",          "int8",
      "uint8",         "int16",
      "uint16",        "int32",
      "uint32",        "int64",
      "uint64",        "float16",
      "bfloat16",      "float32",
      "float64",       "resource",
      "opaque",        "complex64",
      "complex128",    "float8_e3m4",
      "float8_e4m3",   "float8_e4m3b11fnuz",
      "float8_e4m3fn", "float8_e4m3fnuz",
      "float8_e5m2",   "float8_e5m2fnuz",
      "float8_e8m0fnu"};
  const auto index = static_cast<size_t>(dtype);
  return index < std::size(kNames) ? kNames[index] : "unknown";
}

}  // namespace pardev
