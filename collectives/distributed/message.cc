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
  int64_t* word = words_;
  for (const int64_t dimension : signature.shape) *++word = dimension;
  lengths_.signature_words = 1 + signature.shape.size();
}

void Message::SetText(absl::string_view text, size_t limit) {
  lengths_.text_bytes = std::min(text.size(), limit);
  // A cut must not split a character.
  while (lengths_.text_bytes < text.size() && lengths_.text_bytes > 0 &&
         (text[lengths_.text_bytes] & 0xC0) == 0x80) {
    --lengths_.text_bytes;
  }
  if (lengths_.text_bytes == 0) return;
  words_[InlinePayloadWord() - 1] = 0;
  text.copy(reinterpret_cast<char*>(words_ + lengths_.signature_words),
            lengths_.text_bytes);
}

Signature Message::signature() const {
  const auto summary = std::bit_cast<Summary>(words_[0]);
  return {.kind = summary.kind,
          .dtype = summary.dtype,
          .reduction = summary.reduction,
          .peer = summary.peer,
          .shape = {words_ + 1, lengths_.signature_words - size_t{1}},
          .tag = header.type == MessageType::kVote ? 0 : header.value};
}

bool Message::SetLengths(const Lengths& lengths) {
  lengths_ = lengths;
  if (lengths_.signature_words > 1 + kMaxRank || body_size() > kMaxBodyBytes)
    return false;
  switch (header.type) {
    case MessageType::kVote:
      return lengths_.text_bytes <= kNameBytes;
    case MessageType::kNotice:
      return header.value != 0;
    case MessageType::kOffer:
    case MessageType::kProbe:
      return has_signature();
    default:
      return header.type <= MessageType::kPieceTaken;
  }
}

}  // namespace pardev::internal::distributed
