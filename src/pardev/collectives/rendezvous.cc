#include "pardev/collectives/rendezvous.h"

#include <cstddef>
#include <cstdint>

#include "pardev/collectives/call.h"

namespace pardev::internal {

std::byte* Rendezvous::Post(int rank, uint64_t number,
                            const Signature& signature) {
  Slot& slot = SlotOf(rank, number);
  slot.header = {signature.kind, signature.dtype, signature.reduction,
                 static_cast<uint8_t>(signature.shape.size()), signature.peer};
  int64_t* word = slot.words;
  for (const int64_t dimension : signature.shape) *word++ = dimension;
  if (signature.kind == CallKind::kAllGather) {
    *word++ = signature.first_row;
    *word++ = signature.total_rows;
  }
  return reinterpret_cast<std::byte*>(word);
}

void Rendezvous::Close() {
  for (Seat& seat : seats_) {
    for (Slot& slot : seat.slots) slot.state.fetch_or(kClosed);
  }
}

Signature Rendezvous::SignatureOf(int rank, uint64_t number) const {
  const Slot& slot = SlotOf(rank, number);
  const Header& header = slot.header;
  Signature signature = {.kind = header.kind,
                         .dtype = header.dtype,
                         .reduction = header.reduction,
                         .peer = header.peer,
                         .shape = {slot.words, header.dimensions}};
  if (header.kind == CallKind::kAllGather) {
    signature.first_row = slot.words[header.dimensions];
    signature.total_rows = slot.words[header.dimensions + 1];
  }
  return signature;
}

const std::byte* Rendezvous::NoteOf(int rank, uint64_t number) const {
  const Slot& slot = SlotOf(rank, number);
  return reinterpret_cast<const std::byte*>(slot.words + slot.SignatureWords());
}

bool Rendezvous::SameSignature(int rank, int other, uint64_t number) const {
  const Slot& first = SlotOf(rank, number);
  const Slot& second = SlotOf(other, number);
  if (first.header != second.header) return false;
  for (size_t i = 0; i < first.SignatureWords(); ++i) {
    if (first.words[i] != second.words[i]) return false;
  }
  return true;
}

}  // namespace pardev::internal
