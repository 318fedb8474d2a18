#include "tests/training/train_program.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/training/idx_files.h"

namespace pardev::testing {
namespace {

using ::testing::HasSubstr;

#ifdef PARDEV_TRAIN_ON_DOUBLE
// The double prints any breach of CUDA's rules on stderr, which must be empty.
TEST_F(TrainProgramTest, GpusGiveTheResultOfOneCpu) {
  const std::vector<Json> expected = Epochs({"--devices", "cpu:0"});
  ASSERT_EQ(expected.size(), 3);
  set_program(PARDEV_TRAIN_ON_DOUBLE);
  for (const char* devices : {"gpu:0", "gpu:0,gpu:1", "gpu:0,gpu:0",
                              "cpu:0,gpu:0", "gpu:2,gpu:0,gpu:1"}) {
    SCOPED_TRACE(devices);
    const std::vector<Json> epochs = Epochs({"--devices", devices});
    ASSERT_EQ(epochs.size(), expected.size());
    for (size_t i = 0; i < epochs.size(); ++i) {
      EXPECT_NEAR(epochs[i]["loss"], expected[i]["loss"], 1e-5);
      EXPECT_EQ(epochs[i]["accuracy"], expected[i]["accuracy"]);
    }
  }
  ExpectError({"--devices", "gpu:0,gpu:9"}, {"gpu:9"});
}

TEST_F(TrainProgramTest, UsesTheGpusByDefault) {
  set_program(PARDEV_TRAIN_ON_DOUBLE);
  // The order of summing, and so the last bits, depend on the devices.
  const Json loss = Epochs({"--batch", "200"}).at(2)["loss"];
  EXPECT_EQ(loss,
            Epochs({"--batch", "200", "--devices", "gpu:0,gpu:1,gpu:2,gpu:3"})
                .at(2)["loss"]);
}
#endif

TEST_F(TrainProgramTest, LearnsAndPrintsOneJsonLinePerEpoch) {
  const std::vector<Json> epochs = Epochs({"--epochs", "10"});
  ASSERT_EQ(epochs.size(), 10);
  for (size_t i = 0; i < epochs.size(); ++i) {
    EXPECT_EQ(epochs[i].size(), 4);
    EXPECT_EQ(epochs[i].at("epoch"), i + 1);
    EXPECT_GT(epochs[i].at("samples_per_second").get<double>(), 0);
  }
  EXPECT_GT(epochs.front().at("loss").get<double>(), 2);
  EXPECT_LT(epochs.back().at("loss").get<double>(), 0.2);
  EXPECT_EQ(epochs.back().at("accuracy").get<double>(), 1);
}

TEST_F(TrainProgramTest, GivesTheSameResultOnAnyDeviceCount) {
  const std::vector<Json> one = Epochs({"--devices", "cpu:0"});
  ASSERT_EQ(one.size(), 3);
  for (const char* devices : {"cpu:0,cpu:1", "CPU:0, /device:cpu:1, cpu:2"}) {
    const std::vector<Json> many = Epochs({"--devices", devices});
    ASSERT_EQ(many.size(), one.size());
    for (size_t i = 0; i < one.size(); ++i) {
      EXPECT_NEAR(many[i].at("loss"), one[i].at("loss"), 1e-5);
      EXPECT_EQ(many[i].at("accuracy"), one[i].at("accuracy"));
    }
  }
}

TEST_F(TrainProgramTest, CountsEveryExampleOnceWhateverTheBatch) {
  const auto loss = [this](const char* batch) -> double {
    return Epochs({"--lr", "0", "--epochs", "1", "--batch", batch})
        .at(0)
        .at("loss");
  };
  EXPECT_NEAR(loss("100"), loss("1000000"), 1e-6);
}

TEST_F(TrainProgramTest, TheSeedDecidesTheResult) {
  const auto loss = [this](const char* seed) {
    return Epochs({"--devices", "cpu:0,cpu:1", "--seed", seed})
        .at(2)
        .at("loss");
  };
  EXPECT_EQ(loss("10"), loss("010"));
  EXPECT_NE(loss("10"), loss("8"));
}

TEST_F(TrainProgramTest, ShowsAProgressBarOnlyOnATerminal) {
  const Outcome piped = Train({"--epochs", "1"});
  EXPECT_THAT(piped.out, ::testing::MatchesRegex("epoch 1 .* samples/s\n"));
  EXPECT_EQ(piped.err, "");

  const int terminal = posix_openpt(O_RDWR | O_NOCTTY);
  ASSERT_GE(terminal, 0);
  std::string name(256, '\0');
  ASSERT_EQ(grantpt(terminal), 0);
  ASSERT_EQ(unlockpt(terminal), 0);
  ASSERT_EQ(ptsname_r(terminal, name.data(), name.size()), 0);
  EXPECT_EQ(Train({"--epochs", "1"}, name.c_str()).exit_code, 0);
  std::string shown;
  for (char next = 0; read(terminal, &next, 1) == 1;) shown.push_back(next);
  close(terminal);
  EXPECT_THAT(shown, HasSubstr("###] 100%"));
}

TEST_F(TrainProgramTest, StopsWithValidJsonWhenTheLossIsNotFinite) {
  const Outcome outcome = Train({"--lr", "1e30", "--json"});
  EXPECT_EQ(outcome.exit_code, 1);
  EXPECT_THAT(outcome.err, HasSubstr("not finite"));
  const std::vector<Json> epochs = JsonLines(outcome.out);
  ASSERT_EQ(epochs.size(), 1);
  EXPECT_TRUE(epochs[0].at("loss").is_null());
  EXPECT_GT(epochs[0].at("skipped_steps").get<int>(), 0);
}

TEST_F(TrainProgramTest, NamesAMissingFile) {
  ExpectError({"--data", folder().path() / "ab\nsent"}, {"ab\\nsent"});
  std::filesystem::remove(folder().path() / kTestLabels);
  ExpectError({}, {"t10k-labels-idx1-ubyte", "missing"});
}

TEST_F(TrainProgramTest, NamesATruncatedFile) {
  std::filesystem::resize_file(folder().path() / kTrainLabels, 100);
  ExpectError({}, {kTrainLabels, "truncated"});
  std::filesystem::resize_file(folder().path() / kTrainImages, 100);
  ExpectError({}, {kTrainImages, "truncated"});
}

TEST_F(TrainProgramTest, NamesALabelOutOfRangeBeforeTraining) {
  for (const char* name : {kTestLabels, kTrainLabels}) {
    std::string bytes = folder().Read(name);
    bytes[2] = 0x09;  // Signed bytes.
    bytes.back() = -1;
    folder().Write(name, bytes);
    ExpectError({}, {name, "label -1", "out of range"});
  }
}

TEST_F(TrainProgramTest, LearnsAnyNumberOfClasses) {
  for (const uint32_t classes : {2, 16}) {
    WriteExamples(kTrainImages, kTrainLabels, kTrainExamples, classes);
    WriteExamples(kTestImages, kTestLabels, kTestExamples, classes);
    const Json last = Epochs({"--epochs", "20", "--lr", "0.1"}).at(19);
    EXPECT_EQ(last.at("accuracy").get<double>(), 1) << classes;
  }
}

TEST_F(TrainProgramTest, EveryFlagTakesEffectAndGivesTheResultOfOneDevice) {
  const auto loss = [this](const Arguments& flags, const char* devices) {
    return Epochs(With(flags, {"--epochs", "2", "--devices", devices}))
        .at(1)
        .at("loss")
        .get<double>();
  };
  std::vector<double> others = {loss({}, "cpu:0")};
  for (const Arguments& flags : std::vector<Arguments>{
           {"--hidden", "24,12"},
           {"--dropout", "0.3"},
           {"--batch-norm"},
           {"--optimizer", "adam"},
           {"--optimizer", "AdamW", "--weight-decay", "1", "--sharded"},
           {"--weight-decay", "0.01"},
           {"--clip", "0.1"},
           {"--schedule", "linear"},
           {"--schedule", "cosine"},
           {"--warmup", "5"},
           {"--accumulate", "3"}}) {
    SCOPED_TRACE(::testing::PrintToString(flags));
    const double one = loss(flags, "cpu:0");
    EXPECT_NEAR(loss(flags, "cpu:0,cpu:1,cpu:2"), one, 1e-5);
    for (const double other : others) EXPECT_NE(one, other);
    others.push_back(one);
  }
}

TEST_F(TrainProgramTest, AccumulatedBatchesEqualOneLargeBatch) {
  const Arguments flags = {"--dropout", "0.3", "--schedule", "linear"};
  EXPECT_NEAR(Epochs(With(flags, {"--accumulate", "3"})).at(2).at("loss"),
              Epochs(With(flags, {"--batch", "96"})).at(2).at("loss"), 1e-5);
}

TEST_F(TrainProgramTest, NamesFilesThatDoNotFitTogether) {
  folder().Write(kTestLabels, IdxBytes(kIdxUint8, {1}, "\x01"));
  ExpectError({}, {kTestLabels, "1 labels for 601 images"});
  folder().Write(kTestImages, IdxBytes(kIdxUint8, {1, 1, 3}, "abc"));
  ExpectError({}, {"16 pixels", "have 3"});
  folder().Write(kTestImages, IdxBytes(kIdxUint8, {0, kSide, kSide}, ""));
  ExpectError({}, {kTestImages, "no images"});
}

TEST_F(TrainProgramTest, NamesAnUnknownDevice) {
  ExpectError({"--devices", "cpu:0,abacus:3"}, {"abacus:3"});
}

TEST_F(TrainProgramTest, NamesABadFlag) {
  for (const Arguments& flag :
       std::vector<Arguments>{{"--colour"},
                              {"--epochs"},
                              {"--epochs", "0"},
                              {"--batch", "-1"},
                              {"--batch", "1.5"},
                              {"--batch-norm", "--batch", "1"},
                              {"--hidden", "4294967297"},
                              {"--hidden", "8,"},
                              {"--hidden", "8,0"},
                              {"--optimizer", "lion"},
                              {"--dropout", "1"},
                              {"--schedule", "steps"},
                              {"--accumulate", "0"},
                              {"--timeout", "0"},
                              {"--checkpoint", ""},
                              {"--resume"},
                              {"--lr", "nan"},
                              {"--lr", "inf"},
                              {"--lr", "fast"},
                              {"--momentum", "1"},
                              {"--seed", "-1"},
                              {"--devices", ""},
                              {"--devices", "cpu:0,"}}) {
    ExpectError(flag, {flag[0]});
  }
}

TEST_F(TrainProgramTest, HelpShowsTheDefaults) {
  const Outcome outcome = Train({"--help"});
  EXPECT_EQ(outcome.exit_code, 0);
  EXPECT_THAT(outcome.out, ::testing::ContainsRegex("--lr.*0\\.05"));
}

}  // namespace
}  // namespace pardev::testing
