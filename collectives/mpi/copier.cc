#include "collectives/mpi/copier.h"

#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "collectives/mpi/library.h"

namespace pardev::internal::mpi {
namespace {

bool IsMade(const std::shared_ptr<Copier::Copy>& copy) {
  return copy->made.value_or(false);
}

}  // namespace

std::shared_ptr<Copier::Copy> Copier::Start(Handle parent) {
  std::erase_if(unfinished_, IsMade);
  unfinished_.push_back(std::make_shared<Copy>(Copy{.parent = parent}));
  if (!paused_) Resume();
  return unfinished_.back();
}

absl::StatusOr<bool> Copier::Test(Copy& copy) {
  if (copy.begun && copy.made.ok() && !*copy.made)
    copy.made = library_.Test(copy.request);
  return copy.made;
}

// A copy that has failed holds nothing up, but MPI may still use its memory.
bool Copier::TryPause() {
  if (paused_) return false;
  for (const std::shared_ptr<Copy>& copy : unfinished_) {
    if (!Test(*copy).value_or(true)) return false;
  }
  paused_ = true;
  return true;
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
