#include "collectives/mpi/copier.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "collectives/mpi/library.h"
#include "device_thread/fork_guard.h"

namespace pardev::internal::mpi {

std::shared_ptr<Copier::Copy> Copier::Start(Handle parent) {
  unfinished_.push_back(std::make_shared<Copy>(Copy{.parent = parent}));
  if (!paused_) Resume();
  return unfinished_.back();
}

absl::StatusOr<bool> Copier::Test(Copy& copy) {
  if (!copy.begun || copy.made.value_or(true)) return copy.made;
  copy.made = library_.Test(copy.request);
  if (!copy.made.value_or(false)) return copy.made;
  const auto made =
      std::ranges::find(unfinished_, &copy, &std::shared_ptr<Copy>::get);
  if (made == unfinished_.end()) return true;
  const auto passed = std::ranges::find_if(
      unfinished_.begin(), made, [](const auto& c) { return c->given_up; });
  if (passed != made) {
    Abandon(*passed);
    unfinished_.erase(passed);
  }
  unfinished_.erase(made);
  return true;
}

bool Copier::TryPause() {
  if (paused_) return false;
  // Test changes the list.
  const std::vector copies(unfinished_.begin(), unfinished_.end());
  for (const std::shared_ptr<Copy>& copy : copies) Test(*copy).IgnoreError();
  paused_ = std::ranges::all_of(
      unfinished_, [](const auto& copy) { return !copy->made.ok(); });
  return paused_;
}

void Copier::Resume() {
  paused_ = false;
  for (const std::shared_ptr<Copy>& copy : unfinished_) {
    if (copy->begun) continue;
    copy->begun = true;
    const int result =
        library_.comm_idup(copy->parent, &copy->handle, &copy->request);
    if (result != 0)
      copy->made = library_.Error(result, "making a communicator");
  }
}

}  // namespace pardev::internal::mpi
