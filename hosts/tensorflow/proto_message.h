#ifndef PARDEV_HOSTS_TENSORFLOW_PROTO_MESSAGE_H_
#define PARDEV_HOSTS_TENSORFLOW_PROTO_MESSAGE_H_

#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/strings/string_view.h"

namespace pardev::internal::tf {

// The fields of a protocol buffer that TensorFlow has serialized, by number.
// Linking libprotobuf instead would clash with the copy inside TensorFlow.
//
// It views `bytes`, which must outlive it and all that it returns. An absent
// field reads as empty or 0.
class ProtoMessage {
 public:
  explicit ProtoMessage(absl::string_view bytes = {});

  uint64_t Integer(int number) const;
  absl::string_view String(int number) const;
  ProtoMessage Child(int number) const { return ProtoMessage(String(number)); }

  // Repeated fields: strings or messages, and packed integers.
  std::vector<absl::string_view> Strings(int number) const;
  std::vector<uint64_t> Integers(int number) const;

  // The value of `key` in a map from strings to messages.
  ProtoMessage MapValue(int number, absl::string_view key) const;

 private:
  struct Field {
    int number = 0;
    uint64_t integer = 0;
    absl::string_view bytes;
  };

  Field Find(int number) const;

  absl::InlinedVector<Field, 8> fields_;
};

// Field numbers in TensorFlow's messages.
inline constexpr int kAttrValueList = 1;
inline constexpr int kAttrValueString = 2;
inline constexpr int kAttrValueInteger = 3;  // Also within its list.
inline constexpr int kAttrValueType = 6;
inline constexpr int kAttrValueFunction = 10;
inline constexpr int kListValueFunctions = 9;
inline constexpr int kMapEntryKey = 1;
inline constexpr int kMapEntryValue = 2;
inline constexpr int kFunctionDefSignature = 1;
inline constexpr int kFunctionDefNodes = 3;
inline constexpr int kOpDefInputs = 2;
inline constexpr int kArgDefName = 1;
inline constexpr int kNameAttrListName = 1;
inline constexpr int kNameAttrListAttributes = 2;
inline constexpr int kNodeDefOp = 2;
inline constexpr int kNodeDefInputs = 3;
inline constexpr int kNodeDefAttributes = 5;
inline constexpr int kResourceHandleName = 3;

}  // namespace pardev::internal::tf

#endif  // PARDEV_HOSTS_TENSORFLOW_PROTO_MESSAGE_H_
