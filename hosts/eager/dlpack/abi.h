// The memory layout of DLPack 1.x. Distributions ship a header that predates
// it.

#ifndef PARDEV_HOSTS_EAGER_DLPACK_ABI_H_
#define PARDEV_HOSTS_EAGER_DLPACK_ABI_H_

#include <cstdint>

#include "pardev/collectives/dtype.h"

namespace pardev::internal::dlpack {

inline constexpr uint32_t kMajorVersion = 1;
inline constexpr uint32_t kMinorVersion = 1;

inline constexpr uint64_t kReadOnlyFlag = 1;
inline constexpr uint64_t kCopiedFlag = 2;

enum class Memory : int32_t {
  kHost = 1,
  kCuda = 2,
  kPinnedHost = 3,
  kCudaManaged = 13,
};

struct Location {
  Memory memory = Memory::kHost;
  int32_t ordinal = 0;
};

enum class Kind : uint8_t {
  kInt = 0,
  kUint = 1,
  kFloat = 2,
  kBFloat = 4,
  kComplex = 5,
  kBool = 6,
  kFirstFloat8 = 7,  // The others follow in the order of DType.
};

struct Element {
  bool operator==(const Element&) const = default;

  Kind kind = Kind::kFloat;
  uint8_t bits = 32;
  uint16_t lanes = 1;
};

// DLTensor.
struct Array {
  void* data = nullptr;
  Location location;
  int32_t rank = 0;
  Element element;
  int64_t* shape = nullptr;
  int64_t* strides = nullptr;  // In elements. Null means row-major.
  uint64_t byte_offset = 0;
};

// DLManagedTensor.
struct Legacy {
  Array array;
  void* context = nullptr;
  void (*deleter)(Legacy*) = nullptr;
};

// DLManagedTensorVersioned. Another major version keeps the first four fields.
struct Versioned {
  uint32_t major = kMajorVersion;
  uint32_t minor = kMinorVersion;
  void* context = nullptr;
  void (*deleter)(Versioned*) = nullptr;
  uint64_t flags = 0;
  Array array;
};

// Gives a Legacy or a Versioned back to its producer.
template <typename Managed>
void Release(Managed* managed) {
  if (managed != nullptr && managed->deleter != nullptr) {
    managed->deleter(managed);
  }
}

// `dtype` must have bytes.
constexpr Element ElementOf(DType dtype) {
  const auto bits = static_cast<uint8_t>(8 * ElementSize(dtype));
  if (IsComplex(dtype)) return {Kind::kComplex, bits};
  if (IsFloat8(dtype)) {
    const int index =
        static_cast<int>(dtype) - static_cast<int>(DType::kFloat8E3M4);
    return {static_cast<Kind>(static_cast<int>(Kind::kFirstFloat8) + index),
            bits};
  }
  switch (dtype) {
    case DType::kBool:
      return {Kind::kBool, bits};
    case DType::kUint8:
    case DType::kUint16:
    case DType::kUint32:
    case DType::kUint64:
      return {Kind::kUint, bits};
    case DType::kBFloat16:
      return {Kind::kBFloat, bits};
    default:
      return {IsFloat(dtype) ? Kind::kFloat : Kind::kInt, bits};
  }
}

}  // namespace pardev::internal::dlpack

#endif  // PARDEV_HOSTS_EAGER_DLPACK_ABI_H_
