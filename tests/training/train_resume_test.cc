// pardev_train's checkpoints, signals and kills.

#include <sys/types.h>
#include <sys/wait.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstddef>
#include <filesystem>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/training/idx_files.h"
#include "tests/training/train_program.h"

namespace pardev::testing {
namespace {

using ::testing::HasSubstr;
using Clock = std::chrono::steady_clock;

class TrainResumeTest : public TrainProgramTest {
 protected:
  std::filesystem::path file() const { return runs_.path() / "model"; }
  std::string Saved() const { return runs_.Read("model"); }
  std::vector<std::string> Files() const { return runs_.List(); }

  Arguments Saving(const Arguments& more = {}) const {
    return With({"--json", "--checkpoint", file()}, more);
  }

  // With all that has state, or depends on the step.
  Arguments Elaborate(const Arguments& more = {}) const {
    return With(Saving({"--devices", "cpu:0,cpu:1", "--hidden", "12,8",
                        "--optimizer", "adamw", "--dropout", "0.2",
                        "--batch-norm", "--warmup", "9", "--accumulate", "2"}),
                more);
  }

  // Waits until `child` has printed that many epochs, or has ended.
  void AwaitEpochs(pid_t child, int epochs) const {
    siginfo_t ended = {};
    while (std::ranges::count(folder().Read("out"), '\n') < epochs &&
           waitid(P_PID, child, &ended, WEXITED | WNOHANG | WNOWAIT) == 0 &&
           ended.si_pid == 0) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }

  int SavedNumber(const std::string& name) const {
    const std::string key = "\"pardev." + name + "\":\"";
    const std::string bytes = Saved();
    return std::stoi(bytes.substr(bytes.find(key) + key.size()));
  }

 private:
  TemporaryFolder runs_;
};

TEST_F(TrainResumeTest, KilledAtRandomAndResumedEndsWithTheSameBits50Times) {
  constexpr int kKills = 50;
  constexpr int kEpochs = 6;
  const Arguments flags =
      Elaborate({"--epochs", std::to_string(kEpochs), "--batch", "150",
                 "--schedule", "cosine", "--resume"});
  const pid_t undisturbed = Start(flags);
  AwaitEpochs(undisturbed, 1);
  const Clock::time_point first_epoch = Clock::now();
  AwaitEpochs(undisturbed, kEpochs);
  Clock::duration span = (Clock::now() - first_epoch) / 2;
  ASSERT_EQ(Finish(undisturbed).exit_code, 0);
  const std::string expected = Saved();

  std::mt19937 random(1);
  int kills = 0;
  for (int attempt = 0; kills < kKills && attempt < 20 * kKills; ++attempt) {
    std::filesystem::remove(file());
    const pid_t child = Start(flags);
    AwaitEpochs(child, static_cast<int>(random() % (kEpochs - 2)));
    std::this_thread::sleep_for(span * (random() % 1000) / 1000);
    kill(child, SIGKILL);
    Finish(child);
    if (Saved() == expected) {  // Too late to count.
      span = span * 3 / 4;
      continue;
    }
    ++kills;
    const Outcome resumed = Train(flags);
    ASSERT_EQ(resumed.exit_code, 0) << resumed.err;
    ASSERT_TRUE(Saved() == expected) << "kill " << kills << ": " << resumed.err;
    ASSERT_THAT(Files(), ::testing::ElementsAre("model"));
  }
  EXPECT_EQ(kills, kKills);
}

TEST_F(TrainResumeTest, ALargerBatchDoesNotGoBackIntoTheWarmup) {
  const auto resumed_loss = [&](const char* warmup) {
    Epochs({"--checkpoint", file(), "--overwrite", "--epochs", "1", "--batch",
            "32", "--warmup", "8"});
    return JsonLines(Train(Saving({"--resume", "--epochs", "3", "--batch",
                                   "256", "--warmup", warmup}))
                         .out)
        .back()["loss"];
  };
  EXPECT_EQ(resumed_loss("8"), resumed_loss("0"));
}

TEST_F(TrainResumeTest, ASignalSavesInTheMiddleOfAnEpoch) {
  const Arguments flags = Elaborate({"--batch", "8"});
  for (const int signal : {SIGINT, SIGTERM}) {
    // By chance, it may come between two epochs.
    for (int attempt = 0; attempt < 100; ++attempt) {
      const pid_t child =
          Start(With(flags, {"--epochs", "9999", "--overwrite"}));
      AwaitEpochs(child, 1);
      kill(child, signal);
      const Outcome stopped = Finish(child);
      ASSERT_EQ(stopped.exit_code, 128 + signal) << stopped.err;
      ASSERT_THAT(stopped.err, HasSubstr("--resume continues"));
      if (SavedNumber("offset") > 0) break;
    }
    ASSERT_GT(SavedNumber("offset"), 0);

    const Arguments to_the_end =
        With(flags, {"--epochs", std::to_string(SavedNumber("epoch") + 1)});
    const std::vector<Json> rest =
        JsonLines(Train(With(to_the_end, {"--resume"})).out);
    const std::string resumed = Saved();
    const Json whole = Epochs(With(to_the_end, {"--overwrite"})).back();
    EXPECT_TRUE(Saved() == resumed);
    ASSERT_EQ(rest.size(), 1);
    EXPECT_EQ(rest[0].at("epoch"), whole.at("epoch"));
    EXPECT_NEAR(rest[0].at("loss"), whole.at("loss"), 1e-12);
  }
}

TEST_F(TrainResumeTest, ResumesOnOtherDevicesAndAfterTheLastEpoch) {
  const Json expected = Epochs(Elaborate()).at(2);
  Epochs(Elaborate({"--epochs", "2", "--overwrite"}));
  const Arguments resume =
      Elaborate({"--resume", "--devices", "cpu:0,cpu:1,cpu:2", "--sharded"});
  const Outcome last = Train(resume);
  EXPECT_THAT(last.err, ::testing::EndsWith("in epoch 3, after step 12\n"));
  ASSERT_EQ(JsonLines(last.out).size(), 1);
  EXPECT_NEAR(JsonLines(last.out)[0].at("loss"), expected.at("loss"), 1e-5);

  const std::string finished = Saved();
  const Outcome again = Train(resume);
  EXPECT_EQ(again.exit_code, 0);
  EXPECT_EQ(again.out, "");
  EXPECT_THAT(again.err, HasSubstr("raise --epochs"));
  EXPECT_TRUE(Saved() == finished);
}

#ifdef PARDEV_TRAIN_ON_DOUBLE
// The double prints any breach of CUDA's rules on stderr.
TEST_F(TrainResumeTest, ResumesFromGpusToCpusAndBack) {
  const std::vector<Json> expected = Epochs(Elaborate());
  std::filesystem::remove(file());
  set_program(PARDEV_TRAIN_ON_DOUBLE);
  size_t epoch = 0;
  for (const char* devices : {"gpu:0,gpu:1", "cpu:0", "gpu:2,gpu:0,gpu:1"}) {
    const Outcome outcome =
        Train(Elaborate({"--resume", "--sharded", "--devices", devices,
                         "--epochs", std::to_string(epoch + 1)}));
    EXPECT_EQ(std::ranges::count(outcome.err, '\n'), 1) << outcome.err;
    EXPECT_NEAR(JsonLines(outcome.out).at(0).at("loss"),
                expected.at(epoch++).at("loss"), 1e-5);
  }
}
#endif

// Every later release must resume this file. Never write it again.
TEST_F(TrainResumeTest, ResumesAFileOfVersion1) {
  std::filesystem::copy_file(PARDEV_TEST_FILES "/pardev_train_v1.safetensors",
                             file());
  std::filesystem::permissions(file(), std::filesystem::perms::owner_all);
  const Outcome outcome = Train(Elaborate({"--resume"}));
  ASSERT_EQ(JsonLines(outcome.out).size(), 1) << outcome.err;
  EXPECT_NEAR(JsonLines(outcome.out)[0].at("loss"), 2.670307, 1e-5);
}

TEST_F(TrainResumeTest, ComparesItsFlagsAndDataWithTheCheckpoints) {
  EXPECT_THAT(Train(Saving({"--resume", "--epochs", "1"})).err,
              HasSubstr("does not exist yet"));
  const std::string before = Saved();
  ExpectError(Saving(), {"exists", "--resume", "--overwrite"});
  ExpectError(Saving({"--resume", "--hidden", "16,8"}),
              {"--hidden was 16, but is now 16,8"});
  ExpectError(Saving({"--resume", "--seed", "2", "--optimizer", "adam"}),
              {"--seed was 0", "--optimizer was sgd"});
  ExpectError(Saving({"--resume", "--momentum", "0"}), {"--momentum was 0.9"});
  std::string labels = folder().Read(kTrainLabels);
  labels.back() ^= 1;
  folder().Write(kTrainLabels, labels);
  ExpectError(Saving({"--resume"}), {"--data was uint8[322, 16]"});
  EXPECT_TRUE(Saved() == before);

  SetUp();
  const Outcome slower = Train(Saving({"--resume", "--lr", "0.01"}));
  EXPECT_EQ(slower.exit_code, 0);
  EXPECT_THAT(slower.err, HasSubstr("--lr was 0.05, but is now 0.01"));
  std::filesystem::resize_file(file(), before.size() - 1);
  ExpectError(Saving({"--resume"}), {"model: truncated"});
}

TEST_F(TrainResumeTest, NamesAPathThatItCannotWriteBeforeTraining) {
  ExpectError({"--checkpoint", file() / "a"}, {"model/a: cannot write"});
  ExpectError({"--checkpoint", file().parent_path()}, {"directory"});
}

TEST_F(TrainResumeTest, AFullDiskOrADivergenceKeepsTheLastCheckpoint) {
  Epochs(Saving({"--epochs", "1"}));
  const std::string before = Saved();
  const pid_t child = [&] {
    const FileSizeLimit limit(before.size() / 2);
    return Start(Saving({"--resume"}));
  }();
  const Outcome full = Finish(child);
  EXPECT_EQ(full.exit_code, 1);
  EXPECT_THAT(full.err, HasSubstr("model: cannot write"));
  EXPECT_THAT(Train(Saving({"--resume", "--lr", "1e30"})).err,
              HasSubstr("not finite"));
  // The epoch is one step, whose own loss is still finite.
  const Outcome last_step =
      Train(Saving({"--resume", "--lr", "1e30", "--batch", "1000"}));
  EXPECT_EQ(last_step.exit_code, 1);
  EXPECT_THAT(last_step.err, HasSubstr("after epoch 2 is not finite"));
  EXPECT_TRUE(Saved() == before);
  EXPECT_THAT(Files(), ::testing::ElementsAre("model"));
}

TEST_F(TrainResumeTest, StartsFromTheWeightsOfACheckpoint) {
  const Json trained = Epochs(Saving()).at(2);
  EXPECT_EQ(Epochs({"--weights", file(), "--lr", "0"}).at(0).at("accuracy"),
            trained.at("accuracy"));
  ExpectError({"--weights", file(), "--hidden", "8"},
              {"layers.0.bias", "float32[16]", "float32[8]"});
}

}  // namespace
}  // namespace pardev::testing
