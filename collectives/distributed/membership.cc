#include "collectives/distributed/membership.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "collectives/distributed/launch_environment.h"
#include "collectives/distributed/roster_member.h"
#include "pardev/collectives/communicator.h"
#include "pardev/device_thread/cpus.h"

namespace pardev::internal::distributed {
namespace {

// A notice carries only an error's code and its text.
constexpr char kHasDied[] = " has died";
constexpr char kHasNotJoined[] = " without joining this call";

// `to` is all zeros, and stays terminated.
template <size_t kSize>
void CopyText(absl::string_view text, char (&to)[kSize]) {
  size_t size = std::min(text.size(), kSize - 1);
  while (size < text.size() && size > 0 && (text[size] & 0xC0) == 0x80) --size;
  text.copy(to, size);
}

template <size_t kSize>
absl::string_view TextOf(const char (&text)[kSize]) {
  return {text, strnlen(text, kSize)};
}

bool IsPlausible(const ProcessRecord& record) {
  return record.host[sizeof(record.host) - 1] == '\0' &&
         record.remark[sizeof(record.remark) - 1] == '\0' &&
         (record.refusal_code != 0 ||
          (record.ranks >= 1 && record.ranks <= kMaxDevices));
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
      const absl::string_view name = TextOf(ranks[names.size()].name);
      names.push_back(absl::StrCat(name, name.empty() ? "in " : " in ",
                                   Place(process, processes[process].host)));
    }
  }
  return names;
}

std::vector<std::string> NamesIn(const RankTable& whole,
                                 absl::Span<const int> ranks) {
  std::vector<std::string> names;
  for (const int rank : ranks) names.push_back(whole.NameInSubgroup(rank));
  return names;
}

std::string DescribeProcess(int process, absl::string_view host, int first,
                            int ranks) {
  return absl::StrCat(
      Place(process, host),
      ranks == 1 ? absl::StrCat(" (rank ", first)
                 : absl::StrCat(" (ranks ", first, " to ", first + ranks - 1),
      ")");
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
    if (!IsPlausible(processes[i])) {
      return absl::DataLossError(
          absl::StrCat("what process ", i, " sent to join is damaged"));
    }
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
    : index_(index),
      options_(processes[0].options),
      rank_table_(NamesOf(processes, ranks)) {
  const ProcessRecord& self = processes[index];
  int rivals = 0;
  int warned = 0;
  for (const ProcessRecord& process : processes) {
    if (process.remark[0] != '\0' && ++warned == 1) {
      warnings_.push_back(absl::StrCat(Place(hosts_.size(), process.host), ": ",
                                       process.remark));
    }
    const int place = this->processes();
    AddProcess(
        place, process.ranks, process.host,
        DescribeProcess(place, process.host, this->ranks(), process.ranks));
    if (hosts_.back() == self.host && process.first_cpu == self.first_cpu) {
      rivals += process.ranks;
    }
  }
  if (warned > 1) {
    absl::StrAppend(&warnings_[0], " (", warned, " processes are bound so)");
  }
  may_spin_ = rivals <= self.cpus;
  nccl_status_ = CheckGpus(ranks);
}

Membership::Membership(const Membership& whole, absl::Span<const int> ranks)
    : options_(whole.options_),
      rank_table_(NamesIn(whole.rank_table_, ranks)),
      is_subgroup_(true),
      may_spin_(whole.may_spin_) {
  for (size_t first = 0, end = 0; first < ranks.size(); first = end) {
    const int process = whole.ProcessOf(ranks[first]);
    while (end < ranks.size() && whole.ProcessOf(ranks[end]) == process) ++end;
    if (process == whole.index_) index_ = processes();
    AddProcess(process, static_cast<int>(end - first), whole.hosts_[process],
               whole.Describe(process));
  }
}

Membership Membership::OnThisHost(int index, int size) {
  return {index, std::vector(size, ProcessRecord::Of({.names = {""}})),
          std::vector<RankRecord>(size)};
}

void Membership::AddProcess(int parent_index, int ranks, std::string host,
                            std::string description) {
  parent_indices_.push_back(parent_index);
  first_ranks_.push_back(first_ranks_.back() + ranks);
  most_local_ranks_ = std::max(most_local_ranks_, ranks);
  hosts_.push_back(std::move(host));
  descriptions_.push_back(std::move(description));
  if (hosts_.back() != hosts_.front()) on_one_host_ = false;
}

absl::StatusOr<std::vector<int>> Membership::ProcessesOf(
    absl::Span<const int> ranks) const {
  std::vector<int> processes;
  std::set<int> seen;
  for (const int rank : ranks) {
    const int process = ProcessOf(rank);
    if (!processes.empty() && processes.back() == process) continue;
    if (!seen.insert(process).second) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the keys of a split put other ranks between those of ",
          Describe(process), "; keep each process's ranks together"));
    }
    processes.push_back(process);
  }
  return processes;
}

std::optional<BackendKind> Membership::backend() const {
  if (options_ >> 2 == 0) return std::nullopt;
  return static_cast<BackendKind>((options_ >> 2) - 1);
}

bool Membership::deterministic() const { return (options_ & 2) != 0; }

int Membership::index_on_host() const {
  return static_cast<int>(
      std::count(hosts_.begin(), hosts_.begin() + index_, hosts_[index_]));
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
    const auto [user, is_first] = users.try_emplace(
        {hosts_[ProcessOf(rank)], std::string(TextOf(ranks[rank].gpu))}, rank);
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

absl::Status Membership::DepartureError(int process) const {
  return absl::FailedPreconditionError(absl::StrCat(
      Describe(process),
      is_subgroup_
          ? " has left the group, as its replicas do when they return,"
          : " has destroyed its device or its communicators, or has exited,",
      kHasNotJoined, "; make the same calls in every process"));
}

absl::Status Membership::DeathError(int process) const {
  return absl::UnavailableError(
      absl::StrCat(Describe(process), kHasDied, RejoinHint()));
}

bool Membership::IsAbsenceError(const absl::Status& error) {
  return absl::StrContains(error.message(), kHasDied) ||
         absl::StrContains(error.message(), kHasNotJoined);
}

}  // namespace pardev::internal::distributed
