#include "collectives/distributed/membership.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "collectives/distributed/launch_environment.h"
#include "pardev/device_thread/cpus.h"

namespace pardev::internal::distributed {
namespace {

// `to` is all zeros, and stays terminated.
template <size_t kSize>
void CopyText(absl::string_view text, char (&to)[kSize]) {
  size_t size = std::min(text.size(), kSize - 1);
  while (size < text.size() && size > 0 && (text[size] & 0xC0) == 0x80) --size;
  text.copy(to, size);
}

int FirstUsableCpu() {
  cpu_set_t mask[8] = {};
  sched_getaffinity(getpid(), sizeof(mask), mask);
  for (size_t cpu = 0; cpu < 8 * sizeof(mask); ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof(mask), mask)) return static_cast<int>(cpu);
  }
  return 0;
}

std::string Place(size_t process, absl::string_view host) {
  return absl::StrCat("process ", process, " on ", host);
}

std::vector<std::string> NamesOf(absl::Span<const ProcessRecord> processes,
                                 absl::Span<const RankRecord> ranks) {
  std::vector<std::string> names;
  for (size_t process = 0; process < processes.size(); ++process) {
    for (int i = 0; i < processes[process].ranks; ++i) {
      const absl::string_view name = ranks[names.size()].name;
      names.push_back(absl::StrCat(name, name.empty() ? "in " : " in ",
                                   Place(process, processes[process].host)));
    }
  }
  return names;
}

}  // namespace

ProcessRecord ProcessRecord::Of(const JoinRequest& request) {
  const auto ranks = static_cast<int32_t>(request.names.size());
  const int backend =
      request.backend ? 1 + static_cast<int>(*request.backend) : 0;
  ProcessRecord record = {.refusal_code = request.refusal.raw_code(),
                          .ranks = ranks,
                          .first_cpu = FirstUsableCpu(),
                          .cpus = UsableCpuCount(),
                          .options = (backend << 2) |
                                     (request.deterministic ? 2 : 0) |
                                     (request.native_reductions ? 1 : 0)};
  CopyText(HostName(), record.host);
  CopyText(request.refusal.ok() ? BindingWarning(ranks)
                                : std::string(request.refusal.message()),
           record.remark);
  return record;
}

std::vector<RankRecord> RankRecord::Of(const JoinRequest& request) {
  std::vector<RankRecord> records(request.names.size());
  for (size_t i = 0; i < records.size(); ++i) {
    CopyText(request.names[i], records[i].name);
    if (!request.gpus.empty()) CopyText(request.gpus[i], records[i].gpu);
  }
  return records;
}

absl::Status Membership::Check(absl::Span<const ProcessRecord> processes) {
  for (size_t i = 0; i < processes.size(); ++i) {
    if (processes[i].refusal_code == 0) continue;
    return {
        static_cast<absl::StatusCode>(processes[i].refusal_code),
        absl::StrCat(Place(i, processes[i].host), ": ", processes[i].remark)};
  }
  int64_t ranks = 0;
  for (size_t i = 0; i < processes.size(); ++i) {
    ranks += processes[i].ranks;
    if (processes[i].options == processes[0].options) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        Place(0, processes[0].host), " and ", Place(i, processes[i].host),
        " differ in the option backend, deterministic or native_reductions; "
        "set them alike in every process"));
  }
  if (ranks <= kMaxGlobalRanks) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the processes have ", ranks,
                   " devices together; the limit is ", kMaxGlobalRanks));
}

Membership::Membership(int index, absl::Span<const ProcessRecord> processes,
                       absl::Span<const RankRecord> ranks)
    : index_(index), rank_table_(NamesOf(processes, ranks)) {
  const ProcessRecord& self = processes[index];
  int rivals = 0;
  int warned = 0;
  for (const ProcessRecord& process : processes) {
    if (process.remark[0] != '\0' && ++warned == 1) {
      warnings_.push_back(absl::StrCat(Place(hosts_.size(), process.host), ": ",
                                       process.remark));
    }
    hosts_.emplace_back(process.host);
    first_ranks_.push_back(first_ranks_.back() + process.ranks);
    most_local_ranks_ = std::max(most_local_ranks_, process.ranks);
    if (hosts_.back() != self.host) {
      on_one_host_ = false;
    } else if (process.first_cpu == self.first_cpu) {
      rivals += process.ranks;
    }
  }
  if (warned > 1) {
    absl::StrAppend(&warnings_[0], " (", warned, " processes are bound so)");
  }
  may_spin_ = rivals <= self.cpus;
  nccl_status_ = CheckGpus(ranks);
}

absl::Status Membership::CheckGpus(absl::Span<const RankRecord> ranks) const {
  std::map<std::pair<std::string, std::string>, int> users;
  for (int rank = 0; rank < this->ranks(); ++rank) {
    if (ranks[rank].gpu[0] == '\0') {
      return absl::InvalidArgumentError(
          absl::StrCat(rank_table_.Label(rank),
                       " is in a process without NCCL, or with a device that "
                       "is not a GPU; leave the back end unset"));
    }
    const auto [user, is_first] =
        users.try_emplace({hosts_[ProcessOf(rank)], ranks[rank].gpu}, rank);
    if (is_first) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("NCCL cannot put ", rank_table_.Label(user->second),
                     " and ", rank_table_.Label(rank),
                     " on one GPU; use distinct GPUs, or another back end"));
  }
  return absl::OkStatus();
}

int Membership::ProcessOf(int rank) const {
  return static_cast<int>(std::ranges::upper_bound(first_ranks_, rank) -
                          first_ranks_.begin() - 1);
}

std::vector<std::string> Membership::LocalNames() const {
  std::vector<std::string> names(local_ranks());
  for (int i = 0; i < local_ranks(); ++i) {
    names[i] = rank_table_.name(first_rank() + i);
  }
  return names;
}

std::string Membership::Describe(int process) const {
  const int first = FirstRankOf(process);
  const int last = first + RanksOf(process) - 1;
  return absl::StrCat(Place(process, hosts_[process]),
                      first == last
                          ? absl::StrCat(" (rank ", first)
                          : absl::StrCat(" (ranks ", first, " to ", last),
                      ")");
}

absl::Status Membership::DepartureError(int process) const {
  return absl::FailedPreconditionError(absl::StrCat(
      Describe(process),
      " has destroyed its device or its communicators, or has exited, without "
      "joining this call; make the same calls in every process"));
}

absl::Status Membership::DeathError(int process) const {
  return absl::UnavailableError(absl::StrCat(Describe(process), " has died"));
}

}  // namespace pardev::internal::distributed
