#include "hosts/eager/device_name.h"

#include <cstddef>
#include <string>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace pardev::internal {
namespace {

bool ParseNumber(absl::string_view text, int& number) {
  return absl::c_all_of(text, absl::ascii_isdigit) &&
         absl::SimpleAtoi(text, &number);
}

bool IsWord(absl::string_view text) {
  return !text.empty() && absl::ascii_isalpha(text.front()) &&
         absl::c_all_of(
             text, [](char c) { return absl::ascii_isalnum(c) || c == '_'; });
}

// Reads one part, in lower case, such as "task:0" or "device:cpu:1".
bool ParsePart(absl::string_view part, DeviceName& name) {
  const std::vector<absl::string_view> words =
      absl::StrSplit(part, absl::MaxSplits(':', 3));
  absl::Span<const absl::string_view> fields = words;
  if (fields[0] == "job") {
    if (fields.size() != 2) return false;
    name.job = std::string(fields[1]);
    return IsWord(fields[1]);
  }
  if (fields[0] == "replica" || fields[0] == "task") {
    return fields.size() == 2 &&
           ParseNumber(fields[1],
                       fields[0] == "task" ? name.task : name.replica);
  }
  if (fields[0] == "device") fields.remove_prefix(1);
  if (fields.empty() || fields.size() > 2 || !IsWord(fields[0]) ||
      !name.type.empty()) {
    return false;
  }
  name.type = absl::AsciiStrToUpper(fields[0]);
  return fields.size() == 1 || fields[1] == "*" ||
         ParseNumber(fields[1], name.index.emplace());
}

}  // namespace

std::string Quoted(absl::string_view text) {
  constexpr size_t kMaxLength = 100;
  return absl::StrCat("\"", absl::CHexEscape(text.substr(0, kMaxLength)),
                      text.size() > kMaxLength ? "...\"" : "\"");
}

absl::StatusOr<DeviceName> DeviceName::Parse(absl::string_view text) {
  const std::string lower =
      absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  DeviceName name;
  bool valid = true;
  for (const absl::string_view part :
       absl::StrSplit(lower, '/', absl::SkipEmpty())) {
    valid = valid && ParsePart(part, name);
  }
  if (!valid || name.type.empty()) {
    return absl::InvalidArgumentError(absl::StrCat(
        Quoted(text),
        " is not a device name; write a type and an index, such as cpu:0"));
  }
  return name;
}

std::string DeviceName::Canonical() const {
  std::string short_name = absl::StrCat(type, ":", index.value_or(0));
  if (IsLocal()) return short_name;
  return absl::StrCat("/job:", job, "/replica:", replica, "/task:", task,
                      "/device:", short_name);
}

}  // namespace pardev::internal
