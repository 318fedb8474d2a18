// Checkpoints across processes, each of which has a folder of its own.

#include "pardev/training/checkpoint.h"

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "gtest/gtest.h"
#include "pardev/collectives/dtype.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/parallel_device.h"
#include "tests/processes/world.h"
#include "tests/support/status_matchers.h"
#include "tests/training/fixture.h"
#include "tests/training/idx_files.h"

namespace pardev::testing {
namespace {

class SpanningCheckpointTest : public TrainingTest {
 protected:
  static bool IsFirst() { return World().index() == 0; }
  static bool IsLast() { return World().index() == World().size() - 1; }

  ParallelDevice& device() { return device_; }
  const TemporaryFolder& folder() const { return folder_; }
  std::filesystem::path file() const { return folder_.path() / "saved"; }

  TrainingState StateOf(int64_t size, uint64_t seed) {
    const Tensor value = Must(
        ops::RandomUniform(device_, {DType::kFloat64, {size}}, {.seed = seed}));
    return {{{"w", Must(ops::MakeVariable(device_, value))}}};
  }

  Values Read(const TrainingState& state) {
    return ValuesOf(Must(ops::ReadVariable(device_, state.variables.at("w"))));
  }

 private:
  TemporaryFolder folder_;
  ParallelDevice& device_ = Parallel(IsLast() ? 2 : 1, Spanning());
};

TEST_F(SpanningCheckpointTest, TheFirstProcessWritesAndAllRestore) {
  constexpr int64_t kSize = 2'200'000;  // More than one broadcast's worth.
  const TrainingState saved = StateOf(kSize, 1);
  ASSERT_OK(SaveCheckpoint(device(), file(), saved, {.step = 5}));
  EXPECT_EQ(folder().List().size(), IsFirst() ? 1 : 0);
  EXPECT_TRUE(Must(CheckpointExists(device(), file())));

  const TrainingState restored = StateOf(kSize, 2);
  EXPECT_EQ(Must(RestoreCheckpoint(device(), file(), restored)).step, 5);
  EXPECT_TRUE(Read(restored) == Read(saved));
}

TEST_F(SpanningCheckpointTest, OneProcessesRefusalChangesNothingAnywhere) {
  ASSERT_OK(SaveCheckpoint(device(), file(), StateOf(3, 1), {}));
  const TrainingState state = StateOf(IsLast() ? 4 : 3, 2);
  const Values before = Read(state);
  EXPECT_ERROR(RestoreCheckpoint(device(), file(), state), kInvalidArgument,
               "float64[4] in the model");
  if (IsFirst()) std::filesystem::resize_file(file(), 20);
  EXPECT_ERROR(RestoreCheckpoint(device(), file(), state), kDataLoss,
               "truncated");
  EXPECT_EQ(Read(state), before);
}

TEST_F(SpanningCheckpointTest, AFailureToWriteReachesAll) {
  const std::filesystem::path bad = IsFirst() ? file() / "a" : file();
  EXPECT_ERROR(CheckCheckpointWritable(device(), bad), kNotFound, "write");
  EXPECT_ERROR(SaveCheckpoint(device(), bad, StateOf(3, 1), {}), kNotFound,
               "cannot write");
  EXPECT_OK(SaveCheckpoint(device(), file(), StateOf(3, 1), {}));
}

TEST_F(SpanningCheckpointTest, ABackgroundSavesOutcomeReachesAll) {
  CheckpointFile checkpoint(file());
  ASSERT_OK(checkpoint.StartSave(device(), StateOf(3, 1), {}));
  ASSERT_OK(checkpoint.Wait(device()));
  ASSERT_OK(SaveCheckpoint(device(), file(), StateOf(3, 2), {}));
  ASSERT_OK(checkpoint.StartSave(device(), StateOf(3, 1), {}));
  EXPECT_ERROR(checkpoint.Wait(device()), kAborted, "another job");
}

TEST_F(SpanningCheckpointTest, AFileThatOnlyAnotherProcessSeesIsAnError) {
  EXPECT_FALSE(Must(CheckpointExists(device(), file())));
  if (IsLast()) folder().Write("saved", "");
  EXPECT_ERROR(CheckpointExists(device(), file()), kFailedPrecondition,
               "rank " + std::to_string(World().size() - 1) + " sees it");
  EXPECT_ERROR(RestoreCheckpoint(device(), file(), {}), kFailedPrecondition,
               "shared file system");
}

}  // namespace
}  // namespace pardev::testing
