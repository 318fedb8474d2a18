// What World() makes of the launchers' variables, and who cannot join a job.

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/substitute.h"
#include "absl/time/time.h"
#include "tests/processes/children.h"

namespace pardev::testing {
namespace {

// $0 is the process's index, $1 the job's size, and $2 its name. No port is
// opened.
constexpr char kTorchrun[] =
    "TORCHELASTIC_RUN_ID=$2 RANK=$0 LOCAL_RANK=$0 WORLD_SIZE=$1 "
    "LOCAL_WORLD_SIZE=$1 MASTER_PORT=29500";
constexpr char kPardevRun[] =
    "PARDEV_JOB_ID=$2 RANK=$0 LOCAL_RANK=$0 WORLD_SIZE=$1 LOCAL_WORLD_SIZE=$1 "
    "MASTER_PORT=29500";
constexpr char kSrun[] =
    "SLURM_JOB_ID=$2 SLURM_STEP_ID=0 SLURM_PROCID=$0 SLURM_LOCALID=$0 "
    "SLURM_STEP_NUM_TASKS=$1 SLURM_STEP_NUM_NODES=1";

class LaunchTest : public ::testing::Test {
 protected:
  // In a child: makes `variables` all that it has, and any use of MPI fail.
  absl::StatusOr<ProcessGroup> WorldWith(const std::string& variables,
                                         int index, int size,
                                         int job = 0) const {
    clearenv();
    setenv("PARDEV_MPI_LIBRARY", "/nonexistent/libmpi.so", 1);
    const std::string text =
        absl::Substitute(variables, index, size, absl::StrCat(pid_, job));
    for (const absl::string_view variable : absl::StrSplit(text, ' ')) {
      const std::vector<std::string> parts = absl::StrSplit(variable, '=');
      setenv(parts[0].c_str(), parts[1].c_str(), 1);
    }
    return ProcessGroup::World();
  }

  static absl::Status TryToJoin(const absl::StatusOr<ProcessGroup>& world,
                                absl::Duration timeout = absl::Seconds(1)) {
    return CreateCommunicators(world.value(), 1, {{.timeout = timeout}})
        .status();
  }

  const Shared<std::atomic<int>> step_;

 private:
  const pid_t pid_ = getpid();
};

TEST_F(LaunchTest, OneHostNeedsNoMpiWhoeverLaunches) {
  // The last is torchrun within a step of srun.
  for (const std::string& variables : std::vector<std::string>{
           kPardevRun, kTorchrun, kSrun, "RANK=$0 WORLD_SIZE=$1 MASTER_PORT=$2",
           "OMPI_COMM_WORLD_SIZE=1 RANK=$0 WORLD_SIZE=$1 MASTER_PORT=$2",
           absl::StrCat(kTorchrun,
                        " SLURM_STEP_NUM_TASKS=1 SLURM_LOCALID=0")}) {
    const Children children(3, [&](int index) {
      ASSERT_OK_AND_ASSIGN(const ProcessGroup world, WorldWith(variables, index, 3));
      EXPECT_EQ(world.index(), index);
      EXPECT_EQ(world.size(), 3);
      EXPECT_EQ(ProcessGroup::IndexOnHost(), index);
      const auto peers = Connect(world);
      EXPECT_EQ(peers->backend(), "shared_memory");
      EXPECT_OK(Sum(*peers)) << variables;
    });
  }
}

TEST_F(LaunchTest, ALaunchThatCannotBeJoinedIsAnErrorWithTheRemedy) {
  const struct {
    const char* launcher;
    const char* change;
    const char* phrase;
  } cases[] = {
      {kTorchrun, "LOCAL_WORLD_SIZE=2", "mpirun"},
      {kTorchrun, "RANK=4", "WORLD_SIZE"},
      {kPardevRun, "WORLD_SIZE=many", "WORLD_SIZE"},
      {"RANK=0", "WORLD_SIZE=4", "MASTER_PORT"},
      {kPardevRun, "WORLD_SIZE=1 OMPI_COMM_WORLD_SIZE=4", "PARDEV_MPI_LIBRARY"},
      {kSrun, "SLURM_PTY_PORT=1", "--pty"},
      {kSrun, "SLURM_STEP_NUM_NODES=2", "PARDEV_MPI_LIBRARY"}};
  for (const auto& c : cases) {
    const Children child(1, [&](int) {
      setpgid(0, 0);  // As an interactive shell does.
      EXPECT_ERROR(WorldWith(absl::StrCat(c.launcher, " ", c.change), 0, 4),
                   kFailedPrecondition, c.phrase);
    });
  }
}

TEST_F(LaunchTest, TwoJobsWithOnePortStayApart) {
  const Children children(4, [&](int child) {
    const int job = child / 2;
    const auto world = WorldWith(kPardevRun, child % 2, 2, job);
    // At first there is only process 0 of one job, and process 1 of the other.
    const bool is_early = child % 2 == job;
    if (!is_early) Await([&] { return *step_ >= 2; });
    EXPECT_ERROR(
        TryToJoin(world, is_early ? absl::Milliseconds(300) : absl::Minutes(1)),
        kDeadlineExceeded);
    ++*step_;
    EXPECT_OK(Sum(*Connect(*world), 1, 100 * job));
  });
}

TEST_F(LaunchTest, AnotherUserCannotJoin) {
  if (geteuid() != 0) GTEST_SKIP() << "needs root";
  for (const int stranger : {0, 1}) {
    const Children children(2, [&](int index) {
      if (index == stranger) {
        ASSERT_EQ(setuid(65534), 0);
      }
      EXPECT_FALSE(TryToJoin(WorldWith(kPardevRun, index, 2)).ok());
      if (index == 1) {
        EXPECT_THAT(Mappings(), ::testing::IsEmpty());
      }
    });
  }
}

TEST_F(LaunchTest, ARankThatIsClaimedTwiceIsAnError) {
  for (const int twice : {0, 1}) {
    *step_ = 0;
    // Process 2 never comes. The one that has its place waits for it.
    const Children children(3, [&](int child) {
      const absl::Status status =
          TryToJoin(WorldWith(kPardevRun, child == 2 ? twice : child, 3),
                    absl::Seconds(2));
      EXPECT_FALSE(status.ok());
      if (absl::IsAlreadyExists(status)) ++*step_;
      Await([&] { return *step_ == 1; });
    });
  }
}

TEST_F(LaunchTest, AnotherWorldSizeIsAnError) {
  const Children children(2, [&](int index) {
    const absl::Status status =
        TryToJoin(WorldWith(kPardevRun, index, 2 + index),
                  absl::Seconds(1 + (59 * index)));
    EXPECT_FALSE(status.ok());
    if (index == 1) {
      EXPECT_ERROR(status, kInvalidArgument, "counts 2", "counts 3");
    }
    ++*step_;
    Await([&] { return *step_ == 2; });
  });
}

}  // namespace
}  // namespace pardev::testing
