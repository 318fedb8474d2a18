// NCCL between processes. A call has three steps, each of which the host waits
// for: the ranks exchange their signatures, move the data, and confirm that
// none of them aborted meanwhile, which could have fed the others garbage.

#include <nccl.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/agreement.h"
#include "collectives/backend.h"
#include "collectives/call.h"
#include "collectives/communicator_set.h"
#include "collectives/cuda/pointers.h"
#include "collectives/cuda/stream_use.h"
#include "collectives/endpoint.h"
#include "collectives/local_group.h"
#include "collectives/nccl/channel.h"
#include "collectives/nccl/deadline.h"
#include "collectives/nccl/library.h"
#include "collectives/nccl/message.h"
#include "collectives/nccl/nccl_factory.h"
#include "collectives/nccl/op_builder.h"
#include "collectives/nccl/operation.h"
#include "collectives/nccl/work_tracker.h"
#include "device_thread/errors.h"
#include "device_thread/first_error.h"
#include "device_thread/fork_guard.h"
#include "gpu/device.h"
#include "gpu/stream.h"
#include "gpu/transfer.h"
#include "gpu/waiting.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/nccl_communicator.h"
#include "pardev/device_thread/device_thread.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev {
namespace internal::nccl {
namespace {

absl::Status Destroyed() {
  return absl::FailedPreconditionError(
      "it destroyed its communicator; make the call on every rank");
}

// A rank that merely destroyed its communicator says least of why the group
// broke up.
bool ExplainsMore(const absl::Status& cause, const absl::Status& other) {
  if (cause == Destroyed()) return other.ok();
  return Outranks(cause, other == Destroyed() ? absl::OkStatus() : other);
}

class ProcessBackend final : public Backend {
 public:
  ProcessBackend(std::shared_ptr<LocalGroup> group, int rank,
                 std::unique_ptr<Channel> channel, NcclArithmetic arithmetic)
      : group_(std::move(group)),
        rank_(rank),
        arithmetic_(arithmetic),
        channel_(std::move(channel)),
        op_builder_(rank, group_->size(), arithmetic) {}

  ~ProcessBackend() override {
    if (fork_guard_.forked()) {
      Abandon(std::move(channel_));
      return;
    }
    if (!group_->aborted()) group_->Abort(Destroyed()).IgnoreError();
    abort_sender_.reset();
    SendLeaveMessage();
  }

  // Abort must not block, so a thread tells the peers of it.
  absl::Status StartAbortSender() {
    PARDEV_ASSIGN_OR_RETURN(abort_sender_,
                            DeviceThread::Create({.name = "pardev:abort"}));
    return abort_sender_->StartExecute([this](const std::stop_token&) {
      group_->arrivals().Wait([&] { return group_->aborted(); },
                              absl::InfiniteDuration(), /*may_spin=*/false);
      // Or else this thread would start a context on GPU 0.
      PARDEV_RETURN_IF_ERROR(cuda::MakeCurrent(channel_->stream().ordinal()));
      SendLeaveMessage();
      return absl::OkStatus();
    });
  }

  absl::string_view name() const override {
    return BackendName(BackendKind::kNccl);
  }
  bool uses_gpu_memory() const override { return true; }

  LocalTransfers* local_transfers() override { return nullptr; }

  absl::Status Prepare(const Call& call, std::byte* /*payload*/) override {
    return Exclusively([&] {
      PARDEV_RETURN_IF_ERROR(group_->status());
      set_algorithm("none");
      if (MovesData(call)) {
        PARDEV_RETURN_IF_ERROR(CheckBuffers(call));
        PARDEV_RETURN_IF_ERROR(op_builder_.Prepare(call, channel_->stream()));
        set_algorithm(op_builder_.algorithm());
      }
      between_calls_ = false;
      return AgreeOnCall(call);
    });
  }

  absl::Status Move(const Call& call, CallContext& context) override {
    return Exclusively([&] {
      if (MovesData(call)) {
        const Deadline deadline = Deadline::ForWork(group_, timeout(), call);
        PARDEV_RETURN_IF_ERROR(
            channel_->Run(call.input, WrittenBy(call), deadline, [&] {
              PARDEV_RETURN_IF_ERROR(FollowCaller());
              return op_builder_.Move(
                  call, context, [&](absl::Span<const Operation> operations) {
                    return channel_->connection().Enqueue(
                        operations, channel_->stream(), deadline);
                  });
            }));
        PARDEV_RETURN_IF_ERROR(
            channel_->ExchangeWithAll({}, deadline).status());
      }
      between_calls_ = true;
      return absl::OkStatus();
    });
  }

  absl::Status BeginTransfer(const Call* send, const Call* receive) override {
    set_algorithm("nccl_native");
    return Exclusively([&] { return Transfer(send, receive); });
  }

 private:
  using Peers = absl::InlinedVector<int, 2>;

  template <typename Step>
  absl::Status Exclusively(Step step) {
    const std::scoped_lock lock(mutex_);
    return CatchExceptions(step);
  }

  std::string Label(int rank) const { return group_->rank_table().Label(rank); }

  Deadline ForPeers(const Call& call) const {
    return Deadline::ForPeers(group_, timeout(), CallKindName(call.kind));
  }

  absl::Status CheckBuffers(const Call& call) const {
    return cuda::CheckPointers(call.input, call.output,
                               channel_->stream().ordinal());
  }

  // Orders the data after what pardev has enqueued for the calling thread.
  absl::Status FollowCaller() {
    cuda::Stream& stream = channel_->stream();
    PARDEV_ASSIGN_OR_RETURN(cuda::Stream* const callers,
                            cuda::CurrentStream(stream.ordinal()));
    PARDEV_RETURN_IF_ERROR(stream.WaitFor(*callers));
    return stream.status();
  }

  // Posts the peers' calls in the group, where the endpoint compares them.
  absl::Status AgreeOnCall(const Call& call) {
    PARDEV_ASSIGN_OR_RETURN(
        const absl::Span<const Message> messages,
        channel_->ExchangeWithAll(
            Message::Announcing(&call, nullptr, arithmetic_), ForPeers(call)));
    ++number_;
    const auto gravest = std::ranges::max_element(
        messages, [](const Message& a, const Message& b) {
          return ExplainsMore(b.cause(), a.cause());
        });
    if (const absl::Status cause = gravest->cause(); !cause.ok()) {
      const auto peer = static_cast<int>(gravest - messages.begin());
      return group_->Abort(
          WithContext(cause, absl::StrCat(Label(peer), " left the group")));
    }
    for (int peer = 0; peer < group_->size(); ++peer) {
      if (peer == rank_) continue;
      if (messages[peer].arithmetic() != arithmetic_) {
        return absl::InvalidArgumentError(absl::StrCat(
            Label(peer), " has other values of `deterministic` and ",
            "`native_reductions`; give every rank the same"));
      }
      group_->rendezvous().Post(peer, number_, *messages[peer].first());
      group_->rendezvous().Arrive(peer, number_);
    }
    return absl::OkStatus();
  }

  absl::Status Transfer(const Call* send, const Call* receive) {
    PARDEV_RETURN_IF_ERROR(group_->status());
    Peers peers;
    for (const Call* call : {send, receive}) {
      if (call == nullptr) continue;
      PARDEV_RETURN_IF_ERROR(CheckBuffers(*call));
      if (call->peer == rank_) return TransferToSelf(send, receive);
      if (peers.empty() || peers[0] != call->peer) peers.push_back(call->peer);
    }
    PARDEV_RETURN_IF_ERROR(MatchTransfer(peers, send, receive));

    const auto operations = TransferOperations(send, receive);
    void* const output = receive != nullptr ? receive->output : nullptr;
    const Deadline deadline = Deadline::ForWork(
        group_, timeout(), receive != nullptr ? *receive : *send);
    const void* const input = send != nullptr ? send->input : nullptr;
    PARDEV_RETURN_IF_ERROR(channel_->Run(input, output, deadline, [&] {
      PARDEV_RETURN_IF_ERROR(FollowCaller());
      return channel_->connection().Enqueue(operations, channel_->stream(),
                                            deadline);
    }));
    absl::InlinedVector<Message, 2> confirmations(peers.size());
    return channel_->ExchangeWith(peers, absl::MakeSpan(confirmations),
                                  deadline);
  }

  absl::Status MatchTransfer(const Peers& peers, const Call* send,
                             const Call* receive) {
    const auto with = [](const Call* call, int peer) {
      return call != nullptr && call->peer == peer ? call : nullptr;
    };
    absl::InlinedVector<Message, 2> messages;
    for (const int peer : peers) {
      messages.push_back(Message::Announcing(with(send, peer),
                                             with(receive, peer), arithmetic_));
    }
    PARDEV_RETURN_IF_ERROR(channel_->ExchangeWith(
        peers, absl::MakeSpan(messages),
        ForPeers(receive != nullptr ? *receive : *send)));
    for (size_t i = 0; i < peers.size(); ++i) {
      const std::optional<Signature> their_send = messages[i].first();
      const std::optional<Signature> their_receive = messages[i].second();
      if (their_receive.has_value() != (with(send, peers[i]) != nullptr) ||
          their_send.has_value() != (with(receive, peers[i]) != nullptr)) {
        return absl::InvalidArgumentError(absl::StrCat(
            Label(peers[i]), " called ",
            their_send ? their_send->ToString() : "",
            their_send && their_receive ? " with " : "",
            their_receive ? their_receive->ToString() : "",
            ", which does not match; for an exchange, use SendReceive on both "
            "ranks"));
      }
      if (their_receive) {
        PARDEV_RETURN_IF_ERROR(
            CheckTransfer(group_->rank_table(), rank_, *send, *their_receive));
      }
      if (their_send) {
        PARDEV_RETURN_IF_ERROR(CheckTransfer(group_->rank_table(), peers[i],
                                             *their_send, *receive));
      }
    }
    return absl::OkStatus();
  }

  absl::Status TransferToSelf(const Call* send, const Call* receive) {
    if (send == nullptr || receive == nullptr || send->peer != receive->peer) {
      return absl::InvalidArgumentError(
          "deadlock: the rank waits for itself; use SendReceive with itself at "
          "both ends");
    }
    PARDEV_RETURN_IF_ERROR(CheckBuffers(*receive));
    PARDEV_RETURN_IF_ERROR(
        CheckTransfer(group_->rank_table(), rank_, *send, *receive));
    return channel_->Run(send->input, receive->output,
                         Deadline::ForWork(group_, timeout(), *receive), [&] {
                           PARDEV_RETURN_IF_ERROR(FollowCaller());
                           return cuda::Copy(channel_->stream(),
                                             receive->output, send->input,
                                             receive->bytes);
                         });
  }

  // Takes this rank's place in the next collective, so that the peers fail
  // there at once. It waits only briefly for them, since it occupies the GPU.
  void SendLeaveMessage() {
    Exclusively([&] {
      if (!std::exchange(between_calls_, false)) return absl::OkStatus();
      // If nobody answers, that must not replace the group's cause.
      channel_->tracker().Bind(nullptr);
      return channel_
          ->ExchangeWithAll(
              Message::LeaveMessage(group_->status()),
              Deadline::ForPeers(nullptr, cuda::kGrace, "leaving"))
          .status();
    }).IgnoreError();
  }

  const ForkGuard fork_guard_;
  const std::shared_ptr<LocalGroup> group_;
  const int rank_;
  const NcclArithmetic arithmetic_;

  // Between the caller and the abort sender. Guards these four.
  std::mutex mutex_;
  std::unique_ptr<Channel> channel_;
  OpBuilder op_builder_;
  uint64_t number_ = 0;  // Of the last collective.
  // Whether the peers' next collective operation is an exchange of signatures.
  bool between_calls_ = true;

  std::unique_ptr<DeviceThread> abort_sender_;
};

absl::StatusOr<NcclArithmetic> ArithmeticOf(const NcclOptions& options) {
  if (options.deterministic && options.native_reductions) {
    return absl::InvalidArgumentError(
        "native_reductions does not combine values in rank order, as "
        "deterministic asks; set only one of them");
  }
  if (options.deterministic) return NcclArithmetic::kRankOrder;
  return options.native_reductions ? NcclArithmetic::kNative
                                   : NcclArithmetic::kWithinRules;
}

absl::StatusOr<std::unique_ptr<Communicator>> Join(const NcclId& id, int rank,
                                                   int size, int gpu,
                                                   const NcclOptions& options) {
  PARDEV_ASSIGN_OR_RETURN(std::vector<std::string> names,
                          NamesOf(size, options.communicator));
  if (rank < 0 || rank >= size) {
    return absl::InvalidArgumentError(absl::StrCat(
        "there is no rank ", rank, "; the ranks are 0 to ", size - 1));
  }
  if (id == NcclId{}) {
    return absl::InvalidArgumentError(
        "the id is blank; pass the result of CreateNcclId to every rank");
  }
  PARDEV_ASSIGN_OR_RETURN(const NcclArithmetic arithmetic,
                          ArithmeticOf(options));
  PARDEV_RETURN_IF_ERROR(cuda::CheckDevice(gpu));
  PARDEV_RETURN_IF_ERROR(CheckNcclLoads());

  const absl::Duration timeout = options.communicator.timeout;
  const auto group = std::make_shared<LocalGroup>(std::move(names));
  const auto tracker = std::make_shared<WorkTracker>(
      std::vector{group->rank_table().Label(rank)});
  tracker->Bind(group);
  PARDEV_ASSIGN_OR_RETURN(
      std::unique_ptr<Channel> channel,
      Channel::Create({.library = &*LoadLibrary(),
                       .id = std::bit_cast<ncclUniqueId>(id),
                       .rank = rank,
                       .size = size,
                       .gpu = gpu,
                       .tracker = tracker,
                       .local_rank = 0,
                       .timeout = timeout}));
  auto backend = std::make_unique<ProcessBackend>(
      group, rank, std::move(channel), arithmetic);
  PARDEV_RETURN_IF_ERROR(backend->StartAbortSender());
  return std::make_unique<Communicator>(
      std::make_unique<Endpoint>(group, rank, std::move(backend), timeout));
}

}  // namespace
}  // namespace internal::nccl

absl::StatusOr<NcclId> CreateNcclId() {
  PARDEV_RETURN_IF_ERROR(internal::CheckNcclLoads());
  const internal::nccl::Library& library = *internal::nccl::LoadLibrary();
  ncclUniqueId id;
  PARDEV_RETURN_IF_ERROR(
      library.Check(library.get_unique_id(&id), "making an id"));
  return std::bit_cast<NcclId>(id);
}

absl::StatusOr<std::unique_ptr<Communicator>> CreateNcclCommunicator(
    const NcclId& id, int rank, int size, int gpu, const NcclOptions& options) {
  return internal::CatchExceptions(
      [&] { return internal::nccl::Join(id, rank, size, gpu, options); });
}

}  // namespace pardev
