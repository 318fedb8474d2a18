// Runs pardev_train as a user would, on small IDX files.

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "nlohmann/json.hpp"
#include "tests/training/idx_files.h"

namespace pardev::testing {
namespace {

using ::testing::HasSubstr;
using Arguments = std::vector<std::string>;
using Json = nlohmann::json;

constexpr uint32_t kSide = 4;
// With a batch of 32 the last step has 2 examples, fewer than 3 devices.
constexpr uint32_t kTrainExamples = 322;
constexpr uint32_t kTestExamples = 601;
constexpr char kTrainImages[] = "train-images-idx3-ubyte.gz";
constexpr char kTestImages[] = "t10k-images-idx3-ubyte.gz";
constexpr char kTrainLabels[] = "train-labels.idx1-ubyte";
constexpr char kTestLabels[] = "t10k-labels.idx1-ubyte";

struct Outcome {
  int exit_code = -1;  // -1 after a signal.
  std::string out;
  std::string err;
};

std::vector<Json> JsonLines(const std::string& text) {
  std::vector<Json> lines;
  for (const auto line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
    lines.push_back(Json::parse(line.begin(), line.end()));
  }
  return lines;
}

class TrainProgramTest : public ::testing::Test {
 protected:
  void SetUp() override {
    WriteExamples(kTrainImages, kTrainLabels, kTrainExamples);
    WriteExamples(kTestImages, kTestLabels, kTestExamples);
  }

  const TemporaryFolder& folder() const { return folder_; }
  void set_program(const char* program) { program_ = program; }

  // Sends stderr to `terminal`, if given.
  Outcome Train(const Arguments& extra, const char* terminal = nullptr) const {
    Arguments arguments = {
        program_, "--data", folder_.path(), "--hidden", "16", "--batch", "32"};
    arguments.insert(arguments.end(), extra.begin(), extra.end());
    std::vector<char*> argv;
    for (std::string& argument : arguments) argv.push_back(argument.data());
    argv.push_back(nullptr);

    const std::string out = folder_.Write("out", "");
    const std::string err = folder_.Write("err", "");
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, out.c_str(),
                                     O_WRONLY, 0);
    posix_spawn_file_actions_addopen(
        &actions, STDERR_FILENO, terminal != nullptr ? terminal : err.c_str(),
        O_WRONLY | O_NOCTTY, 0);
    pid_t child = 0;
    const int error =
        posix_spawn(&child, argv[0], &actions, nullptr, argv.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    int status = 0;
    if (error != 0 || waitpid(child, &status, 0) != child) {
      ADD_FAILURE() << "cannot run " << argv[0];
      return {};
    }
    return {.exit_code = WIFEXITED(status) ? WEXITSTATUS(status) : -1,
            .out = folder_.Read("out"),
            .err = folder_.Read("err")};
  }

  std::vector<Json> Epochs(Arguments extra) const {
    extra.emplace_back("--json");
    const Outcome outcome = Train(extra);
    EXPECT_EQ(outcome.exit_code, 0);
    EXPECT_EQ(outcome.err, "");
    return JsonLines(outcome.out);
  }

  void ExpectError(const Arguments& extra,
                   const std::vector<std::string>& phrases) const {
    const Outcome outcome = Train(extra);
    EXPECT_EQ(outcome.exit_code, 1) << ::testing::PrintToString(extra);
    EXPECT_EQ(outcome.out, "");
    EXPECT_THAT(outcome.err, ::testing::MatchesRegex("pardev_train: [^\n]+\n"));
    for (const std::string& phrase : phrases) {
      EXPECT_THAT(outcome.err, HasSubstr(phrase));
    }
  }

 private:
  // Noise, with one bright pixel that gives the label away.
  void WriteExamples(const char* images_name, const char* labels_name,
                     uint32_t count) {
    std::mt19937 random(count);
    std::string images;
    std::string labels;
    for (uint32_t example = 0; example < count; ++example) {
      const uint32_t label = random() % 10;
      labels.push_back(static_cast<char>(label));
      for (uint32_t pixel = 0; pixel < kSide * kSide; ++pixel) {
        images.push_back(
            static_cast<char>(pixel == label ? 255 : random() % 64));
      }
    }
    folder_.WriteGzip(images_name,
                      IdxBytes(kIdxUint8, {count, kSide, kSide}, images));
    folder_.Write(labels_name, IdxBytes(kIdxUint8, {count}, labels));
  }

  TemporaryFolder folder_;
  const char* program_ = PARDEV_TRAIN;
};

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
    bytes.back() = 10;
    folder().Write(name, bytes);
    ExpectError({}, {name, "label 10", "out of range"});
  }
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
                              {"--hidden", "4294967297"},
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
