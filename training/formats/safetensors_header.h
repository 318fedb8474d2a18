// The start of a safetensors file: a length, and that many bytes of JSON.

#ifndef PARDEV_TRAINING_FORMATS_SAFETENSORS_HEADER_H_
#define PARDEV_TRAINING_FORMATS_SAFETENSORS_HEADER_H_

#include <bit>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"

namespace pardev::internal {

static_assert(std::endian::native == std::endian::little,
              "safetensors data is used as it is stored");

// Ends a message that refuses some other kind of file.
inline constexpr char kConversionAdvice[] =
    "; to convert it, read its arrays in Python and call "
    "pardev.save({name: array, ...}, \"NEW.safetensors\")";

struct SafetensorsEntry {
  std::string type;  // As the file spells it, such as "F32".
  Shape shape;
  // Where its bytes lie, counted from the start of the data.
  uint64_t begin = 0;
  uint64_t end = 0;

  // UNIMPLEMENTED for a type that is no DType. `name` is for that error.
  absl::StatusOr<TensorSpec> Spec(absl::string_view name) const;
};

struct SafetensorsHeader {
  std::map<std::string, SafetensorsEntry> entries;
  std::map<std::string, std::string> metadata;
  uint64_t data_offset = 0;
};

// Reads the header of a file of `file_size` bytes, and checks that its entries
// fill the rest exactly. `read` copies bytes from an offset within the file.
absl::StatusOr<SafetensorsHeader> ReadSafetensorsHeader(
    uint64_t file_size,
    absl::FunctionRef<absl::Status(uint64_t, absl::Span<std::byte>)> read);

struct EncodedSafetensorsHeader {
  std::string bytes;
  std::vector<std::string> order;  // In which the tensors must follow.
};

absl::StatusOr<EncodedSafetensorsHeader> EncodeSafetensorsHeader(
    const std::map<std::string, TensorSpec>& specs,
    const std::map<std::string, std::string>& metadata);

// "F32" and so on, for a data type.
absl::string_view SafetensorsTypeName(DType dtype);

// Text from a file, fit for a message: quoted, escaped and cut short.
std::string Excerpt(absl::string_view text);

}  // namespace pardev::internal

#endif  // PARDEV_TRAINING_FORMATS_SAFETENSORS_HEADER_H_
