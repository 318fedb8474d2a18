#include "collectives/mpi/job_group.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "collectives/agreement.h"
#include "collectives/backend.h"
#include "collectives/call.h"
#include "collectives/group.h"
#include "collectives/mpi/carrier.h"
#include "collectives/mpi/census.h"
#include "collectives/mpi/job.h"
#include "collectives/other_processes.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::mpi {
namespace {

// The part of an all-gather's signature that differs from rank to rank.
struct RowClaim {
  int64_t rows;
  int64_t first_row;
  int64_t total_rows;
};

absl::Status ShareRows(Job& job, Group& group, const Call& call,
                       const Meeting& meeting) {
  const Census& census = job.census();
  Carrier carrier(job);
  carrier.out().Lay(census.processes(), [&](int process) {
    return census.RanksOf(process) * sizeof(RowClaim);
  });
  auto* claims = reinterpret_cast<RowClaim*>(carrier.out()[0]);
  for (int rank = 0; rank < meeting.size(); ++rank) {
    const Signature own = meeting.SignatureOf(rank);
    claims[census.first_rank() + rank] = {own.rows(), own.first_row,
                                          own.total_rows};
  }
  PARDEV_RETURN_IF_ERROR(carrier.AllGather());

  std::vector<Shard>& rows = group.gathered_rows();
  rows.resize(census.ranks());
  for (int rank = 0; rank < census.ranks(); ++rank) {
    rows[rank] = {claims[rank].first_row, claims[rank].rows};
  }
  if (call.kind != CallKind::kAllGather) return absl::OkStatus();
  std::vector<Shape> shapes(census.ranks(),
                            Shape(call.shape.begin(), call.shape.end()));
  return CheckGatheredRows(census.roster(), [&](int rank) {
    if (!call.shape.empty()) shapes[rank][0] = claims[rank].rows;
    return Signature{.kind = call.kind,
                     .dtype = call.dtype,
                     .shape = shapes[rank],
                     .first_row = claims[rank].first_row,
                     .total_rows = claims[rank].total_rows};
  });
}

class Voters final : public OtherProcesses {
 public:
  explicit Voters(std::shared_ptr<Job> job) : job_(std::move(job)) {}

  absl::Status ObtainConsent(Group& group, const Call& call,
                             const Meeting& meeting,
                             Backend& backend) override {
    for (int rank = 1; rank < meeting.size(); ++rank) {
      PARDEV_RETURN_IF_ERROR(CheckSameCall(group.roster(), 0, call, rank,
                                           meeting.SignatureOf(rank)));
    }
    PARDEV_RETURN_IF_ERROR(job_->Agree(call, [&](std::byte* room) {
      return backend.Enclose(call, meeting, room);
    }));
    if (call.kind != CallKind::kAllGather &&
        call.kind != CallKind::kAllGatherRows) {
      return absl::OkStatus();
    }
    return job_->InStep([&] { return ShareRows(*job_, group, call, meeting); });
  }

  void OnAbort(const Group& group, const absl::Status& cause) override {
    job_->OnAbort(group, cause);
  }

 private:
  const std::shared_ptr<Job> job_;
};

}  // namespace

std::shared_ptr<Group> CreateGroupIn(std::shared_ptr<Job> job) {
  const Census& census = job->census();
  return std::make_shared<Group>(census.LocalNames(),
                                 Group::Place{.first_rank = census.first_rank(),
                                              .global_size = census.ranks(),
                                              .may_spin = census.may_spin()},
                                 std::make_unique<Voters>(std::move(job)));
}

}  // namespace pardev::internal::mpi
