#include "collectives/nccl/message.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "collectives/call.h"
#include "collectives/nccl/nccl_factory.h"

namespace pardev::internal::nccl {

Message Message::Announcing(const Signature* first, const Signature* second,
                            NcclArithmetic arithmetic) {
  Message message;
  message.arithmetic_ = static_cast<int32_t>(arithmetic);
  if (first != nullptr) message.calls_[0].Write(*first);
  if (second != nullptr) message.calls_[1].Write(*second);
  return message;
}

Message Message::LeaveMessage(const absl::Status& cause) {
  Message message;
  message.code_ = cause.raw_code();
  cause.message().copy(message.text_, sizeof(text_) - 1);
  return message;
}

absl::Status Message::cause() const {
  return {static_cast<absl::StatusCode>(code_), text_};
}

void Message::Seal(uint64_t number) { checksum_ = Checksum(number); }

bool Message::IsSealed(uint64_t number) const {
  return checksum_ == Checksum(number);
}

// FNV-1a over words. The hashes of Abseil and the standard library may differ
// between processes.
uint64_t Message::Checksum(uint64_t number) const {
  auto words = std::bit_cast<std::array<uint64_t, sizeof(Message) / 8>>(*this);
  words[0] = number;  // In place of the checksum.
  uint64_t hash = 0xCBF29CE484222325;
  for (const uint64_t word : words) hash = (hash ^ word) * 0x100000001B3;
  return hash;
}

void Message::EncodedCall::Write(const Signature& signature) {
  *this = {.present = 1,
           .kind = signature.kind,
           .dtype = signature.dtype,
           .reduction = signature.reduction,
           .peer = static_cast<int16_t>(signature.peer),
           .dimensions = static_cast<int16_t>(signature.shape.size()),
           .first_row = signature.first_row,
           .total_rows = signature.total_rows};
  std::ranges::copy(signature.shape, shape);
}

std::optional<Signature> Message::EncodedCall::Read() const {
  if (present == 0) return std::nullopt;
  return Signature{.kind = kind,
                   .dtype = dtype,
                   .reduction = reduction,
                   .peer = peer,
                   .shape = {shape, static_cast<size_t>(dimensions)},
                   .first_row = first_row,
                   .total_rows = total_rows};
}

}  // namespace pardev::internal::nccl
