#include "pardev/training/checkpoint.h"

#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "device_thread/errors.h"
#include "io/input_file.h"
#include "io/posix/file.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/device_thread.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/io/file_system.h"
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
#include "training/formats/safetensors_reader.h"
#include "training/formats/snapshot.h"
#include "training/op_names.h"
#include "training/variables.h"

namespace pardev {
namespace {

using internal::CheckpointMetadata;
using internal::Excerpt;
using internal::kOptimizerPrefix;
using internal::NamingFile;
using internal::Snapshot;
using internal::StoredCheckpoint;
using Named = std::map<std::string, Tensor>;
using Path = std::filesystem::path;

constexpr int kWriterNiceness = 10;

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

// Only the first process's has tensors.
absl::StatusOr<Snapshot> TakeSnapshot(ParallelDevice& device,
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
  Snapshot snapshot;
  PARDEV_RETURN_IF_ERROR(Together(device, [&]() -> absl::Status {
    Safetensors contents = {std::move(tensors)};
    PARDEV_ASSIGN_OR_RETURN(contents.metadata,
                            internal::EncodeMetadata(metadata));
    PARDEV_ASSIGN_OR_RETURN(snapshot, Snapshot::Take(contents));
    return absl::OkStatus();
  }));
  return snapshot;
}

absl::StatusOr<std::string> WriteCheckpoint(const Path& file,
                                            Snapshot& snapshot,
                                            const WriteOptions& options) {
  return NamingFile(file, [&] {
    internal::AddChecksum(snapshot);
    // Frees the variables' memory as soon as it has been written.
    return std::exchange(snapshot, {}).Write(file, options);
  });
}

// Empty without a file. A local one has a version even if it cannot be opened.
absl::StatusOr<std::string> VersionOf(const Path& file, const IoOptions& io) {
  PARDEV_RETURN_IF_ERROR(io.Check());
  const auto opened = internal::InputFile::Open(file, io);
  if (opened.ok()) return opened->reader().info().version;
  if (absl::IsNotFound(opened.status())) return "";
  if (!absl::StrContains(file.native(), "://")) {
    struct stat info = {};
    if (stat(file.c_str(), &info) == 0) return internal::VersionOf(info);
    if (errno == ENOENT || errno == ENOTDIR) return "";
  }
  return opened.status();
}

template <typename... Parts>
absl::Status Misfit(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat("does not fit: ", parts...));
}

// Turns a file into values for a target, on this process's first device. It
// involves no other process, and changes no variable.
class Loader {
 public:
  Loader(ParallelDevice& device, StoredCheckpoint& file, const Target& target)
      : device_(*device.replica_devices()[0]), file_(file), target_(target) {}

  // In the order of the variables' names.
  absl::StatusOr<Tensors> Values(bool convert,
                                 absl::Span<const std::string> ignored) const {
    Tensors values;
    for (const auto& [name, variable] : target_.variables) {
      PARDEV_ASSIGN_OR_RETURN(values.emplace_back(),
                              ValueFor(name, variable, convert));
    }
    for (const auto& [name, entry] : file_.header.entries) {
      if (!target_.variables.contains(name) &&
          !name.starts_with(kOptimizerPrefix) &&
          std::ranges::find(ignored, name) == ignored.end()) {
        return Misfit("it has ", Excerpt(name), ", which the model lacks");
      }
    }
    return values;
  }

  absl::StatusOr<OptimizerState> State(
      const CheckpointMetadata& metadata) const {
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
    for (const auto& [name, entry] : file_.header.entries) {
      absl::string_view rest = name;
      if (!absl::ConsumePrefix(&rest, kOptimizerPrefix)) continue;
      const size_t dot = rest.find('.');
      const auto slots = slots_of.find(rest.substr(dot + 1));
      if (dot == absl::string_view::npos || slots == slots_of.end()) {
        return Misfit("it has ", Excerpt(name), ", which the optimizer lacks");
      }
      PARDEV_RETURN_IF_ERROR(entry.Spec(name).status());
      (*slots->second)[std::string(rest.substr(0, dot))] =
          file_.tensors.at(name);
    }
    const absl::Status fit = target_.optimizer->CheckState(state);
    if (!fit.ok()) return internal::WithContext(fit, "does not fit");
    return state;
  }

 private:
  absl::StatusOr<Tensor> ValueFor(const std::string& name,
                                  const Tensor& variable, bool convert) const {
    const auto entry = file_.header.entries.find(name);
    if (entry == file_.header.entries.end())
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
    // Once it has been converted, it is freed.
    Tensor value = std::move(file_.tensors.at(name));
    if (stored == wanted) return value;
    return device_.ExecuteOne(
        {internal::op_names::kCast, {{"dtype", wanted.dtype}}}, {value});
  }

  Device& device_;
  StoredCheckpoint& file_;
  const Target& target_;
};

struct Loaded {
  Tensors values;
  OptimizerState state;
};

using LoadFunction = absl::FunctionRef<absl::StatusOr<Loaded>(
    const std::optional<CheckpointMetadata>&, const Loader&)>;

// Gives every process what the first reads of the file. `version` is set there.
absl::StatusOr<StoredCheckpoint> Fetch(ParallelDevice& device, const Path& path,
                                       const TrainingState& state,
                                       const IoOptions& io,
                                       std::string& version) {
  const auto wanted = [&](const std::string& name) {
    return state.variables.contains(name) ||
           (state.optimizer != nullptr && name.starts_with(kOptimizerPrefix));
  };
  const auto read = [&]() -> absl::StatusOr<StoredCheckpoint> {
    if (device.first_rank() != 0) return StoredCheckpoint();
    PARDEV_ASSIGN_OR_RETURN(internal::SafetensorsReader reader,
                            internal::SafetensorsReader::Open(path, io));
    version = reader.version();
    absl::StatusOr<StoredCheckpoint> file =
        internal::ReadCheckpoint(reader, *device.replica_devices()[0], wanted);
    if (!file.ok()) reader.DropCache();
    return file;
  };
  absl::StatusOr<StoredCheckpoint> file = internal::CatchExceptions(read);
  PARDEV_RETURN_IF_ERROR(
      internal::ShareExistence(device, path, !absl::IsNotFound(file.status()))
          .status());
  PARDEV_RETURN_IF_ERROR(ShareStatus(device, file.status()));
  PARDEV_RETURN_IF_ERROR(internal::ShareCheckpoint(device, *file));
  return file;
}

// Has every process `load` the file, and changes the variables if all could.
// Gives the first process the file's version.
absl::StatusOr<std::string> RestoreWith(ParallelDevice& device,
                                        const Path& path,
                                        const TrainingState& state,
                                        const IoOptions& io,
                                        LoadFunction load) {
  Target target = {state.variables};
  Loaded loaded;
  std::string version;
  PARDEV_ASSIGN_OR_RETURN(StoredCheckpoint file,
                          Fetch(device, path, state, io, version));
  PARDEV_RETURN_IF_ERROR(Together(device, [&]() -> absl::Status {
    PARDEV_RETURN_IF_ERROR(CheckState(device, state.optimizer, target));
    PARDEV_ASSIGN_OR_RETURN(const std::optional<CheckpointMetadata> metadata,
                            internal::DecodeMetadata(file.header.metadata));
    PARDEV_ASSIGN_OR_RETURN(loaded,
                            load(metadata, Loader(device, file, target)));
    return absl::OkStatus();
  }));
  Tensors handles;
  for (const auto& [name, handle] : state.variables) handles.push_back(handle);
  PARDEV_RETURN_IF_ERROR(
      target.optimizer == nullptr
          ? internal::AssignVariables(device, handles, loaded.values)
          : target.optimizer->ImportState(device, loaded.state, handles,
                                          loaded.values));
  return version;
}

}  // namespace

CheckpointFile::CheckpointFile(Path file) : file_(std::move(file)) {}

CheckpointFile::~CheckpointFile() { JoinWriter().IgnoreError(); }

absl::Status CheckpointFile::JoinWriter() {
  return writer_ == nullptr ? absl::OkStatus()
                            : writer_->Join(absl::InfiniteDuration());
}

absl::Status CheckpointFile::Wait(ParallelDevice& device) {
  return ShareStatus(device, JoinWriter());
}

absl::StatusOr<bool> CheckpointFile::Exists(ParallelDevice& device,
                                            const IoOptions& io) {
  PARDEV_RETURN_IF_ERROR(Wait(device));
  return NamingFile(file_, [&]() -> absl::StatusOr<bool> {
    PARDEV_RETURN_IF_ERROR(Together(device, [&]() -> absl::Status {
      if (device.first_rank() != 0) return absl::OkStatus();
      PARDEV_ASSIGN_OR_RETURN(version_, VersionOf(file_, io));
      return absl::OkStatus();
    }));
    return internal::ShareExistence(device, file_, !version_.empty());
  });
}

absl::StatusOr<Progress> CheckpointFile::Restore(
    ParallelDevice& device, const TrainingState& state,
    const std::function<absl::Status(const Progress&)>& check,
    const IoOptions& io) {
  PARDEV_RETURN_IF_ERROR(Wait(device));
  Progress progress;
  const auto load = [&](const std::optional<CheckpointMetadata>& metadata,
                        const Loader& loader) -> absl::StatusOr<Loaded> {
    if (!metadata.has_value()) {
      return absl::InvalidArgumentError(
          "not a checkpoint: it has no format version, step or data position, "
          "so it can only be loaded as weights");
    }
    progress = metadata->progress;
    if (check) PARDEV_RETURN_IF_ERROR(check(progress));
    Loaded loaded;
    PARDEV_ASSIGN_OR_RETURN(loaded.values,
                            loader.Values(/*convert=*/false, {}));
    if (state.optimizer != nullptr) {
      PARDEV_ASSIGN_OR_RETURN(loaded.state, loader.State(*metadata));
    }
    return loaded;
  };
  PARDEV_ASSIGN_OR_RETURN(
      version_,
      NamingFile(
          file_, [&] { return RestoreWith(device, file_, state, io, load); }));
  return progress;
}

absl::Status CheckpointFile::StartSave(ParallelDevice& device,
                                       const TrainingState& state,
                                       const Progress& progress,
                                       std::function<absl::Status()> on_saved,
                                       const IoOptions& io) {
  PARDEV_RETURN_IF_ERROR(Wait(device));
  return NamingFile(file_, [&]() -> absl::Status {
    PARDEV_ASSIGN_OR_RETURN(Snapshot snapshot,
                            TakeSnapshot(device, state, progress));
    auto write = [this, io, snapshot = std::move(snapshot),
                  on_saved = std::move(on_saved)](
                     const std::stop_token& /*stop*/) mutable -> absl::Status {
      // For this thread, and those that it starts: training comes first.
      setpriority(PRIO_PROCESS, gettid(), kWriterNiceness);
      PARDEV_ASSIGN_OR_RETURN(
          version_, WriteCheckpoint(file_, snapshot, {version_, io}));
      return on_saved ? on_saved() : absl::OkStatus();
    };
    return Together(device, [&]() -> absl::Status {
      if (device.first_rank() != 0) return absl::OkStatus();
      if (writer_ == nullptr) {
        PARDEV_ASSIGN_OR_RETURN(writer_,
                                DeviceThread::Create({.name = "pardev:save"}));
      }
      return writer_->StartExecute(std::move(write));
    });
  });
}

absl::Status SaveCheckpoint(ParallelDevice& device, const Path& file,
                            const TrainingState& state,
                            const Progress& progress) {
  PARDEV_ASSIGN_OR_RETURN(
      Snapshot snapshot,
      NamingFile(file, [&] { return TakeSnapshot(device, state, progress); }));
  // Outside an execution, whose timeout is not meant for a disk.
  return ShareStatus(device, device.first_rank() == 0
                                 ? WriteCheckpoint(file, snapshot, {}).status()
                                 : absl::OkStatus());
}

absl::StatusOr<Progress> RestoreCheckpoint(
    ParallelDevice& device, const Path& file, const TrainingState& state,
    const std::function<absl::Status(const Progress&)>& check) {
  return CheckpointFile(file).Restore(device, state, check);
}

absl::Status LoadWeights(ParallelDevice& device, const Path& file,
                         const Named& variables,
                         absl::Span<const std::string> ignored) {
  const auto load = [&](const std::optional<CheckpointMetadata>& /*metadata*/,
                        const Loader& loader) -> absl::StatusOr<Loaded> {
    PARDEV_ASSIGN_OR_RETURN(Tensors values,
                            loader.Values(/*convert=*/true, ignored));
    return Loaded{std::move(values)};
  };
  return NamingFile(file, [&] {
    return RestoreWith(device, file, {variables}, {}, load).status();
  });
}

absl::StatusOr<bool> CheckpointExists(ParallelDevice& device,
                                      const Path& file) {
  return CheckpointFile(file).Exists(device);
}

absl::Status CheckCheckpointWritable(ParallelDevice& device, const Path& file) {
  const auto probe = [&]() -> absl::Status {
    if (device.first_rank() != 0) return absl::OkStatus();
    PARDEV_ASSIGN_OR_RETURN(FileSystem* const system, FileSystemFor(file));
    return system->CheckWritable(file, {});
  };
  // The first process's name for the file, which is the one that counts.
  return Together(device, [&] { return NamingFile(file, probe); });
}

}  // namespace pardev
