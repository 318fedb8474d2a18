#include "collectives/nccl/clique_backend.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/nccl/op_builder.h"
#include "collectives/nccl/operation.h"
#include "collectives/pending_transfer.h"
#include "device_thread/errors.h"
#include "gpu/buffer.h"
#include "gpu/launch_counts.h"
#include "gpu/transfer.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::nccl {
namespace {

class CliqueBackend final : public Backend, public LocalTransfers {
 public:
  CliqueBackend(std::shared_ptr<Clique> clique,
                std::shared_ptr<LocalGroup> group,
                distributed::Coordinator* coordinator, int rank,
                NcclArithmetic arithmetic)
      : clique_(std::move(clique)),
        group_(std::move(group)),
        coordinator_(coordinator),
        rank_(rank),
        op_builder_(group_->first_rank() + rank, group_->global_size(),
                    arithmetic) {}

  absl::string_view name() const override {
    return BackendName(BackendKind::kNccl);
  }

  bool uses_gpu_memory() const override { return true; }

  absl::Status Prepare(const Call& call, std::byte* /*payload*/) override {
    set_algorithm("none");
    if (!MovesData(call)) return absl::OkStatus();
    return CatchExceptions([&] {
      StreamUse& use = clique_->collective_use(rank_, ++calls_);
      PARDEV_RETURN_IF_ERROR(GetReady(use, call.input, WrittenBy(call)));
      return op_builder_.Prepare(call, use.stream());
    });
  }

  absl::Status Move(const Call& call, CallContext& context) override {
    if (!MovesData(call)) return absl::OkStatus();
    set_algorithm(op_builder_.algorithm());
    // The ranks do not meet again. If a peer's launch fails after this returns,
    // the tracker fails this rank's stream.
    return Commit([&] {
      const StreamUse& use = clique_->collective_use(rank_, calls_);
      const Deadline deadline = Deadline::ForWork(group_, timeout(), call);
      const LaunchOrder::Ticket ticket(clique_->launch_order(), context.size());
      PARDEV_RETURN_IF_ERROR(clique_->Open(rank_, use, ticket, deadline,
                                           WorkTracker::Kind::kCollective));
      DependOnPeers(call, use, context.size());
      cuda::CommitUse(use.stream(), WrittenBy(call), use.position());
      PARDEV_RETURN_IF_ERROR(op_builder_.Move(
          call, context, [&](absl::Span<const Operation> operations) {
            PARDEV_RETURN_IF_ERROR(clique_->connection(rank_).Enqueue(
                operations, use.stream(), deadline));
            tracker().launch_counts().Add(rank_);
            return absl::OkStatus();
          }));
      return clique_->Close(rank_, use, ticket);
    });
  }

  LocalTransfers* local_transfers() override {
    return coordinator_ == nullptr ? this : nullptr;
  }

  absl::Status BeginTransfer(const Call* send, const Call* receive) override {
    set_algorithm("nccl_native");
    const std::byte* input = send != nullptr ? send->input : nullptr;
    const std::byte* output = receive != nullptr ? receive->output : nullptr;
    return CatchExceptions([&] {
      if (input != nullptr || output != nullptr) {
        PARDEV_RETURN_IF_ERROR(GetReady(transfer_use(), input, output));
      }
      return coordinator_ != nullptr ? TransferBetweenProcesses(send, receive)
                                     : absl::OkStatus();
    });
  }

  absl::Status Receive(const Call& send, const Call& receive) override {
    if (!MovesData(receive)) return absl::OkStatus();
    return Commit([&] {
      if (receive.peer != rank_) {
        return clique_->Transfer(send, receive,
                                 Deadline::ForWork(group_, timeout(), receive));
      }
      const StreamUse& use = transfer_use();
      cuda::CommitUse(use.stream(), receive.output, use.position());
      return cuda::Copy(use.stream(), receive.output, send.input,
                        receive.bytes);
    });
  }

  absl::Status FinishSend(const Call& /*send*/) override {
    return tracker().status();
  }

 private:
  WorkTracker& tracker() const { return clique_->tracker(); }
  StreamUse& transfer_use() const { return clique_->transfer_use(rank_); }

  // Most results need every rank's launch, by when a ring of dependencies is
  // closed. Those of a broadcast and an uneven gather do not.
  void DependOnPeers(const Call& call, const StreamUse& use, int size) const {
    const bool needs_all =
        call.kind != CallKind::kBroadcast && call.kind != CallKind::kAllGather;
    for (int step = 1; step <= (needs_all ? 1 : size - 1); ++step) {
      use.DependOn(clique_->collective_use((rank_ + step) % size, calls_));
    }
  }

  absl::Status GetReady(StreamUse& use, const void* input, const void* output) {
    PARDEV_RETURN_IF_ERROR(
        use.Prepare(clique_->gpu(rank_), input, output, *group_, timeout()));
    if (connected_) return absl::OkStatus();
    PARDEV_RETURN_IF_ERROR(clique_->Start(timeout()));
    PARDEV_RETURN_IF_ERROR(clique_->connection(rank_).AwaitConnection(
        Deadline::ForPeers(group_, timeout(), "connecting")));
    connected_ = true;
    return absl::OkStatus();
  }

  // Each end enqueues its own part, with both sides as one group.
  absl::Status TransferBetweenProcesses(const Call* send, const Call* receive) {
    PendingTransfer sending = {send, rank_, /*blocking=*/true,
                               /*only_matches=*/true};
    PendingTransfer receiving = {receive, rank_, /*blocking=*/true,
                                 /*only_matches=*/true};
    const auto transfers = PendingTransfer::WithCalls(receiving, sending);
    absl::Status matched =
        CatchExceptions([&] { return coordinator_->Post(transfers); });
    if (!matched.ok()) matched = group_->Abort(matched);
    matched.Update(coordinator_->Finish(transfers));
    if (!matched.ok()) {
      clique_->out_of_step() = true;
      return matched;
    }
    return Commit([&] {
      const auto operations = TransferOperations(send, receive);
      void* const output = receive != nullptr ? receive->output : nullptr;
      if (operations.empty()) return absl::OkStatus();
      const Deadline deadline = Deadline::ForWork(
          group_, timeout(), receive != nullptr ? *receive : *send);
      const StreamUse& use = transfer_use();
      const LaunchOrder::Ticket ticket(clique_->launch_order());
      PARDEV_RETURN_IF_ERROR(clique_->Open(rank_, use, ticket, deadline,
                                           WorkTracker::Kind::kTransfer));
      cuda::CommitUse(use.stream(), output, use.position());
      PARDEV_RETURN_IF_ERROR(clique_->connection(rank_).Enqueue(
          operations, use.stream(), deadline));
      for (const Operation& operation : operations) {
        clique_->CountTransfer(rank_, operation.peer - group_->first_rank());
      }
      return clique_->Close(rank_, use, ticket);
    });
  }

  // Peers may already have enqueued work that only an abort would end.
  template <typename Step>
  absl::Status Commit(Step step) {
    const absl::Status status = CatchExceptions(step);
    return status.ok() ? status : tracker().Fail(status);
  }

  const std::shared_ptr<Clique> clique_;
  const std::shared_ptr<LocalGroup> group_;
  distributed::Coordinator* const
      coordinator_;  // Or null. The group keeps it alive.
  const int rank_;
  OpBuilder op_builder_;
  uint64_t calls_ = 0;  // The collectives so far that move data.
  bool connected_ = false;
};

}  // namespace

std::unique_ptr<Backend> CreateCliqueBackend(
    std::shared_ptr<Clique> clique, std::shared_ptr<LocalGroup> group,
    distributed::Coordinator* coordinator, int rank,
    NcclArithmetic arithmetic) {
  return std::make_unique<CliqueBackend>(std::move(clique), std::move(group),
                                         coordinator, rank, arithmetic);
}

}  // namespace pardev::internal::nccl
