// Measures what a background save costs training, and a restore's memory.
// `run` starts it.

#include "pardev/training/checkpoint.h"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "benchmarks/harness.h"
#include "pardev/collectives/dtype.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/fused_optimizer.h"

namespace pardev::benchmark {
namespace {

constexpr int kVariables = 8;

double Milliseconds(absl::FunctionRef<void()> work) {
  const auto began = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::milli>(
             std::chrono::steady_clock::now() - began)
      .count();
}

double Middle(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// getrusage would count the peak of the process that started this one.
double PeakMib() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  double kib = 0;
  status >> kib;
  return kib / 1024;
}

// Half of the state is weights, and half SGD's velocity.
void Measure(const std::string& mode, const std::string& url, int64_t mib,
             int rounds) {
  // As in pardev_train.
  const auto context = Check(Context::Create({.cache_limit = SIZE_MAX}));
  const auto owner =
      Check(context->CreateParallelDevice("parallel:0", {"cpu:0"}));
  ParallelDevice& device = *owner;
  const TensorSpec spec = {DType::kFloat32, {(mib << 20) / (8 * kVariables)}};
  TrainingState state;
  Tensors variables;
  for (int i = 0; i < kVariables; ++i) {
    variables.push_back(
        Check(ops::MakeVariable(device, Check(ops::Fill(device, spec, i)))));
    state.variables[absl::StrCat(i)] = variables.back();
  }
  const auto optimizer =
      Check(FusedOptimizer::Create(device, variables, {.momentum = 0.9}));
  state.optimizer = optimizer.get();
  CheckpointFile file(url);
  if (mode == "restore") {
    const double before = PeakMib();
    Check(file.Restore(device, state));
    std::printf("Memory of a restore: the tensors %+.0f MiB\n",
                PeakMib() - before - static_cast<double>(mib));
    return;
  }

  const Tensors gradients(kVariables, Check(ops::Fill(device, spec, 1)));
  const auto step = [&] { Check(optimizer->Apply(device, gradients)); };
  const std::vector<char> from(mib << 20, 1);
  std::vector<char> to(mib << 20, 2);
  std::vector<double> stalls;
  std::vector<double> copies;
  Check(file.Exists(device));
  step();
  for (int round = 0; round <= rounds; ++round) {
    copies.push_back(
        Milliseconds([&] { std::memcpy(to.data(), from.data(), to.size()); }));
    const double usual = Milliseconds(step);
    // The step after a snapshot makes its copy.
    stalls.push_back(Milliseconds([&] {
                       Check(file.StartSave(device, state, {}));
                       step();
                     }) -
                     usual);
    Check(file.Wait(device));
  }
  if (to != from) Fail("the copy is wrong");
  const double copy = Middle(copies);
  std::printf(
      "Training's stall in a background save of %d MiB: %.2fx a memcpy of %.0f "
      "ms, and %.2fx the first time\n",
      static_cast<int>(mib), Middle({stalls.begin() + 1, stalls.end()}) / copy,
      copy, stalls[0] / copy);
}

}  // namespace
}  // namespace pardev::benchmark

int main(int argc, char** argv) {
  if (argc != 5) {
    pardev::benchmark::Fail("usage: save|restore FILE MIB ROUNDS");
  }
  pardev::benchmark::Measure(argv[1], argv[2], std::stoi(argv[3]),
                             std::stoi(argv[4]));
}
