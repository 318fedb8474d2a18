#include "report.h"

#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <iostream>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "nlohmann/json.hpp"

namespace train {
namespace {

constexpr int kBarWidth = 30;
constexpr char kEraseLine[] = "\r\033[K";

std::string JsonLine(const EpochReport& report) {
  // A number that is not finite becomes null.
  return nlohmann::ordered_json{
      {"epoch", report.epoch},
      {"loss", report.loss},
      {"accuracy", report.accuracy},
      {"samples_per_second", report.samples_per_second}}
      .dump();
}

std::string TextLine(const EpochReport& report) {
  return absl::StrFormat(
      "epoch %d  loss %.4f  test accuracy %.4f  %.0f samples/s", report.epoch,
      report.loss, report.accuracy, report.samples_per_second);
}

}  // namespace

absl::Status PrintEpoch(const EpochReport& report, bool json) {
  std::cout << (json ? JsonLine(report) : TextLine(report)) << '\n'
            << std::flush;
  if (std::cout) return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "cannot write to stdout");
}

void PrintError(const absl::Status& error) {
  // A path or a flag in the message may hold a line break.
  std::cerr << absl::StrCat(
      "pardev_train: ",
      absl::StrReplaceAll(error.message(), {{"\n", "\\n"}, {"\r", "\\r"}}),
      "\n");
}

ProgressBar::ProgressBar(int epoch, int epochs)
    : epoch_(epoch), epochs_(epochs), visible_(isatty(STDERR_FILENO) != 0) {}

ProgressBar::~ProgressBar() {
  if (visible_) std::cerr << kEraseLine;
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
