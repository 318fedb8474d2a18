#include "collectives/mpi/data_channel.h"

#include <algorithm>
#include <cstddef>
#include <memory>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "collectives/call.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/distributed/membership.h"
#include "collectives/mpi/library.h"
#include "device_thread/errors.h"
#include "device_thread/fork_guard.h"

namespace pardev::internal::mpi {
namespace {

// The messages in which bytes go to one process. MPI sends a short one at once,
// which for a few of them is faster than the handshake of a long one.
struct Fragments {
  // Just under Open MPI's limits for shared memory and for TCP.
  static constexpr int kShortOnOneHost = 3968;
  static constexpr int kShortOnNetwork = 60 << 10;

  static int StepFor(int total, bool on_one_host) {
    const int step = on_one_host ? kShortOnOneHost : kShortOnNetwork;
    const int most = on_one_host ? MpiTransport::kMaxRequests / 2 : 3;
    return total <= step * most ? step : total;
  }

  Fragments(int total, bool on_one_host)
      : bytes(total),
        step(StepFor(total, on_one_host)),
        count(total == 0 ? 0 : ((total - 1) / step) + 1) {}

  int SizeOf(int index) const { return std::min(step, bytes - (index * step)); }

  int bytes;
  int step;
  int count;
};

}  // namespace

// Each piece pays for a handshake, which on one host too costs more than a
// smaller piece would save by staying in the cache.
size_t PieceBytes(const Membership& membership) {
  return std::clamp(membership.processes() * size_t{64 << 10}, size_t{1} << 20,
                    size_t{256} << 20);
}

void Parts::Lay(int processes,
                absl::FunctionRef<size_t(int process)> bytes_of) {
  counts_.resize(processes);
  offsets_.resize(processes + 1);
  for (int process = 0; process < processes; ++process) {
    counts_[process] = static_cast<int>(bytes_of(process));
    offsets_[process + 1] = offsets_[process] + counts_[process];
  }
  memory_.Reserve(offsets_.back());
}

DataChannel::DataChannel(Coordinator& coordinator)
    : coordinator_(coordinator),
      mpi_(MpiTransport::Of(coordinator).library()),
      index_(coordinator.membership().index()),
      size_(coordinator.membership().processes()),
      stage_(std::make_unique<Stage>()) {}

absl::Status DataChannel::Perform(
    int requests, absl::FunctionRef<int(Handle, Handle*)> start) {
  absl::Status status = CatchExceptions([&] {
    return MpiTransport::Of(coordinator_)
        .Perform(coordinator_, requests, start);
  });
  if (!status.ok()) Abandon(std::exchange(stage_, std::make_unique<Stage>()));
  return status;
}

// Between two processes every collective is this, which MPI starts far sooner.
absl::Status DataChannel::Swap(const Parts& from, int part, Parts& to) {
  const int other = 1 - index_;
  const bool on_one_host = coordinator_.membership().on_one_host();
  const Fragments incoming(to.counts_[other], on_one_host);
  const Fragments outgoing(from.counts_[part], on_one_host);
  const auto start = [&](Handle channel, Handle* request) {
    int result = 0;
    for (int i = 0; i < outgoing.count && result == 0; ++i) {
      result = mpi_.isend(from[part] + (i * outgoing.step), outgoing.SizeOf(i),
                          mpi_.byte, other, 0, channel, request++);
    }
    for (int i = 0; i < incoming.count && result == 0; ++i) {
      result = mpi_.irecv(to[other] + (i * incoming.step), incoming.SizeOf(i),
                          mpi_.byte, other, 0, channel, request++);
    }
    return result;
  };
  return Perform(incoming.count + outgoing.count, start);
}

absl::Status DataChannel::AllToAll() {
  if (size_ == 2) return Swap(out(), 1 - index_, in());
  out().counts_[index_] = in().counts_[index_] = 0;
  return Perform(1, [&](Handle channel, Handle* request) {
    return mpi_.ialltoallv(out()[0], out().counts_.data(),
                           out().offsets_.data(), mpi_.byte, in()[0],
                           in().counts_.data(), in().offsets_.data(), mpi_.byte,
                           channel, request);
  });
}

absl::Status DataChannel::AllGather() {
  if (size_ == 2) return Swap(out(), index_, out());
  return Perform(1, [&](Handle channel, Handle* request) {
    return mpi_.iallgatherv(mpi_.in_place, 0, mpi_.byte, out()[0],
                            out().counts_.data(), out().offsets_.data(),
                            mpi_.byte, channel, request);
  });
}

absl::Status DataChannel::Broadcast(int root) {
  return Perform(1, [&](Handle channel, Handle* request) {
    return mpi_.ibcast(out()[root], out().counts_[root], mpi_.byte, root,
                       channel, request);
  });
}

absl::Status DataChannel::Reduce(CallKind kind, int root, Handle type,
                                 size_t type_bytes, Handle operation) {
  const auto count = static_cast<int>(out().offsets_.back() / type_bytes);
  for (int& part : out().counts_) part /= static_cast<int>(type_bytes);
  return Perform(1, [&](Handle channel, Handle* request) {
    if (kind == CallKind::kAllReduce) {
      return mpi_.iallreduce(out()[0], in()[0], count, type, operation, channel,
                             request);
    }
    if (kind == CallKind::kReduce) {
      return mpi_.ireduce(out()[0], in()[0], count, type, operation, root,
                          channel, request);
    }
    return mpi_.ireduce_scatter(out()[0], in()[0], out().counts_.data(), type,
                                operation, channel, request);
  });
}

}  // namespace pardev::internal::mpi
