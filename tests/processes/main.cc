// An application without MPI, which pardev_run starts.

#include <unistd.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "pardev/collectives/process_group.h"
#include "pardev/collectives/store.h"
#include "tests/processes/world.h"
#include "tests/support/status_matchers.h"

namespace pardev::testing {
namespace {

ProcessGroup world;
std::vector<std::optional<ProcessGroup>> first_processes;
std::unique_ptr<Communicator> everyone;

}  // namespace

const ProcessGroup& World() { return world; }

std::optional<ProcessGroup> FirstProcesses(int count) {
  return count < world.size() ? first_processes[count - 1] : world;
}

int ValueOf(int process, int value) {
  EXPECT_OK(everyone->Broadcast(&value, &value, {DType::kInt32}, process));
  return value;
}

std::optional<BackendKind> ForcedBackend() { return std::nullopt; }

}  // namespace pardev::testing

int main(int argc, char** argv) {
  namespace testing = pardev::testing;
  testing::world = pardev::ProcessGroup::World().value();
  testing::everyone =
      std::move(pardev::CreateCommunicators(testing::world).value()[0]);
  const std::string folder = absl::StrCat(::testing::TempDir(), "pardev_store_",
                                          testing::ValueOf(0, getpid()));
  const auto store = pardev::CreateFileStore(folder).value();
  const int index = testing::world.index();
  for (int count = 1; count < testing::world.size(); ++count) {
    auto& group = testing::first_processes.emplace_back();
    if (index < count)
      group = pardev::ProcessGroup::FromStore(*store, index, count).value();
    testing::ValueOf(0, 0);
  }
  if (index == 0) std::filesystem::remove_all(folder);

  const int result = testing::RunTestsTogether(argc, argv);
  testing::ValueOf(0, 0);  // Or the launcher would cut the others' reports.
  testing::everyone = nullptr;
  return result;
}
