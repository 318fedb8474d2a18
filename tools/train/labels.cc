#include "tools/train/labels.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <iterator>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "pardev/device_thread/status_macros.h"
#include "tools/train/arrays.h"

namespace train {
namespace {

// Labels below this may be classes. A larger one, beyond even the number of
// examples, is more likely an identifier.
constexpr int64_t kPlausibleClasses = 1 << 16;

// With fewer examples, a class may well have only one.
constexpr int64_t kFewestToFindAStray = 100;

absl::StatusOr<std::vector<int64_t>> ClassesOf(const Array& labels,
                                               int64_t max_classes) {
  std::vector<int64_t> classes(labels.rows);
  std::vector<double> values;
  for (int64_t row = 0; row < labels.rows; ++row) {
    ReadRow(labels, row, values);
    double label = values[0];
    if (labels.width > 1) {
      const auto one = std::ranges::find(values, 1);
      if (one == values.end() ||
          std::ranges::count(values, 0) != labels.width - 1) {
        return labels.Error("row ", row, " of ", labels.spec.ToString(),
                            " is not one-hot: a single 1 among zeros");
      }
      label = static_cast<double>(one - values.begin());
    }
    if (label != std::floor(label)) {
      return labels.Error("label ", label, " of example ", row,
                          " is not an integer");
    }
    if (label < 0 || label >= static_cast<double>(max_classes)) {
      return labels.Error("label ", label, " of example ", row,
                          " is out of range; classes are numbered from 0 to at "
                          "most ",
                          max_classes - 1);
    }
    classes[row] = static_cast<int64_t>(label);
  }
  return classes;
}

// Refuses a label that occurs once, and would more than double the classes.
absl::Status CheckNoStray(const Array& origin, const std::vector<int64_t>& own,
                          const std::vector<int64_t>& others) {
  if (origin.width > 1 ||
      std::ssize(own) + std::ssize(others) < kFewestToFindAStray) {
    return absl::OkStatus();
  }
  const int64_t row = std::ranges::max_element(own) - own.begin();
  int64_t next = std::ranges::max(others);
  for (int64_t i = 0; i < std::ssize(own); ++i) {
    if (i != row) next = std::max(next, own[i]);
  }
  if (own[row] < 2 * (next + 1)) return absl::OkStatus();
  return origin.Error("label ", own[row], " of example ", row,
                      " is out of range; all others are from 0 to ", next);
}

std::string WarnOfUnseenClasses(const Array& test, const Labels& labels) {
  std::vector<bool> seen(labels.classes);
  for (const int64_t label : labels.train) seen[label] = true;
  const auto is_unseen = [&](int64_t label) { return !seen[label]; };
  const auto first = std::ranges::find_if(labels.test, is_unseen);
  if (first == labels.test.end()) return "";
  return absl::StrCat(test.origin, ": ",
                      std::ranges::count_if(labels.test, is_unseen), " of ",
                      labels.test.size(), " labels, such as ", *first,
                      ", occur in no training example");
}

}  // namespace

absl::StatusOr<Labels> LabelsOf(const Array& train, const Array& test) {
  if (train.width > 1 && test.width > 1 && train.width != test.width) {
    return test.Error("holds one-hot rows of ", test.width,
                      " classes, but the training labels have ", train.width);
  }
  const int64_t max_classes =
      std::max({kPlausibleClasses, train.width, train.rows + test.rows});
  Labels labels;
  PARDEV_ASSIGN_OR_RETURN(labels.train, ClassesOf(train, max_classes));
  PARDEV_ASSIGN_OR_RETURN(labels.test, ClassesOf(test, max_classes));
  PARDEV_RETURN_IF_ERROR(CheckNoStray(train, labels.train, labels.test));
  PARDEV_RETURN_IF_ERROR(CheckNoStray(test, labels.test, labels.train));
  labels.classes =
      std::max({train.width, test.width, std::ranges::max(labels.train) + 1,
                std::ranges::max(labels.test) + 1});
  labels.warning = WarnOfUnseenClasses(test, labels);
  return labels;
}

}  // namespace train
