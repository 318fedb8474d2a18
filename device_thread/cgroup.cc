#include "device_thread/cgroup.h"

#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace pardev::internal {
namespace {

// No quota is "max" in version 2, which does not parse, and -1 in version 1.
std::optional<double> QuotaOf(const std::filesystem::path& group) {
  double quota = 0;
  double period = 0;
  if (std::ifstream version2(group / "cpu.max"); version2) {
    version2 >> quota >> period;
  } else {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return quota / period;
}

}  // namespace

std::optional<double> CgroupCpuQuota(const std::filesystem::path& root) {
  std::optional<double> tightest;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    // "id:controllers:path", with no controllers in version 2.
    const std::vector<std::string> fields =
        absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const bool version2 = fields[1].empty();
    if (!version2 &&
        !absl::StrContains(absl::StrCat(",", fields[1], ","), ",cpu,")) {
      continue;
    }
    const std::filesystem::path mount =
        root / (version2 ? "sys/fs/cgroup" : "sys/fs/cgroup/cpu");
    for (auto group = std::filesystem::path(fields[2]).relative_path();;
         group = group.parent_path()) {
      const std::optional<double> quota = QuotaOf(mount / group);
      if (quota && (!tightest || *quota < *tightest)) tightest = quota;
      if (group.empty()) break;
    }
  }
  return tightest;
}

}  // namespace pardev::internal
