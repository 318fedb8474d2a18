#include "python/src/core/layout.h"

#include <cstdint>
#include <stop_token>

#include "absl/time/time.h"
#include "device_thread/poller.h"
#include "hosts/eager/dlpack/foreign_array.h"
#include "python/src/core/collective.h"
#include "python/src/core/overlap.h"

namespace pardev::python {
namespace {

// After this a replica copies its array, and waits in the collective instead,
// which knows how to report a peer that never comes.
constexpr absl::Duration kLongestWait = absl::Seconds(1);

bool IsElementwise(Collective::Kind kind) {
  using enum Collective::Kind;
  return kind == kAllReduce || kind == kReduce || kind == kBroadcast;
}

}  // namespace

void LayoutAgreement::Enter(int local_rank, Collective::Kind kind,
                            const internal::dlpack::ForeignArray* in_place) {
  Call& own = calls_[local_rank];
  ++own.number;
  if (!is_local_ || !IsElementwise(kind) || in_place == nullptr ||
      !in_place->IsPermuted()) {
    Decide(own.number, false);
  }
  if (in_place == nullptr || decision_.load() / 2 >= own.number) return;
  own.strides = in_place->strides();
  own.region = Region(*in_place);
  bool is_last = true;
  for (const Call& peer : calls_) {
    if (peer.number != own.number) {
      is_last = false;
    } else if (&peer != &own && (peer.strides != own.strides ||
                                 peer.region.MayOverlap(own.region))) {
      Decide(own.number, false);
    }
  }
  if (is_last) Decide(own.number, true);
}

bool LayoutAgreement::UsesMemoryOrder(int local_rank,
                                      const std::stop_token& stop) {
  const uint64_t number = calls_[local_rank].number;
  if (decision_.load() / 2 < number) {
    internal::Poller poller;
    while (decision_.load() / 2 < number) {
      if (stop.stop_requested() || !poller.Pause(kLongestWait)) {
        Decide(number, false);
      }
    }
  }
  return decision_.load() == (2 * number) + 1;
}

void LayoutAgreement::Decide(uint64_t number, bool memory_order) {
  const uint64_t decision = (2 * number) + (memory_order ? 1 : 0);
  uint64_t seen = decision_.load();
  while (seen / 2 < number &&
         !decision_.compare_exchange_weak(seen, decision)) {
  }
}

}  // namespace pardev::python
