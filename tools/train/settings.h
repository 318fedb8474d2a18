// Compares what decides a run's result with a checkpoint, and among processes.

#ifndef PARDEV_TOOLS_TRAIN_SETTINGS_H_
#define PARDEV_TOOLS_TRAIN_SETTINGS_H_

#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pardev/parallel_device/parallel_device.h"
#include "tools/train/dataset.h"
#include "tools/train/flags.h"

namespace train {

// Values by flag. Where and how fast a run goes is not among them.
using Settings = std::map<std::string, std::string>;

// `data` has fingerprints.
Settings SettingsOf(const Flags& flags, const Dataset& data);

// Describes each setting that has changed since `saved`. INVALID_ARGUMENT if
// the checkpoint's weights or its place in the data depend on one.
absl::StatusOr<std::vector<std::string>> ChangesSince(const Settings& saved,
                                                      const Settings& now);

// INVALID_ARGUMENT unless all processes have the same flags, apart from devices
// and paths, and the same data. Every process calls it.
absl::Status CheckProcessesAgree(const Flags& flags, const Dataset& data,
                                 pardev::ParallelDevice& device);

// The shortest text that reads back as `value`.
std::string ExactText(double value);

}  // namespace train

#endif  // PARDEV_TOOLS_TRAIN_SETTINGS_H_
