#include "pardev/training/share_state.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/parallel_tensor.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/training/fused_optimizer.h"
#include "training/variables.h"

namespace pardev {
namespace {

// A line for each number, name and note.
std::string ProgressToText(const Progress& progress) {
  std::string text = absl::StrCat(progress.step, "\n", progress.position.epoch,
                                  "\n", progress.position.offset);
  for (const auto& [name, note] : progress.notes)
    absl::StrAppend(&text, "\n", absl::CEscape(name), "\n",
                    absl::CEscape(note));
  return text;
}

absl::StatusOr<Progress> ProgressFromText(const std::string& text) {
  const std::vector<std::string> lines = absl::StrSplit(text, '\n');
  Progress progress;
  bool is_sound = lines.size() >= 3 &&
                  absl::SimpleAtoi(lines[0], &progress.step) &&
                  absl::SimpleAtoi(lines[1], &progress.position.epoch) &&
                  absl::SimpleAtoi(lines[2], &progress.position.offset);
  for (size_t i = 3; is_sound && i + 1 < lines.size(); i += 2) {
    std::string name;
    is_sound = absl::CUnescape(lines[i], &name) &&
               absl::CUnescape(lines[i + 1], &progress.notes[name]);
  }
  if (is_sound) return progress;
  return absl::DataLossError("the progress that a process sent is damaged");
}

template <typename T>
absl::StatusOr<std::vector<T>> GatherValues(Replica& replica,
                                            const std::vector<T>& own) {
  PARDEV_ASSIGN_OR_RETURN(Tensor values, MakeTensor<T>(replica.device(), own));
  PARDEV_ASSIGN_OR_RETURN(values, replica.AllGather(values));
  return ToVector<T>(values);
}

struct Donor {
  int rank;  // A process's first.
  Progress progress;
};

// Unset if no process has kept a state.
absl::StatusOr<std::optional<Donor>> FindDonor(Replica& replica,
                                               const KeptState& kept) {
  if (kept.progress.step < 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("the step is negative: ", kept.progress.step));
  }
  PARDEV_ASSIGN_OR_RETURN(
      const std::vector<int64_t> steps,
      GatherValues<int64_t>(
          replica, {kept.variables.empty() ? -1 : kept.progress.step}));
  const auto highest = std::ranges::max_element(steps);
  if (*highest < 0) return std::nullopt;
  Donor donor = {static_cast<int>(highest - steps.begin())};
  const std::string own =
      replica.rank() == donor.rank ? ProgressToText(kept.progress) : "";
  PARDEV_ASSIGN_OR_RETURN(
      const std::vector<uint8_t> text,
      GatherValues<uint8_t>(replica, {own.begin(), own.end()}));
  PARDEV_ASSIGN_OR_RETURN(donor.progress,
                          ProgressFromText({text.begin(), text.end()}));
  return donor;
}

// One variable at a time: `variables` are of no use until all have come.
absl::Status Transfer(Replica& replica, int donor, const Tensors& kept,
                      const Tensors& variables) {
  if (replica.rank() == donor && kept.size() != variables.size()) {
    return absl::InvalidArgumentError(
        absl::StrCat("the state has ", variables.size(),
                     " variables, but the one kept has ", kept.size()));
  }
  for (size_t i = 0; i < variables.size(); ++i) {
    PARDEV_ASSIGN_OR_RETURN(const Tensor target, replica.Local(variables[i]));
    Tensor source = target;
    if (replica.rank() == donor) {
      const ParallelTensor* const old = ParallelTensor::From(kept[i]);
      source = old != nullptr ? old->replicas()[0] : kept[i];
    }
    PARDEV_ASSIGN_OR_RETURN(Tensor value,
                            internal::ReadVariable(*source->device(), source));
    PARDEV_ASSIGN_OR_RETURN(value, replica.device().CopyIn(value));
    PARDEV_ASSIGN_OR_RETURN(value, replica.Broadcast(value, donor));
    PARDEV_RETURN_IF_ERROR(
        internal::AssignVariables(replica.device(), {target}, {value}));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ShareState(ParallelDevice& device, const TrainingState& state,
                        KeptState& kept, StartTraining start) {
  Tensors variables;
  for (const auto& [name, variable] : state.variables)
    variables.push_back(variable);
  const auto* const optimizer = dynamic_cast<FusedOptimizer*>(state.optimizer);
  if (optimizer != nullptr) {
    for (const Tensor& variable : optimizer->ReplicatedState())
      variables.push_back(variable);
  }
  const bool is_whole = device.backend() != BackendKind::kNccl &&
                        (optimizer == nullptr || !optimizer->options().sharded);

  std::optional<Progress> progress;
  PARDEV_RETURN_IF_ERROR(device.Run([&](Replica& replica) -> absl::Status {
    PARDEV_RETURN_IF_ERROR(internal::CheckVariables(variables));
    if (optimizer != state.optimizer) {
      return absl::InvalidArgumentError(
          "the optimizer is not one of pardev's; list its state as variables");
    }
    PARDEV_ASSIGN_OR_RETURN(const std::optional<Donor> donor,
                            FindDonor(replica, kept));
    if (!donor) return absl::OkStatus();
    if (replica.local_rank() == 0) progress = donor->progress;
    return is_whole ? Transfer(replica, donor->rank, kept.variables, variables)
                    : absl::OkStatus();
  }));
  if (!progress || !is_whole) {
    PARDEV_ASSIGN_OR_RETURN(progress, start(progress));
  }
  kept = {*std::move(progress), std::move(variables)};
  return absl::OkStatus();
}

absl::Status ShareState(ParallelDevice& device, const TrainingState& state,
                        KeptState& kept) {
  return ShareState(
      device, state, kept,
      [](const std::optional<Progress>& lost) -> absl::StatusOr<Progress> {
        if (!lost) return Progress();
        return absl::DataLossError(
            "a sharded optimizer's state, or one on NCCL, does not survive a "
            "process; give ShareState a function that restores a checkpoint");
      });
}

}  // namespace pardev
