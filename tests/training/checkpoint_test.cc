#include "pardev/training/checkpoint.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_replace.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "pardev/collectives/dtype.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/io/file_system.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/training/batches.h"
#include "pardev/training/fused_optimizer.h"
#include "pardev/training/gradient_tape.h"
#include "pardev/training/safetensors.h"
#include "pardev/training/sgd.h"
#include "tests/support/status_matchers.h"
#include "tests/training/fixture.h"
#include "tests/training/idx_files.h"

namespace pardev::testing {
namespace {

using ::testing::DoubleNear;
using ::testing::Pointwise;
using Names = std::vector<std::string>;
using Contents = std::map<std::string, Values>;

constexpr int64_t kExamples = 23;
constexpr int64_t kBatch = 5;
constexpr OptimizerOptions kAdam = {.kind = OptimizerKind::kAdam,
                                    .learning_rate = 0.1};

// Fits three weights "w" to examples (i, 1, i mod 3). "unused" has no gradient,
// and "count" is not trained.
class Fit {
 public:
  explicit Fit(ParallelDevice& device, const OptimizerOptions& options = kAdam)
      : device_(device) {
    const auto variable = [&](const absl::StatusOr<Tensor>& value) {
      return Must(ops::MakeVariable(device, Must(value)));
    };
    state_.variables = {
        {"w", variable(MakeTensor<double>(device, {1, -2, 3}))},
        {"unused", variable(MakeTensor<double>(device, {5, 6}, {1, 2}))},
        {"count", variable(MakeScalar<int64_t>(device, 0))}};
    optimizer_ = Must(FusedOptimizer::Create(
        device, {state_.variables["w"], state_.variables["unused"]}, options));
    state_.optimizer = optimizer_.get();
  }

  TrainingState& state() { return state_; }
  const Progress& progress() const { return progress_; }
  const std::vector<int64_t>& seen() const { return seen_; }

  void Train(int steps) {
    Batches batches =
        Must(Batches::Create({kExamples, kBatch, 9}, progress_.position));
    for (; steps > 0; --steps, ++progress_.step, batches.Advance()) {
      ASSERT_OK(device_.Run([&](Replica& replica) {
        return Step(replica, batches.ShardFor(replica.rank(), replica.size()));
      }));
    }
    progress_.position = batches.position();
  }

  absl::Status Save(const std::filesystem::path& file) {
    return SaveCheckpoint(device_, file, state_, progress_);
  }

  absl::Status Restore(const std::filesystem::path& file) {
    PARDEV_ASSIGN_OR_RETURN(progress_,
                            RestoreCheckpoint(device_, file, state_));
    return absl::OkStatus();
  }

  // Everything that it holds. Reading checks that the replicas agree.
  Contents Read() {
    const auto values = [](const Tensor& tensor) {
      return ValuesOf(
          Must(ops::Cast(*tensor->device(), tensor, DType::kFloat64)));
    };
    const OptimizerState state = Must(optimizer_->ExportState(device_));
    Contents all = {{"steps", {static_cast<double>(state.steps)}}};
    for (const auto& [name, variable] : state_.variables) {
      all[name] = values(Must(ops::ReadVariable(device_, variable)));
    }
    for (size_t i = 0; i < state.slots.size(); ++i) {
      for (const auto& [slot, value] : state.slots[i]) {
        all[slot + std::to_string(i)] = values(value);
      }
    }
    return all;
  }

 private:
  absl::Status Step(Replica& replica, const BatchShard& shard) {
    Values inputs;
    for (const int64_t row : shard.rows) {
      inputs.insert(inputs.end(), {static_cast<double>(row), 1,
                                   static_cast<double>(row % 3)});
      const std::scoped_lock lock(mutex_);
      seen_.push_back(row);
    }
    PARDEV_RETURN_IF_ERROR(
        ops::AssignAddVariable(replica, state_.variables.at("count"),
                               Must(MakeScalar<int64_t>(replica.device(), 1))));
    GradientTape tape(replica);
    PARDEV_RETURN_IF_ERROR(tape.Watch(optimizer_->variables()));
    Tensor x = Must(MakeTensor<double>(replica.device(), inputs,
                                       {std::ssize(shard.rows), 3}));
    x = Must(ops::Mul(tape, x,
                      Must(ops::ReadVariable(tape, state_.variables.at("w")))));
    x = Must(ops::Square(tape, Must(ops::Sum(tape, x, {1}))));
    return optimizer_->Minimize(replica, tape, x);
  }

  ParallelDevice& device_;
  TrainingState state_;
  std::unique_ptr<FusedOptimizer> optimizer_;
  Progress progress_ = {.notes = {{"why", "\"é\"\n"}}};
  std::mutex mutex_;
  std::vector<int64_t> seen_;
};

class CheckpointTest : public TrainingTest {
 protected:
  const TemporaryFolder& folder() const { return folder_; }
  std::filesystem::path file() const { return folder_.path() / "saved"; }

  // Saves 3 steps on 2 devices, and returns the file's bytes.
  std::string SaveSome() {
    Fit fit(Parallel(2));
    fit.Train(3);
    EXPECT_OK(fit.Save(file()));
    return folder_.Read("saved");
  }

 private:
  TemporaryFolder folder_;
};

TEST_F(CheckpointTest, SavedOnFourDevicesResumesOnOneTwoAndEight) {
  for (OptimizerOptions options :
       {kAdam, OptimizerOptions{.momentum = 0.9},
        OptimizerOptions{.kind = OptimizerKind::kAdamW,
                         .weight_decay = 0.1,
                         .sharded = true}}) {
    Fit first(Parallel(4), options);
    first.Train(3);
    ASSERT_OK(first.Save(file()));
    const Contents saved = first.Read();
    const Progress progress = first.progress();
    const std::vector<int64_t> seen = first.seen();
    ASSERT_EQ(progress.position, (DataPosition{0, 15}));
    first.Train(2);

    for (const int devices : {1, 2, 8}) {
      options.sharded = devices != 2;
      Fit second(Parallel(devices), options);
      ASSERT_OK(second.Restore(file()));
      EXPECT_EQ(second.Read(), saved);
      EXPECT_EQ(second.progress(), progress);

      second.Train(2);
      const Contents expected = first.Read();
      for (const auto& [name, values] : second.Read()) {
        EXPECT_THAT(values, Pointwise(DoubleNear(1e-9), expected.at(name)));
      }
      std::vector<int> times_seen(kExamples);
      for (const int64_t row : seen) ++times_seen[row];
      for (const int64_t row : second.seen()) ++times_seen[row];
      EXPECT_THAT(times_seen, ::testing::Each(1));
    }
  }
}

TEST_F(CheckpointTest, WorksOnAStrictDeviceAndWithCreateSgd) {
  ParallelDevice& device = Parallel(2, {.strict = true});
  const auto make = [&](double value) {
    return Must(ops::MakeVariable(
        device, Must(ops::Fill(device, {DType::kFloat64, {1}}, value))));
  };
  const Tensor from = make(4);
  const Tensor to = make(0);
  ASSERT_OK(SaveCheckpoint(
      device, file(),
      {{{"w", from}}, Must(CreateSgd(device, {from}, {.momentum = 0.5})).get()},
      {}));
  ASSERT_OK(RestoreCheckpoint(
      device, file(),
      {{{"w", to}}, Must(CreateSgd(device, {to}, {.momentum = 0.5})).get()}));
  EXPECT_EQ(ComponentsOf(device, Must(ops::ReadVariable(device, to))),
            (PerReplica{{4}, {4}}));
}

// Every later release must open this file. Never write it again.
TEST_F(CheckpointTest, OpensVersion1) {
  Fit fit(Parallel(3));
  ASSERT_OK(fit.Restore(PARDEV_TEST_FILES "/checkpoint_v1.safetensors"));
  EXPECT_EQ(fit.progress(), (Progress{7, {1, 10}, {{"why", "é"}}}));
  EXPECT_EQ(fit.Read(), (Contents{{"steps", {7}},
                                  {"count", {42}},
                                  {"w", {0.5, -1.25, 2}},
                                  {"first_moment0", {1, 2, -3}},
                                  {"second_moment0", {4, 5, 6}},
                                  {"updates0", {6}},
                                  {"unused", {7, 8}},
                                  {"first_moment1", {0, 0}},
                                  {"second_moment1", {0, 0}},
                                  {"updates1", {0}}}));
  // For as long as version 1 is what is written.
  ASSERT_OK(fit.Save(file()));
  EXPECT_EQ(folder().Read("saved"),
            folder().Read(PARDEV_TEST_FILES "/checkpoint_v1.safetensors"));
}

TEST_F(CheckpointTest, RefusesAFileCutOrChangedAtAnyByte) {
  const std::string bytes = SaveSome();
  Fit fit(Parallel(1));
  const Contents before = fit.Read();
  for (size_t i = 0; i < bytes.size(); ++i) {
    EXPECT_ERROR(fit.Restore(folder().Write("cut", bytes.substr(0, i))),
                 kDataLoss, "/cut: truncated");
    std::string changed = bytes;
    changed[i] = static_cast<char>(changed[i] ^ (1 << (i % 8)));
    const absl::Status status = fit.Restore(folder().Write("bad", changed));
    EXPECT_THAT(std::string(status.message()),
                ::testing::ContainsRegex("/bad: .*(corrupt|truncated|newer)"))
        << i;
  }
  EXPECT_EQ(fit.Read(), before);
}

TEST_F(CheckpointTest, NamesWhyItRefusesAFileAndChangesNothing) {
  std::string bytes = SaveSome();
  ParallelDevice& device = Parallel(2);
  Fit fit(device);
  const Contents before = fit.Read();
  EXPECT_ERROR(fit.Restore(folder().path() / "absent"), kNotFound, "absent");
  EXPECT_ERROR(fit.Restore(folder().Write(
                   "new", absl::StrReplaceAll(
                              bytes, {{R"(format":"1)", R"(format":"2)"}}))),
               kUnimplemented, "version 2", "upgrade");
  bytes.back() ^= 1;
  EXPECT_ERROR(fit.Restore(folder().Write("bad", bytes)), kDataLoss,
               "checksum");
  EXPECT_ERROR(
      LoadWeights(device, folder().path() / "bad", fit.state().variables),
      kDataLoss, "checksum");
  EXPECT_ERROR(RestoreCheckpoint(device, file(), fit.state(),
                                 [](const Progress& progress) {
                                   return absl::AbortedError(
                                       std::to_string(progress.step));
                                 }),
               kAborted, "/saved: 3");

  const auto restore_with = [&](const std::string& name, const Tensor& value) {
    TrainingState state = fit.state();
    state.variables.erase(name);
    if (value != nullptr) {
      state.variables[name] = Must(ops::MakeVariable(device, value));
    }
    return RestoreCheckpoint(device, file(), state);
  };
  EXPECT_ERROR(restore_with("z", Vector({1})), kInvalidArgument, "no \"z\"");
  EXPECT_ERROR(restore_with("count", nullptr), kInvalidArgument,
               "\"count\", which the model lacks");
  EXPECT_ERROR(restore_with("count", Vector({1})), kInvalidArgument,
               "int64[] in the file", "float64[1] in the model");
  EXPECT_EQ(fit.Read(), before);

  Fit sgd(device, {.momentum = 0.9});
  EXPECT_ERROR(sgd.Restore(file()), kInvalidArgument, R"("adam", not "sgd")");
  ASSERT_OK(Fit(device, {}).Save(file()));
  EXPECT_ERROR(sgd.Restore(file()), kInvalidArgument, "not fit", "velocity");
}

TEST_F(CheckpointTest, RefusesAStateThatItCouldNotRestore) {
  ParallelDevice& device = Parallel(2);
  Fit fit(device);
  const Tensor w = fit.state().variables["w"];
  const auto save = [&](const TrainingState& state, int64_t step = 0) {
    return SaveCheckpoint(device, file(), state, {step});
  };
  EXPECT_ERROR(save({{{"a", nullptr}}}), kInvalidArgument, "not a variable");
  EXPECT_ERROR(save({{{"a", Must(ops::MakeVariable(cpu(), Vector({1})))}}}),
               kInvalidArgument, "not a variable of");
  EXPECT_ERROR(save({{{"optimizer.a", w}}}), kInvalidArgument, "kept");
  EXPECT_ERROR(save({{{"a", w}, {"b", w}}}), kInvalidArgument, "one variable");
  EXPECT_ERROR(save({{{"w", w}}, fit.state().optimizer}), kInvalidArgument,
               "variable 1 has no name");
  EXPECT_ERROR(save(fit.state(), -1), kInvalidArgument, "pardev.step");
  EXPECT_EQ(folder().List(), Names{});
}

TEST_F(CheckpointTest, LoadsWeightsAlone) {
  SaveSome();
  ParallelDevice& device = Parallel(2);
  Fit fit(device);
  const Tensor w = fit.state().variables["w"];
  ASSERT_OK(RestoreCheckpoint(device, file(), {fit.state().variables}));
  EXPECT_EQ(fit.Read().at("count"), Values{3});
  EXPECT_EQ(fit.Read().at("steps"), Values{0});
  EXPECT_OK(LoadWeights(device, file(), {{"w", w}}, {"count", "unused"}));

  ASSERT_OK(WriteSafetensors(
      file(), {{{"w", Must(ops::Fill(cpu(), {DType::kBFloat16, {3}}, 1.5))}}}));
  EXPECT_ERROR(fit.Restore(file()), kInvalidArgument, "not a checkpoint");
  ASSERT_OK(LoadWeights(device, file(), {{"w", w}}));
  EXPECT_EQ(fit.Read().at("w"), (Values{1.5, 1.5, 1.5}));
}

TEST_F(CheckpointTest, AFullDiskLeavesTheLastCheckpointAndNothingElse) {
  const std::string bytes = SaveSome();
  ParallelDevice& device = Parallel(2);
  Fit fit(device);
  for (const size_t room : {size_t{0}, size_t{100}, bytes.size() - 20}) {
    absl::Status status;
    {
      const FileSizeLimit limit(room);
      status = fit.Save(file());
    }
    EXPECT_ERROR(status, kOutOfRange, "/saved: cannot write");
    EXPECT_EQ(folder().Read("saved"), bytes);
    EXPECT_EQ(folder().List(), Names{"saved"});
  }
}

// The local file system, under a scheme of its own, whose writes wait.
struct GatedFiles final : FileSystem {
  static std::string PathOf(const std::string& url) {
    return url.substr(url.find("://") + 3);
  }

  absl::StatusOr<std::unique_ptr<FileReader>> Open(
      const std::string& url, const IoOptions& io) override {
    return local.Open(PathOf(url), io);
  }
  absl::StatusOr<Names> List(const std::string& url,
                             const IoOptions& io) override {
    return local.List(PathOf(url), io);
  }
  absl::Status Delete(const std::string& url, const IoOptions& io) override {
    return local.Delete(PathOf(url), io);
  }
  absl::StatusOr<std::string> Write(const std::string& url,
                                    WriteBuffers contents,
                                    const WriteOptions& options) override {
    is_open.wait(false);
    return local.Write(PathOf(url), contents, options);
  }

  FileSystem& local = *Must(FileSystemFor("/"));
  std::atomic<bool> is_open = false;
};

TEST_F(CheckpointTest, TrainingGoesOnWhileASnapshotIsSaved) {
  const auto gate = std::make_shared<GatedFiles>();
  ASSERT_OK(RegisterFileSystem("gated", gate));
  ParallelDevice& device = Parallel(2);
  Fit fit(device);
  fit.Train(2);
  const Contents saved = fit.Read();
  std::atomic<bool> told = false;
  CheckpointFile checkpoint("gated://" + file().string());
  ASSERT_OK(checkpoint.StartSave(device, fit.state(), fit.progress(), [&] {
    told = std::filesystem::exists(file());
    return absl::UnknownError("of on_saved");
  }));
  fit.Train(2);
  EXPECT_NE(fit.Read(), saved);
  EXPECT_FALSE(told);
  gate->is_open = true;
  gate->is_open.notify_all();
  EXPECT_ERROR(checkpoint.Wait(device), kUnknown, "of on_saved");
  EXPECT_TRUE(told);
  EXPECT_EQ(Must(checkpoint.Restore(device, fit.state())).step, 2);
  EXPECT_EQ(fit.Read(), saved);
}

TEST_F(CheckpointTest, AStaleJobCannotOverwriteItsSuccessor) {
  ParallelDevice& device = Parallel(1);
  Fit fit(device);
  const auto save = [&](CheckpointFile& job, int64_t step) {
    PARDEV_RETURN_IF_ERROR(job.StartSave(device, fit.state(), {step}));
    return job.Wait(device);
  };
  CheckpointFile first(file());
  CheckpointFile second(file());
  ASSERT_OK(save(first, 1));
  ASSERT_OK(save(first, 2));
  EXPECT_ERROR(save(second, 3), kAborted, "/saved: not written", "created");
  EXPECT_EQ(Must(second.Restore(device, fit.state())).step, 2);
  ASSERT_OK(save(second, 4));
  EXPECT_ERROR(save(first, 5), kAborted, "replaced");
  EXPECT_EQ(Must(RestoreCheckpoint(device, file(), fit.state())).step, 4);
  EXPECT_TRUE(Must(first.Exists(device)));
  EXPECT_OK(save(first, 6));
  EXPECT_EQ(folder().List(), Names{"saved"});
}

TEST_F(CheckpointTest, LooksAtAPathWithoutChangingIt) {
  ParallelDevice& device = Parallel(2);
  EXPECT_OK(CheckCheckpointWritable(device, file()));
  EXPECT_FALSE(Must(CheckpointExists(device, file())));
  EXPECT_ERROR(CheckCheckpointWritable(device, file() / "a"), kNotFound,
               "/saved/a: cannot write");
  folder().Write("saved", "old");
  EXPECT_OK(CheckCheckpointWritable(device, file()));
  EXPECT_TRUE(Must(CheckpointExists(device, file())));
  EXPECT_EQ(folder().Read("saved"), "old");
  EXPECT_EQ(folder().List(), Names{"saved"});
}

}  // namespace
}  // namespace pardev::testing
