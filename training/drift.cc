#include "pardev/training/drift.h"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "training/op_names.h"
#include "training/variables.h"

namespace pardev {
namespace {

// A replica that carried on would pair its next collective with this one.
absl::Status FailWith(Replica& replica, const absl::Status& status) {
  if (!status.ok()) replica.Fail(status);
  return status;
}

absl::StatusOr<Tensors> ReadAll(Replica& replica,
                                absl::Span<const Tensor> variables) {
  PARDEV_RETURN_IF_ERROR(internal::CheckVariables(variables));
  Tensors values;
  for (const Tensor& variable : variables) {
    PARDEV_ASSIGN_OR_RETURN(values.emplace_back(),
                            internal::ReadVariable(replica, variable));
  }
  return values;
}

absl::StatusOr<std::vector<uint64_t>> GatherFingerprints(
    Replica& replica, absl::Span<const Tensor> variables) {
  PARDEV_ASSIGN_OR_RETURN(const Tensors values, ReadAll(replica, variables));
  PARDEV_ASSIGN_OR_RETURN(
      const Tensor own,
      replica.ExecuteOne({internal::op_names::kFingerprint}, values));
  PARDEV_ASSIGN_OR_RETURN(const Tensor all, replica.AllGather(own));
  return ToVector<uint64_t>(all);
}

absl::Status Broadcast(Replica& replica, absl::Span<const Tensor> variables,
                       int root) {
  PARDEV_ASSIGN_OR_RETURN(Tensors values, ReadAll(replica, variables));
  for (Tensor& value : values) {
    PARDEV_ASSIGN_OR_RETURN(value, replica.Broadcast(value, root));
  }
  return internal::AssignVariables(replica, variables, values);
}

}  // namespace

absl::StatusOr<Drift> FindDrift(Replica& replica,
                                absl::Span<const Tensor> variables) {
  const auto prints = GatherFingerprints(replica, variables);
  if (!prints.ok()) return FailWith(replica, prints.status());
  const auto reference = std::ranges::max_element(
      *prints, {}, [&](uint64_t x) { return std::ranges::count(*prints, x); });
  Drift drift = {.reference = static_cast<int>(reference - prints->begin())};
  for (int rank = 0; rank < std::ssize(*prints); ++rank) {
    if ((*prints)[rank] != *reference) drift.ranks.push_back(rank);
  }
  return drift;
}

absl::StatusOr<Drift> FindDrift(ParallelDevice& device,
                                absl::Span<const Tensor> variables) {
  Drift drift;
  PARDEV_RETURN_IF_ERROR(device.Run([&](Replica& replica) -> absl::Status {
    PARDEV_ASSIGN_OR_RETURN(Drift found, FindDrift(replica, variables));
    if (replica.local_rank() == 0) drift = std::move(found);
    return absl::OkStatus();
  }));
  return drift;
}

absl::Status BroadcastVariables(Replica& replica,
                                absl::Span<const Tensor> variables, int root) {
  return FailWith(replica, Broadcast(replica, variables, root));
}

absl::Status BroadcastVariables(ParallelDevice& device,
                                absl::Span<const Tensor> variables, int root) {
  return device.Run(
      [&](Replica& replica) { return Broadcast(replica, variables, root); });
}

}  // namespace pardev
