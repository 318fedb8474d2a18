#include "tests/distributed/thread_network.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <limits>
#include <utility>

#include "absl/status/status.h"
#include "collectives/backend.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/distributed/transport.h"
#include "collectives/local_processes/connect.h"
#include "collectives/shared_memory/reduce_kernel.h"
#include "device_thread/poller.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::distributed {
namespace {

// A coordinator's generations, from 1, are the channels of collectives.
constexpr int kJoinChannel = 0;
constexpr int kTransferChannel = -1;

}  // namespace

class ThreadNetwork::ThreadMover final : public Mover {
 public:
  ThreadMover(ThreadNetwork& network, const Call& call, int from, int to,
              int channel)
      : network_(network),
        call_(call),
        key_(kTransferChannel, from, to, channel) {}

  bool finished() const override { return finished_; }

  absl::StatusOr<bool> Advance() override {
    if (finished_) return false;
    if (call_.kind == CallKind::kReceive)
      return finished_ = network_.Take(key_, call_.output);
    network_.Post(std::get<1>(key_), std::get<2>(key_), key_,
                  {call_.input, call_.input + call_.bytes});
    return finished_ = true;
  }

 private:
  ThreadNetwork& network_;
  const Call& call_;
  const DataKey key_;
  bool finished_ = false;
};

class ThreadNetwork::ThreadTransport final : public Transport {
 public:
  ThreadTransport(ThreadNetwork& network, int index)
      : Transport(index, network.size_, network.transport_mutexes_[index]),
        network_(network),
        states_(size(), PeerState::kAlive) {}

  absl::Status CheckOpen() const override { return absl::OkStatus(); }

  absl::Status status() const override {
    return network_.IsDead(index())
               ? absl::AbortedError("this process has been killed")
               : absl::OkStatus();
  }

  void Send(int process, MessagePtr message) override {
    message->header.source = index();
    network_.Send(index(), process, std::move(message), PeerState::kAlive);
  }

  MessagePtr Receive() override {
    for (int i = 0; i < size(); ++i) {
      next_sender_ = (next_sender_ + 1) % size();
      std::optional<Packet> packet = network_.Receive(next_sender_, index());
      if (!packet) continue;
      states_[next_sender_] = packet->state;
      if (packet->message != nullptr) return std::move(packet->message);
    }
    return nullptr;
  }

  BackendKind kind() const override { return BackendKind::kSharedMemory; }
  bool HasSent(MessageType /*type*/) override { return status().ok(); }

  std::optional<int> FindDeath(uint64_t /*round*/,
                               uint64_t /*number*/) const override {
    const auto dead = std::ranges::find(states_, PeerState::kDead);
    if (dead == states_.end()) return std::nullopt;
    return static_cast<int>(dead - states_.begin());
  }

  std::unique_ptr<Mover> CreateMover(const Call& call, int process,
                                     int channel) override {
    const bool sends = call.kind == CallKind::kSend;
    return std::make_unique<ThreadMover>(network_, call,
                                         sends ? index() : process,
                                         sends ? process : index(), channel);
  }

  absl::StatusOr<std::shared_ptr<Transport>> Branch(
      Coordinator& coordinator, const Membership* group,
      std::optional<BackendKind> /*backend*/) override {
    PARDEV_ASSIGN_OR_RETURN(const local::Attempt attempt,
                            local::TryBranch(coordinator, group));
    PARDEV_RETURN_IF_ERROR(attempt.status);
    return attempt.transport;
  }
  PeerState StateOf(int process) const override { return states_[process]; }

  void Close() override {
    for (const int distance : distances())
      network_.Send(index(), Ahead(distance), nullptr, PeerState::kClosed);
  }

  // As in MPI, the calls on a channel match by their order alone.
  absl::Status AllGather(Coordinator& coordinator, absl::Span<std::byte> bytes,
                         absl::Span<const int> parts) override {
    return coordinator.MoveData([&](Coordinator::AwaitData await) {
      const int channel = coordinator.generation();
      const uint64_t number = ++calls_[channel];
      std::vector<bool> done;
      return await([&] {
        return network_.Gather(index(), channel, number, bytes.data(), parts,
                               done);
      });
    });
  }

  std::unique_ptr<Backend> CreateBackend(Coordinator& coordinator,
                                         int rank) override;

 private:
  ThreadNetwork& network_;
  std::vector<PeerState> states_;
  std::map<int, uint64_t> calls_;  // By channel.
  int next_sender_ = 0;
};

class ThreadNetwork::ThreadBackend final : public Backend {
 public:
  explicit ThreadBackend(Coordinator& coordinator)
      : coordinator_(coordinator), membership_(coordinator.membership()) {}

  absl::string_view name() const override { return "threads"; }
  LocalTransfers* local_transfers() override { return nullptr; }

  absl::Status Prepare(const Call& call, std::byte* payload) override {
    Buffers::Post(call, payload);
    return absl::OkStatus();
  }

  absl::Status Move(const Call& call, CallContext& context) override {
    if (!MovesData(call)) return absl::OkStatus();
    if (call.kind != CallKind::kAllReduce &&
        call.kind != CallKind::kAllGather &&
        call.kind != CallKind::kBroadcast) {
      return absl::UnimplementedError("not in the test transport");
    }
    return context.RunOnLeader([&] { return GatherAndReduce(call, context); });
  }

 private:
  absl::Status GatherAndReduce(const Call& call, const CallContext& context) {
    std::vector<size_t> offsets = {0};
    std::vector<int> parts(membership_.processes());
    for (int rank = 0; rank < membership_.ranks(); ++rank) {
      size_t bytes = call.bytes;
      if (call.kind == CallKind::kAllGather)
        bytes = context.RowsOf(rank).size * call.row_bytes;
      if (call.kind == CallKind::kBroadcast && rank != call.peer) bytes = 0;
      offsets.push_back(offsets.back() + bytes);
      parts[membership_.ProcessOf(rank)] += static_cast<int>(bytes);
    }
    Bytes all(offsets.back());
    std::vector<std::byte*> outputs;
    for (int rank = 0; rank < context.size(); ++rank) {
      const Buffers buffers = context.BuffersOf(rank);
      const size_t* offset = &offsets[membership_.first_rank() + rank];
      std::copy_n(buffers.input, offset[1] - offset[0], all.data() + offset[0]);
      outputs.push_back(buffers.output);
    }
    PARDEV_RETURN_IF_ERROR(
        coordinator_.transport().AllGather(coordinator_, BytesOf(all), parts));
    if (!Reduces(call.kind)) {
      for (std::byte* output : outputs) std::ranges::copy(all, output);
      return absl::OkStatus();
    }
    std::vector<const std::byte*> inputs(membership_.ranks());
    for (size_t rank = 0; rank < inputs.size(); ++rank)
      inputs[rank] = &all[offsets[rank]];
    ReduceElements({call.dtype, call.reduction, inputs, outputs,
                    call.bytes / ElementSize(call.dtype)});
    return absl::OkStatus();
  }

  Coordinator& coordinator_;
  const Membership& membership_;
};

std::unique_ptr<Backend> ThreadNetwork::ThreadTransport::CreateBackend(
    Coordinator& coordinator, int /*rank*/) {
  return std::make_unique<ThreadBackend>(coordinator);
}

ThreadNetwork::ThreadNetwork(int size, absl::Duration max_delay, uint64_t seed)
    : size_(size),
      max_delay_(max_delay),
      versions_(size, kProtocolVersion),
      transport_mutexes_(size),
      random_(seed),
      links_(size * size),
      cut_off_(size),
      messages_left_(size, std::numeric_limits<int>::max()) {}

absl::StatusOr<std::shared_ptr<Coordinator>> ThreadNetwork::Connect(
    const ProcessGroup& processes, const JoinRequest& request,
    absl::Duration timeout) {
  const int index = processes.index();
  uint64_t number = 0;
  const auto exchange = [&](absl::Span<std::byte> bytes,
                            absl::Span<const int> parts) {
    std::vector<bool> done;
    ++number;
    for (Poller poller;
         !Gather(index, kJoinChannel, number, bytes.data(), parts, done);) {
      if (liveness_check_) PARDEV_RETURN_IF_ERROR(liveness_check_());
      if (!poller.Pause(timeout))
        return absl::DeadlineExceededError("not all have joined");
    }
    return absl::OkStatus();
  };
  PARDEV_RETURN_IF_ERROR(ExchangeVersions(size_, exchange, versions_[index]));
  PARDEV_ASSIGN_OR_RETURN(Membership membership,
                          ExchangeMembership(index, size_, request, exchange));
  return std::make_shared<Coordinator>(
      std::make_shared<ThreadTransport>(*this, index), std::move(membership));
}

void ThreadNetwork::SetCutOff(int process, bool cut_off) {
  const std::scoped_lock lock(mutex_);
  cut_off_[process] = cut_off;
}

void ThreadNetwork::KillAfter(int process, int messages) {
  const std::scoped_lock lock(mutex_);
  messages_left_[process] = messages;
  if (messages == 0) Kill(process);
}

bool ThreadNetwork::IsDead(int process) {
  const std::scoped_lock lock(mutex_);
  return messages_left_[process] == 0;
}

bool ThreadNetwork::IsLost(int from, int to) const {
  return cut_off_[from] || cut_off_[to] || messages_left_[from] == 0 ||
         messages_left_[to] == 0;
}

void ThreadNetwork::Enqueue(int from, int to, MessagePtr message,
                            PeerState state) {
  const auto delay =
      absl::ToChronoNanoseconds(max_delay_ * (random_() % 101) / 100);
  links_[(from * size_) + to].push_back(
      {Clock::now() + delay, std::move(message), state});
}

void ThreadNetwork::Kill(int process) {
  for (int to = 0; to < size_; ++to) {
    if (to != process) Enqueue(process, to, nullptr, PeerState::kDead);
  }
}

void ThreadNetwork::Send(int from, int to, MessagePtr message,
                         PeerState state) {
  const std::scoped_lock lock(mutex_);
  if (IsLost(from, to)) return;
  Enqueue(from, to, std::move(message), state);
  if (state == PeerState::kAlive && --messages_left_[from] == 0) Kill(from);
}

std::optional<ThreadNetwork::Packet> ThreadNetwork::Receive(int from, int to) {
  const std::scoped_lock lock(mutex_);
  std::deque<Packet>& link = links_[(from * size_) + to];
  if (link.empty() || link.front().due > Clock::now() ||
      messages_left_[to] == 0)
    return std::nullopt;
  Packet packet = std::move(link.front());
  link.pop_front();
  return packet;
}

void ThreadNetwork::Post(int from, int to, const DataKey& key, Bytes bytes) {
  const std::scoped_lock lock(mutex_);
  if (!IsLost(from, to)) data_.emplace(key, std::move(bytes));
}

bool ThreadNetwork::Take(const DataKey& key, std::byte* to) {
  const std::scoped_lock lock(mutex_);
  const auto found = data_.lower_bound(key);
  if (found == data_.end() || found->first != key) return false;
  std::ranges::copy(found->second, to);
  data_.erase(found);
  return true;
}

bool ThreadNetwork::Gather(int process, int channel, uint64_t number,
                           std::byte* bytes, absl::Span<const int> parts,
                           std::vector<bool>& done) {
  const bool is_first_poll = done.empty();
  done.resize(size_);
  for (int peer = 0; peer < size_; bytes += parts[peer++]) {
    for (int to = 0; is_first_poll && peer == process && to < size_; ++to) {
      if (to != process)
        Post(process, to, {channel, process, to, number},
             {bytes, bytes + parts[peer]});
    }
    done[peer] = done[peer] || peer == process ||
                 Take({channel, peer, process, number}, bytes);
  }
  return std::ranges::count(done, true) == size_;
}

}  // namespace pardev::internal::distributed
