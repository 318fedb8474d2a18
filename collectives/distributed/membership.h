#ifndef PARDEV_COLLECTIVES_DISTRIBUTED_MEMBERSHIP_H_
#define PARDEV_COLLECTIVES_DISTRIBUTED_MEMBERSHIP_H_

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "collectives/rank_table.h"
#include "pardev/collectives/backend_kind.h"

namespace pardev::internal::distributed {

// The most ranks of all processes together.
inline constexpr int kMaxGlobalRanks = 1 << 16;

// What one process brings to a job.
struct JoinRequest {
  // Why it cannot take part, which then fails every process.
  absl::Status refusal;
  std::vector<std::string> names;  // One per rank.
  // What identifies each rank's GPU on its host. Empty if NCCL cannot serve.
  std::vector<std::string> gpus;
  // As in ParallelDeviceOptions.
  std::optional<BackendKind> backend;
  bool deterministic = false;
  bool native_reductions = false;
};

// A JoinRequest as it travels: one of these, and a RankRecord per rank.
struct ProcessRecord {
  static ProcessRecord Of(const JoinRequest& request);

  int32_t refusal_code;
  int32_t ranks;
  int32_t first_cpu;
  int32_t cpus;
  int32_t options;
  char host[64];
  char remark[256];  // The refusal's message, or else a warning.
};

struct RankRecord {
  static std::vector<RankRecord> Of(const JoinRequest& request);

  char name[80];
  char gpu[48];
};

// Who is in a job, and where. Immutable once a coordinator has it.
class Membership {
 public:
  // The first reason why these processes cannot work together, if any.
  static absl::Status Check(absl::Span<const ProcessRecord> processes);

  // `index` is this process.
  Membership(int index, absl::Span<const ProcessRecord> processes,
             absl::Span<const RankRecord> ranks);

  // For a group of `ranks` of `whole`, in that order. ProcessesOf must accept
  // them, and this process must have one.
  Membership(const Membership& whole, absl::Span<const int> ranks);

  // `size` processes on this host, with one rank each.
  static Membership OnThisHost(int index, int size);

  // The processes of `ranks`, in order. An error if one's are not consecutive.
  absl::StatusOr<std::vector<int>> ProcessesOf(
      absl::Span<const int> ranks) const;

  // The place of `process` in the group that this one was made from.
  int ParentIndexOf(int process) const { return parent_indices_[process]; }

  // What all processes have asked for.
  std::optional<BackendKind> backend() const;
  bool deterministic() const;

  int index() const { return index_; }
  int processes() const { return static_cast<int>(hosts_.size()); }
  int ranks() const { return first_ranks_.back(); }

  int FirstRankOf(int process) const { return first_ranks_[process]; }
  int RanksOf(int process) const {
    return first_ranks_[process + 1] - first_ranks_[process];
  }
  int ProcessOf(int rank) const;
  int first_rank() const { return FirstRankOf(index_); }
  int local_ranks() const { return RanksOf(index_); }
  int most_local_ranks() const { return most_local_ranks_; }

  // Of all ranks, whose names say where they are.
  const RankTable& rank_table() const { return rank_table_; }
  std::vector<std::string> LocalNames() const;

  // "process 1 on node7 (ranks 2 to 3)", numbered as before any split.
  const std::string& Describe(int process) const {
    return descriptions_[process];
  }

  // For a wait for `process`, which has closed its transport, or has died.
  absl::Status DepartureError(int process) const;
  absl::Status DeathError(int process) const;
  // Whether `error` is one of those, in whatever context it has been given.
  static bool IsAbsenceError(const absl::Status& error);

  bool on_one_host() const { return on_one_host_; }
  int index_on_host() const;
  // Whether each rank that runs on this process's CPUs can have one of them.
  bool may_spin() const { return may_spin_; }
  // OK if every rank has a GPU of its own, and NCCL.
  const absl::Status& nccl_status() const { return nccl_status_; }
  absl::Span<const std::string> warnings() const { return warnings_; }
  void AddWarning(std::string warning) {
    warnings_.push_back(std::move(warning));
  }

 private:
  void AddProcess(int parent_index, int ranks, std::string host,
                  std::string description);
  absl::Status CheckGpus(absl::Span<const RankRecord> ranks) const;

  int index_ = 0;
  int32_t options_;
  RankTable rank_table_;
  std::vector<int> first_ranks_ = {0};  // And the end of the last process's.
  std::vector<std::string> hosts_;
  std::vector<std::string> descriptions_;
  std::vector<int> parent_indices_;
  int most_local_ranks_ = 0;
  bool is_subgroup_ = false;
  bool on_one_host_ = true;
  bool may_spin_ = true;
  absl::Status nccl_status_;
  std::vector<std::string> warnings_;
};

}  // namespace pardev::internal::distributed

#endif  // PARDEV_COLLECTIVES_DISTRIBUTED_MEMBERSHIP_H_
