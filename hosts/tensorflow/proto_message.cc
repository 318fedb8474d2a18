#include "hosts/tensorflow/proto_message.h"

#include <cstdint>
#include <vector>

#include "absl/strings/string_view.h"

namespace pardev::internal::tf {
namespace {

enum WireType { kVarint = 0, kFixed64 = 1, kDelimited = 2 };

uint64_t TakeVarint(absl::string_view& bytes) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64 && !bytes.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(bytes.front());
    bytes.remove_prefix(1);
    value |= uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) break;
  }
  return value;
}

}  // namespace

ProtoMessage::ProtoMessage(absl::string_view bytes) {
  while (!bytes.empty()) {
    const uint64_t tag = TakeVarint(bytes);
    Field& field = fields_.emplace_back();
    field.number = static_cast<int>(tag >> 3);
    const uint64_t type = tag & 7;
    if (type == kVarint) {
      field.integer = TakeVarint(bytes);
      continue;
    }
    const uint64_t fixed_size = type == kFixed64 ? 8 : 4;
    const uint64_t size = type == kDelimited ? TakeVarint(bytes) : fixed_size;
    field.bytes = bytes.substr(0, size);
    bytes.remove_prefix(field.bytes.size());
  }
}

ProtoMessage::Field ProtoMessage::Find(int number) const {
  for (const Field& field : fields_) {
    if (field.number == number) return field;
  }
  return {};
}

uint64_t ProtoMessage::Integer(int number) const {
  return Find(number).integer;
}

absl::string_view ProtoMessage::String(int number) const {
  return Find(number).bytes;
}

std::vector<absl::string_view> ProtoMessage::Strings(int number) const {
  std::vector<absl::string_view> strings;
  for (const Field& field : fields_) {
    if (field.number == number) strings.push_back(field.bytes);
  }
  return strings;
}

std::vector<uint64_t> ProtoMessage::Integers(int number) const {
  std::vector<uint64_t> integers;
  for (absl::string_view packed = String(number); !packed.empty();) {
    integers.push_back(TakeVarint(packed));
  }
  return integers;
}

ProtoMessage ProtoMessage::MapValue(int number, absl::string_view key) const {
  for (const Field& field : fields_) {
    if (field.number != number) continue;
    const ProtoMessage entry(field.bytes);
    if (entry.String(kMapEntryKey) == key) return entry.Child(kMapEntryValue);
  }
  return ProtoMessage();
}

}  // namespace pardev::internal::tf
