#include "pardev/training/fused_optimizer.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/memory/memory.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "device_thread/errors.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/parallel_tensor.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/gradient_accumulator.h"
#include "pardev/training/gradient_tape.h"
#include "training/bucket_layout.h"
#include "training/buffers.h"
#include "training/op_names.h"
#include "training/updater.h"
#include "training/variables.h"

namespace pardev {
namespace {

using internal::Updater;
using Slots = std::map<std::string, Tensor>;

constexpr char kUpdates[] = "updates";

// The counters are float64, which counts exactly this far.
constexpr int64_t kMaxSteps = int64_t{1} << 53;

bool CountsUpdates(const Updater& updater) {
  return updater.options.kind != OptimizerKind::kSgd;
}

// The counters' variable on the calling replica, or else on the first. Reading
// it there starts no launch, which other processes would have to join.
absl::StatusOr<Tensor> OwnCounters(const Updater& updater, Executor& executor) {
  const ParallelTensor* parallel = ParallelTensor::From(updater.counters);
  if (parallel == nullptr) return updater.counters;
  const auto* replica = dynamic_cast<const Replica*>(&executor);
  return replica != nullptr ? replica->Local(updater.counters)
                            : parallel->replicas()[0];
}

absl::StatusOr<std::vector<double>> ReadCounters(const Tensor& counters) {
  PARDEV_ASSIGN_OR_RETURN(
      const Tensor value,
      internal::ReadVariable(*counters->device(), counters));
  return ToVector<double>(value);
}

absl::StatusOr<Tensor> WholeSlot(const Updater& updater, Executor& executor,
                                 Replica* replica, size_t variable,
                                 size_t slot) {
  PARDEV_ASSIGN_OR_RETURN(
      Tensor value,
      internal::ReadVariable(executor, updater.slots[variable][slot]));
  if (!updater.sharded()) return value;
  PARDEV_ASSIGN_OR_RETURN(value, replica->AllGather(value));
  return internal::Slice(executor, value, 0,
                         updater.layout->places[variable].spec.shape);
}

// Fills `state`, unless it is null: then this replica only helps.
absl::Status Export(const Updater& updater, Executor& executor,
                    Replica* replica, OptimizerState* state) {
  const auto names = internal::SlotNames(updater.options);
  std::vector<Slots> slots(updater.variables.size());
  for (size_t i = 0; i < slots.size(); ++i) {
    for (size_t slot = 0; slot < names.size(); ++slot) {
      PARDEV_ASSIGN_OR_RETURN(Tensor whole,
                              WholeSlot(updater, executor, replica, i, slot));
      if (state != nullptr) slots[i][names[slot]] = std::move(whole);
    }
  }
  if (state == nullptr) return absl::OkStatus();
  PARDEV_ASSIGN_OR_RETURN(const Tensor counters,
                          OwnCounters(updater, executor));
  PARDEV_ASSIGN_OR_RETURN(const std::vector<double> counts,
                          ReadCounters(counters));
  for (size_t i = 0; CountsUpdates(updater) && i < slots.size(); ++i) {
    const auto count =
        static_cast<int64_t>(counts[Updater::kFirstUpdateCount + i]);
    PARDEV_ASSIGN_OR_RETURN(slots[i][kUpdates],
                            MakeScalar(*counters->device(), count));
  }
  *state = {static_cast<int64_t>(counts[Updater::kSteps]),
            static_cast<int64_t>(counts[Updater::kSkippedSteps]),
            std::move(slots)};
  return absl::OkStatus();
}

// Returns how often the variable has been updated, if its slots fit.
absl::StatusOr<int64_t> CheckSlots(const Updater& updater, size_t variable,
                                   const Slots& slots, int64_t steps) {
  std::map<std::string, TensorSpec> expected;
  for (const char* name : internal::SlotNames(updater.options)) {
    expected[name] = updater.layout->places[variable].spec;
  }
  if (CountsUpdates(updater)) expected[kUpdates] = {DType::kInt64};
  for (const auto& [name, value] : slots) {
    if (expected.contains(name)) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        "the state has the slot \"", name, "\", which this optimizer lacks"));
  }
  for (const auto& [name, spec] : expected) {
    const auto found = slots.find(name);
    if (found == slots.end() || found->second == nullptr) {
      return absl::InvalidArgumentError(
          absl::StrCat("the state lacks the slot \"", name, "\""));
    }
    PARDEV_ASSIGN_OR_RETURN(const TensorSpec actual, found->second->spec());
    if (actual == spec) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("the slot \"", name, "\" must be ", spec.ToString(),
                     ", but is ", actual.ToString()));
  }
  if (!CountsUpdates(updater)) return 0;
  PARDEV_ASSIGN_OR_RETURN(const int64_t updates,
                          ToScalar<int64_t>(slots.at(kUpdates)));
  if (updates >= 0 && updates <= steps) return updates;
  return absl::InvalidArgumentError(absl::StrCat(
      "the slot \"updates\" must be from 0 to ", steps, ", but is ", updates));
}

// The counters that `state` stands for, if it fits.
absl::StatusOr<std::vector<double>> CountersOf(const Updater& updater,
                                               const OptimizerState& state) {
  PARDEV_RETURN_IF_ERROR(updater.layout.status());
  if (state.skipped_steps < 0 || state.skipped_steps > state.steps ||
      state.steps > kMaxSteps) {
    return absl::InvalidArgumentError(
        absl::StrCat("an optimizer cannot have skipped ", state.skipped_steps,
                     " of ", state.steps, " steps"));
  }
  if (state.slots.size() != updater.variables.size()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the state is for ", state.slots.size(),
        " variables, but the optimizer has ", updater.variables.size()));
  }
  std::vector<double> counts(Updater::kFirstUpdateCount);
  counts[Updater::kSteps] = static_cast<double>(state.steps);
  counts[Updater::kSkippedSteps] = static_cast<double>(state.skipped_steps);
  for (size_t i = 0; i < state.slots.size(); ++i) {
    const absl::StatusOr<int64_t> updates =
        CheckSlots(updater, i, state.slots[i], state.steps);
    if (!updates.ok()) {
      return internal::WithContext(updates.status(),
                                   absl::StrCat("variable ", i));
    }
    counts.push_back(static_cast<double>(*updates));
  }
  return counts;
}

// Appends the variables of the slots, and the value of each.
absl::Status ListSlots(const Updater& updater, Executor& executor,
                       Replica* replica, const OptimizerState& state,
                       Tensors& variables, Tensors& values) {
  const auto names = internal::SlotNames(updater.options);
  for (size_t i = 0; i < state.slots.size(); ++i) {
    for (size_t slot = 0; slot < names.size(); ++slot) {
      Tensor value = state.slots[i].at(names[slot]);
      if (updater.sharded()) {
        const auto piece = updater.layout->PieceFor(i, *replica);
        PARDEV_ASSIGN_OR_RETURN(
            value, internal::Slice(executor, value, piece.offset_in_variable,
                                   {piece.size}));
        // A view would keep the whole slot alive.
        PARDEV_ASSIGN_OR_RETURN(
            value, executor.ExecuteOne({internal::op_names::kCopy}, {value}));
      }
      variables.push_back(updater.slots[i][slot]);
      values.push_back(std::move(value));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<FusedOptimizer>> FusedOptimizer::Create(
    Executor& executor, absl::Span<const Tensor> variables,
    const OptimizerOptions& options) {
  PARDEV_ASSIGN_OR_RETURN(std::unique_ptr<Updater> updater,
                          Updater::Create(executor, variables, options));
  return absl::WrapUnique(new FusedOptimizer(
      Tensors(variables.begin(), variables.end()), std::move(updater)));
}

FusedOptimizer::FusedOptimizer(Tensors variables,
                               std::unique_ptr<Updater> updater)
    : Optimizer(std::move(variables)), updater_(std::move(updater)) {}

FusedOptimizer::~FusedOptimizer() = default;

const OptimizerOptions& FusedOptimizer::options() const {
  return updater_->options;
}

absl::Status FusedOptimizer::Minimize(Replica& replica, GradientTape& tape,
                                      const Tensor& losses, double rate_scale) {
  return GradientAccumulator(replica, *this)
      .AddAndApply(tape, losses, rate_scale);
}

absl::Status FusedOptimizer::Apply(Executor& executor,
                                   absl::Span<const Tensor> gradients,
                                   double rate_scale) {
  PARDEV_RETURN_IF_ERROR(internal::CheckGradientCount(variables(), gradients));
  if (std::ranges::all_of(gradients,
                          [](const Tensor& x) { return x == nullptr; })) {
    return absl::OkStatus();
  }
  return updater_->ApplyGradients(executor, gradients, rate_scale);
}

absl::Status FusedOptimizer::Update(Executor& executor,
                                    absl::Span<const Tensor> gradients) {
  return updater_->ApplyGradients(executor, gradients, 1);
}

absl::StatusOr<OptimizerReport> FusedOptimizer::Report(
    Executor& executor) const {
  PARDEV_ASSIGN_OR_RETURN(const Tensor counters,
                          OwnCounters(*updater_, executor));
  PARDEV_ASSIGN_OR_RETURN(const std::vector<double> counts,
                          ReadCounters(counters));
  return OptimizerReport{
      .steps = static_cast<int64_t>(counts[Updater::kSteps]),
      .skipped_steps = static_cast<int64_t>(counts[Updater::kSkippedSteps]),
      .gradient_norm = counts[Updater::kNorm]};
}

absl::StatusOr<OptimizerState> FusedOptimizer::ExportState(
    Executor& executor) const {
  OptimizerState state;
  const auto work = [&](Executor& own,
                        Replica* replica) -> absl::StatusOr<Tensors> {
    const bool keeps = &own == &executor || replica->local_rank() == 0;
    PARDEV_RETURN_IF_ERROR(
        Export(*updater_, own, replica, keeps ? &state : nullptr));
    return Tensors();
  };
  PARDEV_RETURN_IF_ERROR(updater_->OnReplicas(executor, work).status());
  return state;
}

absl::Status FusedOptimizer::CheckState(const OptimizerState& state) const {
  return CountersOf(*updater_, state).status();
}

absl::Status FusedOptimizer::ImportState(Executor& executor,
                                         const OptimizerState& state,
                                         absl::Span<const Tensor> variables,
                                         absl::Span<const Tensor> values) {
  // All checks are within the launch, which other processes must be able to
  // join even if this one's state does not fit.
  const auto work = [&](Executor& own,
                        Replica* replica) -> absl::StatusOr<Tensors> {
    PARDEV_ASSIGN_OR_RETURN(const std::vector<double> counts,
                            CountersOf(*updater_, state));
    PARDEV_ASSIGN_OR_RETURN(const Tensor counters, OwnCounters(*updater_, own));
    Tensors targets(variables.begin(), variables.end());
    Tensors sources(values.begin(), values.end());
    targets.push_back(counters);
    PARDEV_ASSIGN_OR_RETURN(sources.emplace_back(),
                            MakeTensor<double>(*counters->device(), counts));
    PARDEV_RETURN_IF_ERROR(
        ListSlots(*updater_, own, replica, state, targets, sources));
    // On its own device, lest a context place the op where the values are.
    PARDEV_RETURN_IF_ERROR(internal::AssignVariables(
        replica != nullptr ? own : *counters->device(), targets, sources));
    return Tensors();
  };
  return updater_->OnReplicas(executor, work).status();
}

Tensors FusedOptimizer::ReplicatedState() const {
  Tensors state = {updater_->counters};
  if (updater_->sharded()) return state;
  for (const Tensors& slots : updater_->slots) {
    state.insert(state.end(), slots.begin(), slots.end());
  }
  return state;
}

}  // namespace pardev
