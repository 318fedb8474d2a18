#include "tools/train/settings.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdint>
#include <iterator>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/string_view.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "tools/train/dataset.h"
#include "tools/train/flags.h"

namespace train {
namespace {

constexpr absl::string_view kFixed[] = {"--batch-norm",     "--data",
                                        "--data's scaling", "--hidden",
                                        "--optimizer",      "--seed"};

std::string OnOrOff(bool on) { return on ? "on" : "off"; }

// Returns rank 0's `text`.
absl::StatusOr<std::string> FirstOf(pardev::Replica& replica,
                                    const std::string& text) {
  std::vector<uint8_t> bytes;
  if (replica.rank() == 0) bytes.assign(text.begin(), text.end());
  PARDEV_ASSIGN_OR_RETURN(pardev::Tensor tensor,
                          pardev::MakeTensor<uint8_t>(replica.device(), bytes));
  PARDEV_ASSIGN_OR_RETURN(tensor, replica.AllGather(tensor));
  PARDEV_ASSIGN_OR_RETURN(bytes, pardev::ToVector<uint8_t>(tensor));
  return std::string(bytes.begin(), bytes.end());
}

}  // namespace

std::string ExactText(double value) {
  std::array<char, 32> text = {};
  return {text.data(),
          std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

Settings SettingsOf(const Flags& flags, const Dataset& data) {
  return {{"--accumulate", absl::StrCat(flags.accumulate)},
          {"--batch", absl::StrCat(flags.batch)},
          {"--batch-norm", OnOrOff(flags.batch_norm)},
          {"--clip", ExactText(flags.clip)},
          {"--data", data.train.fingerprint},
          {"--data's scaling", !flags.data.scales      ? "none"
                               : data.shares_one_scale ? "that of images"
                                                       : "by feature"},
          {"--dropout", ExactText(flags.dropout)},
          {"--hidden", absl::StrJoin(flags.hidden, ",")},
          {"--lr", ExactText(flags.learning_rate)},
          {"--momentum", ExactText(flags.momentum)},
          {"--optimizer", flags.optimizer},
          {"--schedule", flags.schedule == "constant"
                             ? flags.schedule
                             : absl::StrCat(flags.schedule, " over ",
                                            flags.epochs, " epochs")},
          {"--seed", absl::StrCat(flags.seed)},
          {"--warmup", absl::StrCat(flags.warmup)},
          {"--weight-decay", ExactText(flags.weight_decay)}};
}

absl::StatusOr<std::vector<std::string>> ChangesSince(const Settings& saved,
                                                      const Settings& now) {
  std::vector<std::string> allowed;
  std::vector<std::string> refused;
  for (const auto& [flag, value] : now) {
    const auto old = saved.find(flag);
    // An older release did not have the flag.
    if (old == saved.end() || old->second == value) continue;
    // SGD keeps a velocity only with momentum.
    const bool changes_state = flag == "--momentum" &&
                               now.at("--optimizer") == "sgd" &&
                               (old->second == "0" || value == "0");
    const bool fixed =
        changes_state || std::ranges::find(kFixed, flag) != std::end(kFixed);
    (fixed ? refused : allowed)
        .push_back(
            absl::StrCat(flag, " was ", old->second, ", but is now ", value));
  }
  if (refused.empty()) return allowed;
  return absl::InvalidArgumentError(
      absl::StrCat("cannot resume: ", absl::StrJoin(refused, "; ")));
}

absl::Status CheckProcessesAgree(const Flags& flags, const Dataset& data,
                                 pardev::ParallelDevice& device) {
  if (device.global_size() == device.size()) return absl::OkStatus();
  Settings settings = SettingsOf(flags, data);
  settings.insert({{"--data's test set", data.test.fingerprint},
                   {"--checkpoint", OnOrOff(!flags.checkpoint.empty())},
                   {"--epochs", absl::StrCat(flags.epochs)},
                   {"--overwrite", OnOrOff(flags.overwrite)},
                   {"--resume", OnOrOff(flags.resume)},
                   {"--sharded", OnOrOff(flags.sharded)},
                   {"--weights", OnOrOff(!flags.weights.empty())}});
  return device.Run([&](pardev::Replica& replica) -> absl::Status {
    for (const auto& [flag, value] : settings) {
      PARDEV_ASSIGN_OR_RETURN(const std::string first, FirstOf(replica, value));
      if (value != first) {
        return absl::InvalidArgumentError(
            absl::StrCat(flag, " is ", value, " here, but ", first,
                         " in the first process"));
      }
    }
    return absl::OkStatus();
  });
}

}  // namespace train
