// Ranks order their streams with events alone. No kernel waits for another, so
// ranks may share a GPU, and the host enqueues each wait only after the work
// that it is for, so there is nothing to cancel.

#include "collectives/cuda/cuda_backend.h"

#include <cstddef>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/backend.h"
#include "collectives/call.h"
#include "collectives/communicator_set.h"
#include "collectives/cuda/stream_use.h"
#include "collectives/cuda/work_share.h"
#include "collectives/local_group.h"
#include "device_thread/errors.h"
#include "device_thread/first_error.h"
#include "device_thread/notifier.h"
#include "gpu/buffer.h"
#include "gpu/device.h"
#include "gpu/stream.h"
#include "gpu/transfer.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {
namespace {

// What a rank shows its peers during a call. It writes the first two before
// they meet; the rank that receives from it writes the rest.
struct alignas(kCacheAlignment) RankState {
  StreamUse use;
  cuda::Event ready;  // After the work that came before the call.
  std::map<int, cuda::Event> copied_on;  // By the receiver's GPU.
  const cuda::Event* copied = nullptr;
  absl::Status delivery;
};

struct Shared {
  Shared(std::shared_ptr<LocalGroup> ranks, Completion completion)
      : group(std::move(ranks)),
        states(group->size()),
        completion(completion) {}

  std::shared_ptr<LocalGroup> group;
  std::vector<RankState> states;
  FirstError error;  // Of any rank, after the ranks had met.
  Completion completion;
};

class CudaBackend final : public Backend, public LocalTransfers {
 public:
  CudaBackend(std::shared_ptr<Shared> shared, int rank, int gpu)
      : shared_(std::move(shared)),
        state_(shared_->states[rank]),
        rank_(rank),
        gpu_(gpu) {}

  absl::string_view name() const override {
    return BackendName(BackendKind::kCuda);
  }

  bool uses_gpu_memory() const override { return true; }

  absl::Status Prepare(const Call& call, std::byte* payload) override {
    Buffers::Post(call, payload);
    set_algorithm("none");
    if (!MovesData(call)) return absl::OkStatus();
    return CatchExceptions(
        [&] { return BeginCall(call.input, WrittenBy(call)); });
  }

  // Every rank takes every step, whatever has failed: its peers wait for it,
  // and their work may be using its buffers.
  absl::Status Move(const Call& call, CallContext& context) override {
    if (!MovesData(call)) return absl::OkStatus();
    Attempt([&] { return Contribute(call, context); });
    context.Barrier();
    for (const RankState& peer : shared_->states) {
      if (&peer != &state_) Attempt([&] { return Follow(peer); });
    }
    Attempt([&] { return Finish(call); });
    context.Barrier();
    return shared_->error.status();
  }

  absl::Status BeginTransfer(const Call* send, const Call* receive) override {
    set_algorithm("pull");
    return CatchExceptions([&] {
      const std::byte* input = send != nullptr ? send->input : nullptr;
      const std::byte* output = receive != nullptr ? receive->output : nullptr;
      if (input == nullptr && output == nullptr) return absl::OkStatus();
      return BeginCall(input, output);
    });
  }

  LocalTransfers* local_transfers() override { return this; }

  absl::Status Receive(const Call& send, const Call& receive) override {
    if (!MovesData(receive)) return absl::OkStatus();
    RankState& sender = shared_->states[receive.peer];
    sender.delivery =
        CatchExceptions([&] { return Fetch(sender, send, receive); });
    if (!sender.delivery.ok()) Settle(stream());
    return sender.delivery;
  }

  absl::Status FinishSend(const Call& send) override {
    if (!MovesData(send)) return absl::OkStatus();
    PARDEV_RETURN_IF_ERROR(state_.delivery);
    return CatchExceptions([&] {
      const absl::Status status = stream().WaitFor(*state_.copied);
      if (!status.ok()) stream().Await(*state_.copied, timeout()).IgnoreError();
      return status;
    });
  }

 private:
  cuda::Stream& stream() const { return state_.use.stream(); }

  absl::Status BeginCall(const void* input, const void* output) {
    PARDEV_RETURN_IF_ERROR(
        state_.use.Prepare(gpu_, input, output, *shared_->group, timeout()));
    if (state_.ready.get() == nullptr) {
      PARDEV_ASSIGN_OR_RETURN(state_.ready, cuda::Event::Create(gpu_));
    }
    return state_.ready.Record(stream());
  }

  // Tells the other ranks if `step` fails.
  template <typename Step>
  void Attempt(Step step) {
    shared_->error
        .Record(CatchExceptions([&] {
          absl::Status status = CatchExceptions(step);
          if (status.ok()) return status;
          return WithContext(status, shared_->group->rank_table().Label(rank_));
        }))
        .IgnoreError();
  }

  absl::Status Contribute(const Call& call, const CallContext& context) {
    state_.use.DependOn(shared_->states[(rank_ + 1) % context.size()].use);
    for (const RankState& peer : shared_->states) {
      if (&peer != &state_)
        PARDEV_RETURN_IF_ERROR(stream().WaitFor(peer.ready));
    }
    return cuda::EnqueueShare(stream(), call, context, *this);
  }

  // Keeps this rank's later work, and so the reuse of its buffers, behind what
  // `peer` has enqueued.
  absl::Status Follow(const RankState& peer) {
    const absl::Status status =
        stream().WaitFor(peer.use.stream(), /*needed=*/0);
    if (!status.ok()) Settle(peer.use.stream());
    return status;
  }

  // If a GPU cannot be told to wait, the host does.
  void Settle(cuda::Stream& busy) {
    CatchExceptions([&] { return busy.Drain(timeout()); }).IgnoreError();
  }

  // Follow comes last, or else the copies around a ring would run one by one.
  absl::Status Fetch(RankState& sender, const Call& send, const Call& receive) {
    cuda::Event& copied = sender.copied_on[gpu_];
    if (copied.get() == nullptr) {
      PARDEV_ASSIGN_OR_RETURN(copied, cuda::Event::Create(gpu_));
    }
    sender.copied = &copied;
    state_.use.DependOn(sender.use);
    PARDEV_RETURN_IF_ERROR(stream().WaitFor(sender.ready));
    PARDEV_RETURN_IF_ERROR(
        cuda::Copy(stream(), receive.output, send.input, receive.bytes));
    PARDEV_RETURN_IF_ERROR(copied.Record(stream()));
    if (&sender != &state_) PARDEV_RETURN_IF_ERROR(Follow(sender));
    return Finish(receive);
  }

  absl::Status Finish(const Call& call) {
    // Only now, since readers on other streams must wait for the peers too.
    cuda::CommitUse(stream(), WrittenBy(call), state_.use.position());
    if (shared_->completion == Completion::kFinished) {
      PARDEV_RETURN_IF_ERROR(stream().Synchronize(timeout()));
    }
    return stream().StatusAt(state_.use.position());
  }

  std::shared_ptr<Shared> shared_;
  RankState& state_;
  int rank_;
  int gpu_;
};

}  // namespace

absl::Status ConnectGpus(absl::Span<const int> gpus) {
  const std::set<int> distinct(gpus.begin(), gpus.end());
  for (const int gpu : distinct) PARDEV_RETURN_IF_ERROR(cuda::CheckDevice(gpu));
  for (const int from : distinct) {
    for (const int to : distinct) {
      if (from == to) continue;
      PARDEV_ASSIGN_OR_RETURN(const bool enabled,
                              cuda::EnablePeerAccess(from, to));
      if (enabled) continue;
      return absl::FailedPreconditionError(
          absl::StrCat("gpu:", from, " cannot reach the memory of gpu:", to,
                       "; use NCCL or shared memory"));
    }
  }
  return absl::OkStatus();
}

CommunicatorSet CreateCudaCommunicatorSet(absl::Span<const int> gpus,
                                          const std::vector<std::string>& names,
                                          absl::Duration timeout,
                                          Completion completion) {
  const auto shared =
      std::make_shared<Shared>(std::make_shared<LocalGroup>(names), completion);
  return AssembleCommunicatorSet(shared->group, timeout, [&](int rank) {
    return std::make_unique<CudaBackend>(shared, rank, gpus[rank]);
  });
}

}  // namespace pardev::internal
