// How processes come together, whichever transport connects them.

#ifndef PARDEV_COLLECTIVES_DISTRIBUTED_JOIN_H_
#define PARDEV_COLLECTIVES_DISTRIBUTED_JOIN_H_

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/distributed/membership.h"
#include "collectives/distributed/message.h"
#include "pardev/collectives/process_group.h"

namespace pardev::internal::distributed {

// The least time that each step of joining may take, once all have come.
inline constexpr absl::Duration kSetUpTimeout = absl::Seconds(10);

// Connects the same processes again and again. A ProcessGroup points to one.
class Connector {
 public:
  virtual ~Connector() = default;

  // Blocks until every process has called it, or for `timeout` at any step. It
  // must exchange versions before anything else, and then the membership.
  virtual absl::StatusOr<std::shared_ptr<Coordinator>> Connect(
      const ProcessGroup& processes, const JoinRequest& request,
      absl::Duration timeout) = 0;

  // Process `index` of `size` that `connector` connects.
  static ProcessGroup MakeGroup(std::shared_ptr<Connector> connector, int index,
                                int size);

  // Of a group of several processes.
  static Connector& Of(const ProcessGroup& processes) {
    return *processes.connector_;
  }
};

// As Transport::AllGather, before there is a transport.
using Exchange = absl::FunctionRef<absl::Status(absl::Span<std::byte> bytes,
                                                absl::Span<const int> parts)>;

// The protocol's first message, whose four bytes never change their meaning.
// FAILED_PRECONDITION in every process unless all have one version.
absl::Status ExchangeVersions(int processes, Exchange exchange,
                              uint32_t version = kProtocolVersion);

// OK if `version`, that of `process`, is `first`, that of process 0.
absl::Status CheckVersion(uint32_t first, int process, uint32_t version);

// Fails in every process if one brings a refusal, or their options differ.
absl::StatusOr<Membership> ExchangeMembership(int index, int processes,
                                              const JoinRequest& request,
                                              Exchange exchange);

// Blocks until each of several `processes` has called it, or for `timeout`. If
// any brings a refusal, all get that error. The coordinator is left in round 0,
// which the caller fails or commits.
absl::StatusOr<std::shared_ptr<Coordinator>> Join(const ProcessGroup& processes,
                                                  const JoinRequest& request,
                                                  absl::Duration timeout);

// Fails the other processes' Join with `error`, and returns the reason that
// they get. Just returns `error` for one process alone.
absl::Status RefuseToJoin(const ProcessGroup& processes,
                          const absl::Status& error, absl::Duration timeout);

}  // namespace pardev::internal::distributed

#endif  // PARDEV_COLLECTIVES_DISTRIBUTED_JOIN_H_
