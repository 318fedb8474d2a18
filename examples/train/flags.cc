#include "flags.h"

#include <algorithm>
#include <iostream>
#include <limits>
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
#include "pardev/device_thread/cpus.h"
#include "pardev/hosts/eager/gpu.h"

namespace train {
namespace {

// Every device also sums and applies the gradients, which costs the same
// whatever its share of the batch, so smaller shares gain little.
constexpr int kMinExamplesPerDevice = 32;

std::vector<std::string> DefaultDevices(int batch) {
  const int gpus = pardev::GpuCount();
  std::vector<std::string> devices(
      std::clamp(batch / kMinExamplesPerDevice, 1,
                 gpus > 0 ? gpus : pardev::UsableCoreCount()));
  int index = 0;
  for (std::string& device : devices) {
    device = absl::StrCat(gpus > 0 ? "gpu:" : "cpu:", index++);
  }
  return devices;
}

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

}  // namespace

absl::StatusOr<std::optional<Flags>> ParseFlags(int argc,
                                                const char* const* argv) {
  Flags flags;
  std::string devices;
  CLI::App app("Trains a classifier with one hidden layer on several devices.",
               "pardev_train");
  app.option_defaults()->always_capture_default()->take_last();
  const CLI::Option* devices_option = app.add_option(
      "--devices", devices,
      absl::StrCat("Such as gpu:0,gpu:1 or cpu:0,cpu:1. Default: the GPUs, or "
                   "without any a CPU per core; at most one per ",
                   kMinExamplesPerDevice, " examples of a batch"));
  app.add_option("--data", flags.data,
                 "A folder with the four IDX files of Fashion-MNIST or MNIST");
  app.add_option("--hidden", flags.hidden, "Units in the hidden layer")
      ->transform(Integer(1));
  app.add_option("--batch", flags.batch, "Examples per step, over all devices")
      ->transform(Integer(1));
  app.add_option("--lr", flags.learning_rate, "Learning rate")
      ->check(Below(std::numeric_limits<double>::infinity()));
  app.add_option("--momentum", flags.momentum, "Momentum")->check(Below(1));
  app.add_option("--epochs", flags.epochs, "Passes over the training set")
      ->transform(Integer(1));
  app.add_option("--seed", flags.seed, "Picks the weights and the shuffles")
      ->transform(Integer<int64_t>(0));
  app.add_flag("--json", flags.json, "Print one JSON object per epoch");
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    std::cout << app.help();
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    return absl::InvalidArgumentError(
        absl::StrCat(error.what(), "; see --help"));
  }

  if (devices_option->empty()) {
    flags.devices = DefaultDevices(flags.batch);
    return flags;
  }
  for (absl::string_view name : absl::StrSplit(devices, ',')) {
    flags.devices.emplace_back(absl::StripAsciiWhitespace(name));
    if (flags.devices.back().empty()) {
      return absl::InvalidArgumentError(
          absl::StrCat("--devices: \"", devices, "\" has an empty name"));
    }
  }
  return flags;
}

}  // namespace train
