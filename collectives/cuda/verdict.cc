#include "collectives/cuda/verdict.h"

#include <cstdint>
#include <mutex>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace pardev::internal {

void Verdict::Report(const absl::Status& status) {
  if (status.ok()) return;
  const std::scoped_lock lock(mutex_);
  error_.Update(status);
  failed_.store(true);
}

void Verdict::AwaitAll() {
  const uint64_t before = arrivals_.fetch_add(1);
  const uint64_t goal = ((before / size_) + 1) * size_;
  if (before + 1 == goal) {
    all_arrived_.NotifyAll();
  } else {
    all_arrived_.Wait([&] { return arrivals_.load() >= goal; },
                      absl::InfiniteDuration(), may_spin_);
  }
}

absl::Status Verdict::status() const {
  if (!failed_.load()) return absl::OkStatus();
  const std::scoped_lock lock(mutex_);
  return error_;
}

}  // namespace pardev::internal
