#include "tools/train/flags.h"

#include <algorithm>
#include <cstdint>
#include <iostream>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/collectives/process_group.h"
#include "pardev/device_thread/cpus.h"
#include "pardev/device_thread/device_thread.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/gpu.h"

namespace train {
namespace {

// Every device also sums and applies the gradients, which costs the same
// whatever its share of the batch, so smaller shares gain little.
constexpr int kMinExamplesPerDevice = 32;

// As in PyTorch.
constexpr double kAdamLearningRate = 0.001;
constexpr double kAdamWDecay = 0.01;

constexpr double kNoLimit = std::numeric_limits<double>::infinity();

// CLI11's own conversion reads "010" as octal and saturates on overflow.
template <typename T>
CLI::Validator Integer(T least) {
  return {[least](std::string& text) -> std::string {
            T value = 0;
            if (!absl::SimpleAtoi(text, &value) || value < least) {
              return absl::StrCat("\"", text, "\" is not an integer from ",
                                  least, " to ", std::numeric_limits<T>::max());
            }
            text = absl::StrCat(value);
            return "";
          },
          ""};
}

// Unlike CLI::Range, refuses NaN.
CLI::Validator Below(double limit) {
  return {[limit](const std::string& text) -> std::string {
            double value = 0;
            if (absl::SimpleAtod(text, &value) && value >= 0 && value < limit) {
              return "";
            }
            return absl::StrCat("\"", text, "\" is not a number in [0, ", limit,
                                ")");
          },
          ""};
}

// An empty name, as from an unset variable, must not pass for no flag.
CLI::Validator FileName() {
  return {[](const std::string& text) -> std::string {
            return text.empty() ? "the file's name is empty" : "";
          },
          ""};
}

void AddBackendFlag(CLI::App& app, Flags& flags) {
  using enum pardev::BackendKind;
  std::map<std::string, pardev::BackendKind> kinds;
  for (const pardev::BackendKind kind : {kSharedMemory, kCuda, kNccl, kMpi}) {
    kinds.emplace(pardev::BackendName(kind), kind);
  }
  app.add_option_function<std::string>(
         "--backend",
         [&flags, kinds](const std::string& name) {
           flags.backend = kinds.at(name);
         },
         "What moves the data. Default: the best for the devices")
      ->check(CLI::IsMember(kinds));
}

void AddDataFlags(CLI::App& app, Flags& flags) {
  app.option_defaults()->group("Data");
  app.add_option("--data", flags.data.path,
                 "A folder of IDX files named as MNIST's, or a safetensors "
                 "file with train_x, train_y, test_x and test_y. Any file or "
                 "folder may be a URL, such as s3://... or gs://...");
  app.add_flag("--mmap", flags.data.mmap,
               "Map a local safetensors file, so that processes share it");
  app.add_option_function<std::string>(
         "--scaling",
         [&flags](const std::string& name) {
           flags.data.scales = name != "none";
         },
         "Center the inputs and scale them by their range, or leave them")
      ->transform(CLI::IsMember({"range", "none"}, CLI::ignore_case))
      ->default_str("range");
  app.add_option("--batch", flags.batch, "Examples per batch, over all devices")
      ->transform(Integer(1));
  app.add_option("--accumulate", flags.accumulate, "Batches per step")
      ->transform(Integer(1));
  app.add_option("--epochs", flags.epochs,
                 "Passes over the training set, in all")
      ->transform(Integer(1));
  app.add_option("--seed", flags.seed,
                 "Picks the weights, the shuffles and the dropout")
      ->transform(Integer<int64_t>(0));
}

void AddOptimizerFlags(CLI::App& app, Flags& flags) {
  app.option_defaults()->group("Optimizer");
  app.add_option("--optimizer", flags.optimizer, "The update rule")
      ->transform(CLI::IsMember({"sgd", "adam", "adamw"}, CLI::ignore_case));
  app.add_option("--lr", flags.learning_rate,
                 absl::StrCat("Learning rate; ", kAdamLearningRate,
                              " for adam and adamw"))
      ->check(Below(kNoLimit));
  app.add_option("--momentum", flags.momentum, "Momentum, or Adam's beta1")
      ->check(Below(1));
  app.add_option("--weight-decay", flags.weight_decay,
                 absl::StrCat("Weight decay; ", kAdamWDecay, " for adamw"))
      ->check(Below(kNoLimit));
  app.add_option("--clip", flags.clip,
                 "The largest norm of a step's gradient; 0 for no limit")
      ->check(Below(kNoLimit));
  app.add_option("--schedule", flags.schedule,
                 "How the learning rate falls to 0 by the last epoch's end")
      ->transform(
          CLI::IsMember({"constant", "linear", "cosine"}, CLI::ignore_case));
  app.add_option("--warmup", flags.warmup,
                 "Steps over which the learning rate first rises")
      ->transform(Integer(0));
}

void AddCheckpointFlags(CLI::App& app, Flags& flags) {
  app.option_defaults()->group("Checkpoints");
  CLI::Option* checkpoint =
      app.add_option(
             "--checkpoint", flags.checkpoint,
             "A file to save after each epoch, and on SIGINT or SIGTERM")
          ->check(FileName());
  CLI::Option* resume =
      app.add_flag("--resume", flags.resume,
                   "Continue from the checkpoint, if it exists yet")
          ->needs(checkpoint);
  app.add_flag("--overwrite", flags.overwrite,
               "Start again even if the checkpoint exists")
      ->needs(checkpoint)
      ->excludes(resume);
  app.add_option("--weights", flags.weights,
                 "A safetensors file with the initial weights")
      ->check(FileName());
  app.add_option("--predict", flags.predict,
                 "Do not train, but print each of these examples' class and "
                 "probabilities, by the model in --checkpoint or --weights")
      ->check(FileName())
      ->excludes("--overwrite");
}

absl::StatusOr<std::vector<std::string>> ParseDevices(const std::string& text) {
  std::vector<std::string> names;
  for (const absl::string_view name : absl::StrSplit(text, ',')) {
    if (names.emplace_back(absl::StripAsciiWhitespace(name)).empty()) {
      return absl::InvalidArgumentError(
          absl::StrCat("--devices: \"", text, "\" has an empty name"));
    }
  }
  return names;
}

absl::StatusOr<std::vector<int64_t>> ParseWidths(const std::string& text) {
  std::vector<int64_t> widths;
  for (const absl::string_view item : absl::StrSplit(text, ',')) {
    int width = 0;
    if (!absl::SimpleAtoi(item, &width) || width < 1) {
      return absl::InvalidArgumentError(
          absl::StrCat("--hidden: \"", item, "\" is not an integer from 1 to ",
                       std::numeric_limits<int>::max(), "; see --help"));
    }
    widths.push_back(width);
  }
  return widths;
}

}  // namespace

std::vector<std::string> DefaultDevices(int batch, int processes) {
  const int gpus = pardev::GpuCount();
  if (processes > 1) {
    if (gpus == 0) return {"cpu:0"};
    return {absl::StrCat("gpu:", pardev::ProcessGroup::IndexOnHost() % gpus)};
  }
  std::vector<std::string> devices(
      std::clamp(batch / kMinExamplesPerDevice, 1,
                 gpus > 0 ? gpus : pardev::UsableCoreCount()));
  int index = 0;
  for (std::string& device : devices) {
    device = absl::StrCat(gpus > 0 ? "gpu:" : "cpu:", index++);
  }
  return devices;
}

absl::StatusOr<std::optional<Flags>> ParseFlags(int argc,
                                                const char* const* argv) {
  Flags flags = {.timeout = absl::ToDoubleSeconds(pardev::kDefaultTimeout)};
  std::string devices;
  std::string hidden = "256";
  CLI::App app("Trains a classifier with dense layers on several devices.",
               "pardev_train");
  app.option_defaults()->always_capture_default()->take_last();
  app.add_flag("--json", flags.json,
               "Print one JSON object per epoch, or per prediction");

  app.option_defaults()->group("Devices");
  app.add_option(
      "--devices", devices,
      absl::StrCat(
          "Such as gpu:0,gpu:1 or cpu:0,cpu:1. Default: the GPUs, or "
          "without any a CPU per core; at most one per ",
          kMinExamplesPerDevice,
          " examples of a batch, and under a launcher one per process"));
  AddBackendFlag(app, flags);
  app.add_flag("--alone", flags.alone,
               "Ignore the launcher, and run as one process");
  app.add_flag("--sharded", flags.sharded,
               "Split the optimizer's state over the devices");
  app.add_flag("--deterministic", flags.deterministic,
               "Sum in rank order, however the devices lie over processes");
  app.add_option("--timeout", flags.timeout, "Seconds to wait for a device")
      ->check(Below(kNoLimit));

  app.option_defaults()->group("Model");
  app.add_option("--hidden", hidden,
                 "Units in each hidden layer, such as 512,256");
  app.add_option("--dropout", flags.dropout, "The share of units to drop")
      ->check(Below(1));
  app.add_flag("--batch-norm", flags.batch_norm,
               "Normalize each hidden layer over the whole batch");

  AddDataFlags(app, flags);
  AddOptimizerFlags(app, flags);
  AddCheckpointFlags(app, flags);
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    std::cout << app.help();
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    return absl::InvalidArgumentError(
        absl::StrCat(error.what(), "; see --help"));
  }

  if (flags.timeout == 0) {
    return absl::InvalidArgumentError("--timeout must be positive");
  }
  if (!flags.predict.empty() && flags.checkpoint.empty() &&
      flags.weights.empty()) {
    return absl::InvalidArgumentError(
        "--predict needs a model: add --checkpoint or --weights");
  }
  if (flags.batch_norm && flags.batch == 1) {
    return absl::InvalidArgumentError(
        "--batch-norm needs a --batch of 2 or more");
  }
  if (flags.optimizer != "sgd" && app.count("--lr") == 0) {
    flags.learning_rate = kAdamLearningRate;
  }
  if (flags.optimizer == "adamw" && app.count("--weight-decay") == 0) {
    flags.weight_decay = kAdamWDecay;
  }
  PARDEV_ASSIGN_OR_RETURN(flags.hidden, ParseWidths(hidden));
  if (app.count("--devices") > 0) {
    PARDEV_ASSIGN_OR_RETURN(flags.devices, ParseDevices(devices));
  }
  return flags;
}

}  // namespace train
