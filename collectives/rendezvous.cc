#include "collectives/rendezvous.h"

#include <cstddef>
#include <cstdint>

#include "collectives/call.h"
#include "device_thread/prefetch.h"

namespace pardev::internal {

std::byte* Rendezvous::Post(int rank, uint64_t number,
                            const Signature& signature) {
  Slot& slot = SlotOf(rank, number);
  slot.header = Header::Of(signature);
  int64_t* word = slot.words;
  for (const int64_t dimension : signature.shape) *word++ = dimension;
  if (Gathers(signature.kind)) {
    *word++ = signature.first_row;
    *word++ = signature.total_rows;
  }
  if (HasDetails(signature.kind)) {
    slot.details.assign(signature.details.begin(), signature.details.end());
  }
  return reinterpret_cast<std::byte*>(word);
}

void Rendezvous::Close() {
  for (RankSlots& rank_slots : ranks_) {
    for (Slot& slot : rank_slots.slots) slot.state.fetch_or(kClosedBit);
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
  if (Gathers(header.kind)) {
    signature.first_row = slot.words[header.dimensions];
    signature.total_rows = slot.words[header.dimensions + 1];
  }
  if (HasDetails(header.kind)) signature.details = slot.details;
  return signature;
}

const std::byte* Rendezvous::PayloadOf(int rank, uint64_t number) const {
  const Slot& slot = SlotOf(rank, number);
  return reinterpret_cast<const std::byte*>(slot.words + slot.SignatureWords());
}

bool Rendezvous::HasPosted(int rank, uint64_t number,
                           const Signature& signature) const {
  const Slot& slot = SlotOf(rank, number);
  if (slot.header != Header::Of(signature)) return false;
  for (size_t i = 0; i < signature.shape.size(); ++i) {
    if (slot.words[i] != signature.shape[i]) return false;
  }
  return true;
}

void Rendezvous::PrefetchSlot(int rank, uint64_t number, size_t bytes) const {
  PrefetchForWrite(
      &SlotOf(rank, number),
      offsetof(Slot, words) + (bytes <= kPayloadBytes ? bytes : 0));
}

}  // namespace pardev::internal
