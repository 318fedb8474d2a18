#include "tools/train/signals.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "pardev/collectives/reduction.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace train {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Clock::duration kPollPeriod = std::chrono::milliseconds(50);
// One request often arrives twice: for the process, and for its group.
constexpr Clock::duration kEcho = std::chrono::seconds(1);

std::atomic<int> caught_signal = 0;
std::atomic<Clock::rep> caught_at = 0;

void OnSignal(int signal) {
  const Clock::rep now = Clock::now().time_since_epoch().count();
  if (Clock::rep first = 0; caught_at.compare_exchange_strong(first, now)) {
    caught_signal = signal;
  } else if (now - first >= kEcho.count()) {
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  }
}

}  // namespace

void CatchSignals() {
  struct sigaction action = {};
  action.sa_handler = OnSignal;
  action.sa_flags = SA_RESTART;
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
}

void StopCatchingSignals() {
  // Or the echo of a request would end a process that is leaving in order.
  if (caught_at.load() != 0) return;
  for (const int signal : {SIGINT, SIGTERM}) {
    const auto previous = std::signal(signal, SIG_DFL);
    if (previous != OnSignal) std::signal(signal, previous);
  }
}

absl::StatusOr<int> SignalPoll::Next(pardev::Replica& replica) {
  if (--steps_left_ > 0) return 0;
  const Clock::time_point now = Clock::now();
  PARDEV_ASSIGN_OR_RETURN(
      pardev::Tensor news,
      pardev::MakeTensor<int64_t>(
          replica.device(), {caught_signal.load(), (now - last_).count()}));
  PARDEV_ASSIGN_OR_RETURN(news,
                          replica.AllReduce(news, pardev::Reduction::kMax));
  PARDEV_ASSIGN_OR_RETURN(const std::vector<int64_t> agreed,
                          pardev::ToVector<int64_t>(news));
  const int64_t elapsed = std::max<int64_t>(agreed[1], 1);
  interval_ = std::clamp<int64_t>(interval_ * kPollPeriod.count() / elapsed, 1,
                                  2 * interval_);
  steps_left_ = interval_;
  last_ = now;
  return static_cast<int>(agreed[0]);
}

}  // namespace train
