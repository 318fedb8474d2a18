#include "pardev/training/checkpoint.h"

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "absl/types/span.h"
#include "device_thread/errors.h"
#include "io/atomic_file.h"
#include "io/file.h"
#include "parallel_device/host_bytes.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/parallel_tensor.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/fused_optimizer.h"
#include "pardev/training/processes.h"
#include "pardev/training/safetensors.h"
#include "training/formats/checkpoint_format.h"
#include "training/formats/checkpoint_transport.h"
#include "training/formats/safetensors_header.h"
#include "training/op_names.h"
#include "training/variables.h"

namespace pardev {
namespace {

using internal::CheckpointMetadata;
using internal::DecodedCheckpoint;
using internal::Excerpt;
using internal::kOptimizerPrefix;
using internal::NamingFile;
using Named = std::map<std::string, Tensor>;
using Path = std::filesystem::path;

// Does `work` in this process, and gives all processes any failure.
absl::Status Together(ParallelDevice& device,
                      absl::FunctionRef<absl::Status()> work) {
  return ShareStatus(device, internal::CatchExceptions(work));
}

const char* KindName(const FusedOptimizer& optimizer) {
  switch (optimizer.options().kind) {
    case OptimizerKind::kSgd:
      return "sgd";
    case OptimizerKind::kAdam:
      return "adam";
    default:
      return "adamw";
  }
}

// A TrainingState that has been checked.
struct Target {
  const Named& variables;
  FusedOptimizer* optimizer = nullptr;
  std::vector<std::string> trained;  // The names of the optimizer's variables.
};

absl::Status CheckState(const ParallelDevice& device, Optimizer* optimizer,
                        Target& target) {
  std::unordered_map<Tensor, std::string> names;
  for (const auto& [name, variable] : target.variables) {
    if (variable == nullptr || variable->dtype() != DType::kResource ||
        variable->device().get() != &device) {
      return absl::InvalidArgumentError(
          absl::StrCat(Excerpt(name), " is not a variable of ", device.name()));
    }
    if (name.starts_with(kOptimizerPrefix)) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the name ", Excerpt(name), " is kept for the optimizer"));
    }
    if (const auto [other, added] = names.emplace(variable, name); !added) {
      return absl::InvalidArgumentError(absl::StrCat(
          Excerpt(other->second), " and ", Excerpt(name), " are one variable"));
    }
  }
  if (optimizer == nullptr) return absl::OkStatus();
  target.optimizer = dynamic_cast<FusedOptimizer*>(optimizer);
  if (target.optimizer == nullptr) {
    return absl::InvalidArgumentError(
        "the optimizer is not one of pardev's; list its state as variables");
  }
  for (const Tensor& variable : optimizer->variables()) {
    const auto name = names.find(variable);
    if (name == names.end()) {
      return absl::InvalidArgumentError(
          absl::StrCat("the optimizer's variable ", target.trained.size(),
                       " has no name in the state"));
    }
    target.trained.push_back(name->second);
  }
  return absl::OkStatus();
}

// Gives the first process the tensors of the file, and the optimizer's counts.
absl::StatusOr<Named> Collect(ParallelDevice& device, const Target& target,
                              CheckpointMetadata& metadata) {
  Named tensors;
  PARDEV_RETURN_IF_ERROR(device.Run([&](Replica& replica) -> absl::Status {
    OptimizerState state;
    if (target.optimizer != nullptr) {
      PARDEV_ASSIGN_OR_RETURN(state, target.optimizer->ExportState(replica));
    }
    if (replica.rank() != 0) return absl::OkStatus();
    for (const auto& [name, variable] : target.variables) {
      PARDEV_ASSIGN_OR_RETURN(
          tensors[name],
          replica.ExecuteOne({internal::op_names::kReadVariableOp},
                             {variable}));
    }
    for (size_t i = 0; i < state.slots.size(); ++i) {
      for (const auto& [slot, value] : state.slots[i]) {
        tensors[absl::StrCat(kOptimizerPrefix, slot, ".", target.trained[i])] =
            value;
      }
    }
    metadata.optimizer_steps = state.steps;
    metadata.skipped_steps = state.skipped_steps;
    return absl::OkStatus();
  }));
  return tensors;
}

absl::StatusOr<Safetensors> Snapshot(ParallelDevice& device,
                                     const TrainingState& state,
                                     const Progress& progress) {
  Target target = {state.variables};
  PARDEV_RETURN_IF_ERROR(Together(
      device, [&] { return CheckState(device, state.optimizer, target); }));
  CheckpointMetadata metadata = {.progress = progress};
  if (target.optimizer != nullptr) {
    metadata.optimizer = KindName(*target.optimizer);
  }
  PARDEV_ASSIGN_OR_RETURN(Named tensors, Collect(device, target, metadata));
  Safetensors contents;
  PARDEV_RETURN_IF_ERROR(Together(device, [&]() -> absl::Status {
    PARDEV_ASSIGN_OR_RETURN(
        contents, internal::EncodeCheckpoint(std::move(tensors), metadata));
    return absl::OkStatus();
  }));
  return contents;
}

template <typename... Parts>
absl::Status Misfit(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat("does not fit: ", parts...));
}

// Turns a file into values for a target, on this process's first device. It
// involves no other process, and changes no variable.
class Loader {
 public:
  Loader(ParallelDevice& device, const DecodedCheckpoint& file,
         const Target& target)
      : device_(*device.replica_devices()[0]), file_(file), target_(target) {}

  // In the order of the variables' names.
  absl::StatusOr<Tensors> Values(bool convert,
                                 absl::Span<const std::string> ignored) const {
    Tensors values;
    for (const auto& [name, variable] : target_.variables) {
      PARDEV_ASSIGN_OR_RETURN(values.emplace_back(),
                              ValueFor(name, variable, convert));
    }
    for (const auto& [name, entry] : file_.entries) {
      if (!target_.variables.contains(name) &&
          !name.starts_with(kOptimizerPrefix) &&
          std::ranges::find(ignored, name) == ignored.end()) {
        return Misfit("it has ", Excerpt(name), ", which the model lacks");
      }
    }
    return values;
  }

  absl::StatusOr<OptimizerState> State() const {
    const CheckpointMetadata& metadata = *file_.metadata;
    if (metadata.optimizer != KindName(*target_.optimizer)) {
      return Misfit(
          "its optimizer is ",
          metadata.optimizer.empty() ? "none" : Excerpt(metadata.optimizer),
          ", not ", Excerpt(KindName(*target_.optimizer)));
    }
    OptimizerState state = {metadata.optimizer_steps, metadata.skipped_steps};
    state.slots.resize(target_.trained.size());
    std::map<absl::string_view, Named*> slots_of;
    for (size_t i = 0; i < state.slots.size(); ++i) {
      slots_of[target_.trained[i]] = &state.slots[i];
    }
    for (const auto& [name, entry] : file_.entries) {
      absl::string_view rest = name;
      if (!absl::ConsumePrefix(&rest, kOptimizerPrefix)) continue;
      const size_t dot = rest.find('.');
      const auto slots = slots_of.find(rest.substr(dot + 1));
      if (dot == absl::string_view::npos || slots == slots_of.end()) {
        return Misfit("it has ", Excerpt(name), ", which the optimizer lacks");
      }
      PARDEV_ASSIGN_OR_RETURN(const TensorSpec spec, entry.Spec(name));
      PARDEV_ASSIGN_OR_RETURN(
          (*slots->second)[std::string(rest.substr(0, dot))],
          device_.CopyFromHost(spec, file_.BytesOf(entry)));
    }
    const absl::Status fit = target_.optimizer->CheckState(state);
    if (!fit.ok()) return internal::WithContext(fit, "does not fit");
    return state;
  }

 private:
  absl::StatusOr<Tensor> ValueFor(const std::string& name,
                                  const Tensor& variable, bool convert) const {
    const auto entry = file_.entries.find(name);
    if (entry == file_.entries.end())
      return Misfit("it has no ", Excerpt(name));
    PARDEV_ASSIGN_OR_RETURN(const TensorSpec stored, entry->second.Spec(name));
    PARDEV_ASSIGN_OR_RETURN(
        const Tensor present,
        device_.ExecuteOne({internal::op_names::kReadVariableOp},
                           {ParallelTensor::From(variable)->replicas()[0]}));
    PARDEV_ASSIGN_OR_RETURN(const TensorSpec wanted, present->spec());
    const bool convertible = convert && stored.shape == wanted.shape &&
                             IsFloat(stored.dtype) && IsFloat(wanted.dtype);
    if (stored != wanted && !convertible) {
      return Misfit(Excerpt(name), " is ", stored.ToString(),
                    " in the file, but ", wanted.ToString(), " in the model");
    }
    PARDEV_ASSIGN_OR_RETURN(
        Tensor value,
        device_.CopyFromHost(stored, file_.BytesOf(entry->second)));
    if (stored == wanted) return value;
    return device_.ExecuteOne(
        {internal::op_names::kCast, {{"dtype", wanted.dtype}}}, {value});
  }

  Device& device_;
  const DecodedCheckpoint& file_;
  const Target& target_;
};

struct Loaded {
  Tensors values;
  OptimizerState state;
};

// Has every process `load` the file, and changes the variables if all could.
absl::Status Restore(ParallelDevice& device, const Path& path,
                     const Named& variables, Optimizer* optimizer,
                     absl::FunctionRef<absl::StatusOr<Loaded>(
                         const DecodedCheckpoint&, const Loader&)>
                         load) {
  Target target = {variables};
  Loaded loaded;
  {
    PARDEV_ASSIGN_OR_RETURN(const internal::HostBytes whole,
                            internal::FetchSafetensors(device, path));
    PARDEV_RETURN_IF_ERROR(Together(device, [&]() -> absl::Status {
      PARDEV_RETURN_IF_ERROR(CheckState(device, optimizer, target));
      PARDEV_ASSIGN_OR_RETURN(const DecodedCheckpoint file,
                              internal::DecodeCheckpoint(whole.bytes()));
      PARDEV_ASSIGN_OR_RETURN(loaded, load(file, Loader(device, file, target)));
      return absl::OkStatus();
    }));
  }
  Tensors handles;
  for (const auto& [name, variable] : variables) handles.push_back(variable);
  if (target.optimizer == nullptr) {
    return internal::AssignVariables(device, handles, loaded.values);
  }
  return target.optimizer->ImportState(device, loaded.state, handles,
                                       loaded.values);
}

}  // namespace

absl::Status SaveCheckpoint(ParallelDevice& device, const Path& file,
                            const TrainingState& state,
                            const Progress& progress) {
  PARDEV_ASSIGN_OR_RETURN(
      const Safetensors contents,
      NamingFile(file, [&] { return Snapshot(device, state, progress); }));
  // Outside an execution, whose timeout is not meant for a disk.
  return ShareStatus(device, device.first_rank() == 0
                                 ? WriteSafetensors(file, contents)
                                 : absl::OkStatus());
}

absl::StatusOr<Progress> RestoreCheckpoint(
    ParallelDevice& device, const Path& file, const TrainingState& state,
    const std::function<absl::Status(const Progress&)>& check) {
  Progress progress;
  const auto load = [&](const DecodedCheckpoint& decoded,
                        const Loader& loader) -> absl::StatusOr<Loaded> {
    if (!decoded.metadata.has_value()) {
      return absl::InvalidArgumentError(
          "not a checkpoint: it has no format version, step or data position, "
          "so it can only be loaded as weights");
    }
    progress = decoded.metadata->progress;
    if (check) PARDEV_RETURN_IF_ERROR(check(progress));
    Loaded loaded;
    PARDEV_ASSIGN_OR_RETURN(loaded.values,
                            loader.Values(/*convert=*/false, {}));
    if (state.optimizer != nullptr) {
      PARDEV_ASSIGN_OR_RETURN(loaded.state, loader.State());
    }
    return loaded;
  };
  PARDEV_RETURN_IF_ERROR(NamingFile(file, [&] {
    return Restore(device, file, state.variables, state.optimizer, load);
  }));
  return progress;
}

absl::Status LoadWeights(ParallelDevice& device, const Path& file,
                         const Named& variables,
                         absl::Span<const std::string> ignored) {
  const auto load = [&](const DecodedCheckpoint& /*decoded*/,
                        const Loader& loader) -> absl::StatusOr<Loaded> {
    PARDEV_ASSIGN_OR_RETURN(Tensors values,
                            loader.Values(/*convert=*/true, ignored));
    return Loaded{std::move(values)};
  };
  return NamingFile(
      file, [&] { return Restore(device, file, variables, nullptr, load); });
}

absl::StatusOr<bool> CheckpointExists(ParallelDevice& device,
                                      const Path& file) {
  return NamingFile(file,
                    [&] { return internal::FirstProcessSees(device, file); });
}

absl::Status CheckCheckpointWritable(ParallelDevice& device, const Path& file) {
  const auto probe = [&]() -> absl::Status {
    if (device.first_rank() != 0) return absl::OkStatus();
    internal::AtomicFile dropped;
    PARDEV_RETURN_IF_ERROR(dropped.Open(file));
    return dropped.Append({std::byte{0}});
  };
  return NamingFile(file, [&] { return Together(device, probe); });
}

}  // namespace pardev
