#include "collectives/distributed/join.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/distributed/membership.h"
#include "collectives/distributed/transport.h"
#include "pardev/collectives/process_group.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::distributed {

ProcessGroup Connector::MakeGroup(std::shared_ptr<Connector> connector,
                                  int index, int size) {
  ProcessGroup group;
  group.index_ = index;
  group.size_ = size;
  group.connector_ = std::move(connector);
  return group;
}

absl::Status ExchangeVersions(int processes, Exchange exchange,
                              uint32_t version) {
  std::vector<uint32_t> versions(processes, version);
  PARDEV_RETURN_IF_ERROR(exchange(
      BytesOf(versions), std::vector<int>(processes, sizeof(version))));
  for (int process = 1; process < processes; ++process) {
    PARDEV_RETURN_IF_ERROR(
        CheckVersion(versions[0], process, versions[process]));
  }
  return absl::OkStatus();
}

absl::Status CheckVersion(uint32_t first, int process, uint32_t version) {
  if (version == first) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "process 0 has version ", first, " of pardev's protocol, but process ",
      process, " has version ", version,
      "; run the same release of pardev in every process"));
}

absl::StatusOr<Membership> ExchangeMembership(int index, int processes,
                                              const JoinRequest& request,
                                              Exchange exchange) {
  std::vector<ProcessRecord> records(processes, ProcessRecord::Of(request));
  std::vector<int> parts(processes, sizeof(ProcessRecord));
  PARDEV_RETURN_IF_ERROR(exchange(BytesOf(records), parts));
  PARDEV_RETURN_IF_ERROR(Membership::Check(records));

  std::vector<RankRecord> ranks;
  for (int process = 0; process < processes; ++process) {
    const size_t first = ranks.size();
    ranks.resize(first + records[process].ranks);
    parts[process] = records[process].ranks * sizeof(RankRecord);
    if (process == index)
      std::ranges::copy(RankRecord::Of(request), &ranks[first]);
  }
  PARDEV_RETURN_IF_ERROR(exchange(BytesOf(ranks), parts));
  return Membership(index, records, ranks);
}

absl::StatusOr<std::shared_ptr<Coordinator>> Join(const ProcessGroup& processes,
                                                  const JoinRequest& request,
                                                  absl::Duration timeout) {
  // A bad timeout is itself a reason to refuse, which the others must hear.
  if (timeout <= absl::ZeroDuration()) timeout = kDefaultTimeout;
  PARDEV_ASSIGN_OR_RETURN(
      std::shared_ptr<Coordinator> coordinator,
      Connector::Of(processes).Connect(processes, request, timeout));
  // This connects the neighbours, so that a notice needs nothing of its sender
  // once it has been sent.
  coordinator->Begin(0, "joining", std::max(timeout, kSetUpTimeout));
  PARDEV_RETURN_IF_ERROR(coordinator->Barrier("joining"));
  return coordinator;
}

absl::Status RefuseToJoin(const ProcessGroup& processes,
                          const absl::Status& error, absl::Duration timeout) {
  if (processes.size() == 1) return error;
  const absl::Status status =
      Join(processes, {.refusal = error}, timeout).status();
  return status.code() == error.code() ? status : error;
}

}  // namespace pardev::internal::distributed
