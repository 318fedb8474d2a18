// An application that initializes and finalizes MPI itself.

#include <mpi.h>

#include <algorithm>
#include <iostream>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "collectives/mpi/session.h"
#include "pardev/collectives/process_group.h"
#include "tests/processes/world.h"

namespace pardev::testing {
namespace {

ProcessGroup world;
std::vector<std::optional<ProcessGroup>> first_processes;

std::optional<ProcessGroup> Split(int color, int key) {
  MPI_Comm part = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, color, key, &part);
  if (part == MPI_COMM_NULL) return std::nullopt;
  return ProcessGroup::FromMpiCommunicator(MPI_Comm_c2f(part)).value();
}

}  // namespace

const ProcessGroup& World() { return world; }

std::optional<ProcessGroup> FirstProcesses(int count) {
  return first_processes[std::min(count, world.size()) - 1];
}

std::optional<BackendKind> ForcedBackend() { return BackendKind::kMpi; }

// Naps, since MPI's own wait would take a core from the others. Takes turns
// with pardev's calls of MPI, since an execution may be pending.
int ValueOf(int process, int value) {
  std::vector<int> values(world.size());
  MPI_Request request = MPI_REQUEST_NULL;
  auto turn = internal::mpi::Session::Get().value()->Acquire();
  MPI_Iallgather(&value, 1, MPI_INT, values.data(), 1, MPI_INT, MPI_COMM_WORLD,
                 &request);
  for (int done = 0; done == 0; turn.lock()) {
    MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    turn.unlock();
    absl::SleepFor(absl::Milliseconds(1));
  }
  return values[process];
}

}  // namespace pardev::testing

int main(int argc, char** argv) {
  namespace testing = pardev::testing;
  MPI_Init(&argc, &argv);
  testing::world = pardev::ProcessGroup::World().value();
  const int index = testing::world.index();
  for (int count = 1; count <= testing::world.size(); ++count) {
    testing::first_processes.push_back(
        testing::Split(index < count ? 0 : MPI_UNDEFINED, index));
  }
  const int result = testing::RunTestsTogether(argc, argv);

  // MPI ends the process if it is called after this, as a destructor might.
  const auto late = pardev::CreateMpiCommunicators(testing::world).value();
  const absl::Status before = late[0]->Barrier();
  MPI_Finalize();
  const absl::Status after = late[0]->Barrier();
  if (before.ok() && after.message() == "MPI has been finalized" &&
      !pardev::CreateMpiCommunicators(testing::world).ok()) {
    return result;
  }
  std::cerr << "around MPI_Finalize: " << before << ", then " << after << "\n";
  return 1;
}
