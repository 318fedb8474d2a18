#include "collectives/distributed/message.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "absl/strings/string_view.h"
#include "collectives/call.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"

namespace pardev::internal::distributed {
namespace {

// A signature's first word. The shape follows.
struct Summary {
  CallKind kind;
  DType dtype;
  Reduction reduction;
  uint8_t unused;
  int32_t peer;
};

}  // namespace

void Message::SetSignature(const Signature& signature) {
  words_[0] = std::bit_cast<int64_t>(Summary{
      signature.kind, signature.dtype, signature.reduction, 0, signature.peer});
  std::ranges::copy(signature.shape, words_ + 1);
  signature_words_ = 1 + signature.shape.size();
}

void Message::SetText(absl::string_view text, size_t limit) {
  text_bytes_ = std::min(text.size(), limit);
  // A cut must not split a character.
  while (text_bytes_ < text.size() && text_bytes_ > 0 &&
         (text[text_bytes_] & 0xC0) == 0x80) {
    --text_bytes_;
  }
  if (text_bytes_ == 0) return;
  words_[InlinePayloadWord() - 1] = 0;
  text.copy(reinterpret_cast<char*>(words_ + signature_words_), text_bytes_);
}

Signature Message::signature() const {
  const auto summary = std::bit_cast<Summary>(words_[0]);
  return {.kind = summary.kind,
          .dtype = summary.dtype,
          .reduction = summary.reduction,
          .peer = summary.peer,
          .shape = {words_ + 1, signature_words_ - size_t{1}},
          .tag = header.type == MessageType::kVote ? 0 : header.value};
}

bool Message::IsWellFormed(size_t received) const {
  if (received < sizeof(Message) - sizeof(words_) || size() != received ||
      signature_words_ > 1 + kMaxRank) {
    return false;
  }
  switch (header.type) {
    case MessageType::kVote:
      return text_bytes_ <= kNameBytes;
    case MessageType::kNotice:
      return header.value != 0;
    case MessageType::kOffer:
    case MessageType::kProbe:
      return has_signature();
    default:
      return header.type <= MessageType::kPieceTaken;
  }
}

bool Message::SaysTheSameAs(const Message& other) const {
  return signature_words_ == other.signature_words_ &&
         text_bytes_ == other.text_bytes_ &&
         std::equal(words_, words_ + InlinePayloadWord(), other.words_);
}

}  // namespace pardev::internal::distributed
