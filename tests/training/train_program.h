// Runs pardev_train as a user would, on small IDX files.

#ifndef PARDEV_TESTS_TRAINING_TRAIN_PROGRAM_H_
#define PARDEV_TESTS_TRAINING_TRAIN_PROGRAM_H_

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdint>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "nlohmann/json.hpp"
#include "tests/training/idx_files.h"

namespace pardev::testing {

using Arguments = std::vector<std::string>;
using Json = nlohmann::json;

inline constexpr uint32_t kSide = 4;
// With a batch of 32 the last step has 2 examples, fewer than 3 devices.
inline constexpr uint32_t kTrainExamples = 322;
inline constexpr uint32_t kTestExamples = 601;
inline constexpr char kTrainImages[] = "train-images-idx3-ubyte.gz";
inline constexpr char kTestImages[] = "t10k-images-idx3-ubyte.gz";
inline constexpr char kTrainLabels[] = "train-labels.idx1-ubyte";
inline constexpr char kTestLabels[] = "t10k-labels.idx1-ubyte";

struct Outcome {
  int exit_code = -1;  // -1 after a signal.
  std::string out;
  std::string err;
};

inline std::vector<Json> JsonLines(const std::string& text) {
  std::vector<Json> lines;
  for (const auto line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
    lines.push_back(Json::parse(line.begin(), line.end()));
  }
  return lines;
}

inline Arguments With(Arguments arguments, const Arguments& more) {
  arguments.insert(arguments.end(), more.begin(), more.end());
  return arguments;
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
    return Finish(Start(extra, terminal));
  }

  // Its output goes to the files "out" and "err".
  pid_t Start(const Arguments& extra, const char* terminal = nullptr) const {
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
    if (error != 0) throw std::runtime_error("cannot run " + arguments[0]);
    return child;
  }

  Outcome Finish(pid_t child) const {
    int status = 0;
    EXPECT_EQ(waitpid(child, &status, 0), child);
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
      EXPECT_THAT(outcome.err, ::testing::HasSubstr(phrase));
    }
  }

  // Noise, with one bright pixel that gives the label away.
  void WriteExamples(const char* images_name, const char* labels_name,
                     uint32_t count, uint32_t classes = 10) const {
    std::mt19937 random(count);
    std::string images;
    std::string labels;
    for (uint32_t example = 0; example < count; ++example) {
      const uint32_t label = random() % classes;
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

 private:
  TemporaryFolder folder_;
  const char* program_ = PARDEV_TRAIN;
};

}  // namespace pardev::testing

#endif  // PARDEV_TESTS_TRAINING_TRAIN_PROGRAM_H_
