#include "tools/train/report.h"

#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <iostream>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/string_view.h"
#include "nlohmann/json.hpp"

namespace train {
namespace {

constexpr int kBarWidth = 30;
constexpr char kEraseLine[] = "\r\033[K";

std::string JsonLine(const EpochReport& report) {
  // A number that is not finite becomes null.
  nlohmann::ordered_json line = {
      {"epoch", report.epoch},
      {"loss", report.loss},
      {"accuracy", report.accuracy},
      {"samples_per_second", report.samples_per_second}};
  if (report.skipped_steps > 0) line["skipped_steps"] = report.skipped_steps;
  return line.dump();
}

std::string TextLine(const EpochReport& report) {
  std::string line = absl::StrFormat(
      "epoch %d  loss %.4f  test accuracy %.4f  %.0f samples/s", report.epoch,
      report.loss, report.accuracy, report.samples_per_second);
  if (report.skipped_steps > 0) {
    absl::StrAppend(&line, "  ", report.skipped_steps, " steps skipped");
  }
  return line;
}

}  // namespace

absl::Status PrintEpoch(const EpochReport& report, bool json,
                        absl::FunctionRef<bool()> is_due) {
  const std::string line = (json ? JsonLine(report) : TextLine(report)) + '\n';
  if (is_due()) std::cout << line << std::flush;
  if (std::cout) return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "cannot write to stdout");
}

void PrintMessage(absl::string_view message) {
  // A path or a flag in the message may hold a line break.
  std::cerr << absl::StrCat(
      "pardev_train: ",
      absl::StrReplaceAll(message, {{"\n", "\\n"}, {"\r", "\\r"}}), "\n");
}

ProgressBar::ProgressBar(int epoch, int epochs)
    : epoch_(epoch), epochs_(epochs), visible_(isatty(STDERR_FILENO) != 0) {}

ProgressBar::~ProgressBar() {
  if (shown_percent_ >= 0) std::cerr << kEraseLine;
}

void ProgressBar::Erase() {
  if (isatty(STDERR_FILENO) != 0) std::cerr << kEraseLine;
}

void ProgressBar::Update(int64_t done, int64_t total) {
  const int64_t percent = 100 * done / total;
  if (!visible_ || percent == shown_percent_) return;
  shown_percent_ = percent;
  const std::string bar(static_cast<size_t>(kBarWidth * done / total), '#');
  std::cerr << absl::StrFormat("\repoch %d/%d [%-*s] %3d%%", epoch_, epochs_,
                               kBarWidth, bar, percent);
}

}  // namespace train
