#include "pardev/parallel_device/tensor.h"

#include <cstddef>
#include <cstdint>
#include <cstring>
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

std::string ElementString(DType dtype, const std::byte* element) {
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
  if (!IsData(dtype())) return absl::StrCat("<", DTypeName(dtype()), ">");
  const absl::StatusOr<internal::HostBytes> copy =
      internal::HostBytes::CopyOf(*this);
  if (!copy.ok()) return absl::StrCat("<", copy.status().message(), ">");
  return SummaryWriter(dtype(), copy->bytes().data()).Write(copy->spec().shape);
}

}  // namespace pardev
