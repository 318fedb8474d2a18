#include "collectives/nccl/turn.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "collectives/nccl/deadline.h"
#include "device_thread/poller.h"
#include "gpu/stream.h"

namespace pardev::internal::nccl {
namespace {

struct LastWork {
  // Only compared. A stream is kept until its work has ended or been aborted.
  const cuda::Stream* stream = nullptr;
  cuda::Mark end;
};

struct Line {
  static Line& Get() {
    static auto* const line = new Line;
    return *line;
  }

  std::mutex mutex;
  std::vector<const Turn*> turns;     // Those with claims, oldest first.
  std::map<int, LastWork> last_work;  // By GPU.
};

}  // namespace

bool Turn::HasCome() const {
  Line& line = Line::Get();
  const std::scoped_lock lock(line.mutex);
  return std::none_of(line.turns.begin(), std::ranges::find(line.turns, this),
                      [&](const Turn* earlier) {
                        return !earlier->ledger_->failed() &&
                               std::ranges::find_first_of(
                                   gpus_, earlier->gpus_) != gpus_.end();
                      });
}

Turn::Claim::Claim(Turn& turn) : turn_(turn) {
  Line& line = Line::Get();
  const std::scoped_lock lock(line.mutex);
  if (turn_.claims_ == 0) line.turns.push_back(&turn_);
  ++turn_.claims_;
}

Turn::Claim::~Claim() {
  Line& line = Line::Get();
  const std::scoped_lock lock(line.mutex);
  if (--turn_.claims_ == 0) std::erase(line.turns, &turn_);
}

absl::Status Turn::Claim::Await(
    absl::FunctionRef<absl::Status()> interrupt) const {
  absl::Status status;
  PollUntil([&] {
    status = turn_.ledger_->status();
    if (status.ok() && turn_.HasCome()) return true;
    if (status.ok()) status = interrupt();
    return !status.ok();
  });
  return status;
}

// Not for all that the other stream holds by now, which may be waiting for a
// rank that has already launched this very call.
absl::Status Turn::Claim::Follow(cuda::Stream& stream) const {
  Line& line = Line::Get();
  std::unique_lock lock(line.mutex);
  const LastWork& last = line.last_work[stream.ordinal()];
  if (last.stream == &stream || last.end == nullptr) return absl::OkStatus();
  const cuda::Mark end = last.end;
  lock.unlock();
  return stream.WaitFor(*end);
}

void Turn::Claim::Lead(const cuda::Stream& stream, cuda::Mark end) const {
  LastWork work = {&stream, std::move(end)};
  Line& line = Line::Get();
  const std::scoped_lock lock(line.mutex);
  std::swap(line.last_work[stream.ordinal()], work);
}

}  // namespace pardev::internal::nccl
