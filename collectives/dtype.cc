#include "pardev/collectives/dtype.h"

#include <cstddef>
#include <iterator>

#include "absl/strings/string_view.h"

namespace pardev {

absl::string_view DTypeName(DType dtype) {
  static constexpr absl::string_view kNames[] = {
      "bool",     "int8",    "uint8",   "int16",    "uint16",
      "int32",    "uint32",  "int64",   "uint64",   "float16",
      "bfloat16", "float32", "float64", "resource", "opaque"};
  const auto index = static_cast<size_t>(dtype);
  return index < std::size(kNames) ? kNames[index] : "unknown";
}

}  // namespace pardev
