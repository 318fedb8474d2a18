// Times a training step of a 784-256-10 network, on a batch of 128 over two CPU
// devices, in each of the ways that training/ offers. Prints a Markdown table.

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "benchmarks/harness.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/training/batch_norm.h"
#include "pardev/training/fused_optimizer.h"
#include "pardev/training/gradient_sync.h"
#include "pardev/training/gradient_tape.h"
#include "pardev/training/random.h"

namespace pardev::benchmark {
namespace {

constexpr int64_t kBatch = 128;
constexpr int64_t kWidths[] = {784, 256, 10};
constexpr int kRounds = 31;
constexpr int kStepsPerRound = 40;

enum class Path : uint8_t { kBareOp, kApply, kMinimize };

struct Variant {
  const char* name;
  Path path;
  OptimizerOptions options;
  double dropout = 0;
  bool normalizes = false;
};

class Trainer {
 public:
  Trainer(ParallelDevice& device, const Variant& variant)
      : device_(device), variant_(variant) {
    for (int layer = 0; layer < 2; ++layer) {
      const int64_t outputs = kWidths[layer + 1];
      AddVariable(Check(GlorotUniform(
          device, {DType::kFloat32, {kWidths[layer], outputs}}, 0, layer)));
      AddVariable(Check(ops::Fill(device, {DType::kFloat32, {outputs}}, 0)));
    }
    if (variant.normalizes) {
      norm_ = Check(BatchNorm::Create(device, kWidths[1]));
      variables_.insert(variables_.end(), {norm_->scale(), norm_->offset()});
    }
    optimizer_ =
        Check(FusedOptimizer::Create(device, variables_, variant.options));
  }

  // Microseconds per step.
  double Time() {
    const auto start = std::chrono::steady_clock::now();
    Check(device_.Run([this](Replica& replica) {
      const Shard shard = ShardOf(kBatch, replica.rank(), replica.size());
      const Tensor x = Check(ops::RandomUniform(
          replica, {DType::kFloat32, {shard.size, kWidths[0]}},
          {.offset = shard.begin * kWidths[0], .minval = -1}));
      Tensor labels = Check(ops::RandomUniform(
          replica, {DType::kFloat32, {shard.size}}, {.maxval = kWidths[2]}));
      labels = Check(ops::Cast(replica, labels, DType::kInt32));
      for (int step = 0; step < kStepsPerRound; ++step) {
        GradientTape tape(replica);
        Check(tape.Watch(variables_));
        Check(Step(replica, tape, Losses(tape, x, labels, shard.begin, step)));
      }
      return absl::OkStatus();
    }));
    const std::chrono::duration<double, std::micro> elapsed =
        std::chrono::steady_clock::now() - start;
    if (Check(optimizer_->Report(device_)).skipped_steps > 0) Fail("diverged");
    return elapsed.count() / kStepsPerRound;
  }

 private:
  void AddVariable(const Tensor& value) {
    variables_.push_back(Check(ops::MakeVariable(device_, value)));
    velocities_.push_back(Check(
        ops::MakeVariable(device_, Check(ops::ZerosLike(device_, value)))));
  }

  Tensor Losses(GradientTape& tape, const Tensor& x, const Tensor& labels,
                int64_t first, int64_t step) const {
    const auto dense = [&](const Tensor& input, int index) {
      const Tensor weights = Check(ops::ReadVariable(tape, variables_[index]));
      const Tensor bias = Check(ops::ReadVariable(tape, variables_[index + 1]));
      return Check(
          ops::Add(tape, Check(ops::MatMul(tape, input, weights)), bias));
    };
    Tensor y = dense(x, 0);
    if (norm_) y = Check(norm_->Train(tape, y));
    y = Check(Dropout(tape, Check(ops::Relu(tape, y)), first,
                      {.rate = variant_.dropout, .step = step}));
    return Check(ops::SparseSoftmaxCrossEntropy(tape, dense(y, 2), labels))
        .loss;
  }

  absl::Status Step(Replica& replica, GradientTape& tape,
                    const Tensor& losses) {
    if (variant_.path == Path::kMinimize) {
      return optimizer_->Minimize(replica, tape, losses);
    }
    const Tensor loss = Check(ShareOfMean(tape, losses, kBatch));
    const Tensors gradients = Check(AllReduceGradients(
        replica, variables_, Check(tape.Gradients(loss, variables_))));
    if (variant_.path == Path::kApply) {
      return optimizer_->Apply(replica, gradients);
    }
    Tensors triples;
    for (size_t i = 0; i < gradients.size(); ++i) {
      triples.insert(triples.end(),
                     {variables_[i], velocities_[i], gradients[i]});
    }
    return ops::ApplyMomentum(
        replica, triples,
        {variant_.options.learning_rate, variant_.options.momentum, true});
  }

  ParallelDevice& device_;
  Variant variant_;
  Tensors variables_;
  Tensors velocities_;
  std::optional<BatchNorm> norm_;
  std::unique_ptr<FusedOptimizer> optimizer_;
};

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void Run() {
  const OptimizerOptions sgd = {.learning_rate = 1e-4, .momentum = 0.9};
  const OptimizerOptions adam = {OptimizerKind::kAdam, 1e-6};
  const auto sharded = [](OptimizerOptions options) {
    options.sharded = true;
    return options;
  };
  const std::vector<Variant> variants = {
      {"`AllReduceGradients`, `ApplyMomentum`", Path::kBareOp, sgd},
      {"`AllReduceGradients`, `Apply`, SGD", Path::kApply, sgd},
      {"`Minimize`, SGD", Path::kMinimize, sgd},
      {"`Minimize`, SGD, sharded", Path::kMinimize, sharded(sgd)},
      {"`Minimize`, Adam", Path::kMinimize, adam},
      {"`Minimize`, Adam, sharded", Path::kMinimize, sharded(adam)},
      {"`Minimize`, SGD, dropout", Path::kMinimize, sgd, 0.2},
      {"`Minimize`, SGD, batch normalization", Path::kMinimize, sgd, 0, true}};
  const Cpus cpus(2);
  std::vector<Trainer> trainers;
  trainers.reserve(variants.size());
  for (const Variant& variant : variants) {
    trainers.emplace_back(*cpus.device, variant).Time();
  }
  std::vector<std::vector<double>> times(variants.size());
  std::vector<std::vector<double>> speedups(variants.size());
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < variants.size(); ++i) {
      times[i].push_back(trainers[i].Time());
      speedups[i].push_back(times[0].back() / times[i].back());
    }
  }
  std::puts("| Step | Microseconds | Speed, over the first |\n|---|---|---|");
  for (size_t i = 0; i < variants.size(); ++i) {
    std::printf("| %s | %.0f | %.2f |\n", variants[i].name, Median(times[i]),
                Median(speedups[i]));
  }
}

}  // namespace
}  // namespace pardev::benchmark

int main() { pardev::benchmark::Run(); }
