#include "collectives/mpi/reducer.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "collectives/call.h"
#include "collectives/mpi/data_channel.h"
#include "collectives/mpi/library.h"
#include "collectives/mpi/partial.h"
#include "collectives/shared_memory/reduce_kernel.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::mpi {
namespace {

// With fewer, a non-blocking all-reduce in Open MPI funnels all data through
// one process.
constexpr int kFewestForNative = 4;

// A peer on this host reads what is packed, and between distant cores that is
// far quicker from memory than from a cache. Near ones lose by it, but little
// in a call this large.
constexpr size_t kBypassCacheBytes = 8 << 20;

struct NativeReduction {
  Handle type;
  Handle operation;
};

// MPI's minimum and maximum may drop NaN, and some releases get them wrong for
// unsigned types or saturate the sums of short integers.
std::optional<NativeReduction> FindNative(const Library& mpi,
                                          const Partial& partial) {
  const DType dtype = partial.dtype();
  if (ElementSize(dtype) < 4) return std::nullopt;
  const bool is_long = ElementSize(dtype) == 8;
  Handle type = is_long ? mpi.int64 : mpi.int32;
  if (IsFloat(dtype)) type = is_long ? mpi.float64 : mpi.float32;
  switch (partial.reduction()) {
    case Reduction::kMin:
    case Reduction::kMax:
      if (dtype != DType::kInt32 && dtype != DType::kInt64) return std::nullopt;
      return {
          {type, partial.reduction() == Reduction::kMin ? mpi.min : mpi.max}};
    case Reduction::kProd:
      return {{type, mpi.prod}};
    case Reduction::kAnd:
      return {{type, mpi.band}};
    case Reduction::kOr:
      return {{type, mpi.bor}};
    case Reduction::kXor:
      return {{type, mpi.bxor}};
    default:
      return {{type, mpi.sum}};
  }
}

}  // namespace

absl::string_view Reducer::Plan(const Call& call) {
  call_ = &call;
  width_ = element_bytes_ = ElementSize(call.dtype);
  partial_.reset();
  if (IsInline(call)) {
    route_ = Route::kInline;
    return "with_the_vote";
  }
  const Partial partial(call.dtype, call.reduction, membership_.ranks());
  const bool rounds = IsFloat(call.dtype) &&
                      call.reduction != Reduction::kMin &&
                      call.reduction != Reduction::kMax;
  // Partial has no form for complex numbers, so they go in rank order.
  const bool any_order = !(deterministic_ && rounds) && !IsComplex(call.dtype);
  const bool combines = any_order && membership_.most_local_ranks() > 1;
  const bool is_native =
      membership_.processes() >= kFewestForNative && any_order &&
      (combines || !partial.is_wider()) &&
      FindNative(MpiTransport::Of(coordinator_).library(), partial);
  if (combines || is_native) {
    partial_ = partial;
    width_ = partial.bytes();
  }
  if (is_native) {
    route_ = Route::kNative;
    return "mpi_native";
  }
  // Two processes send as much either way, and this saves a step.
  const bool one_shot =
      membership_.processes() == 2 || call.kind == CallKind::kReduceScatter;
  route_ = one_shot ? Route::kOneShot : Route::kTwoShot;
  return one_shot ? "one_shot" : "two_shot";
}

absl::Status Reducer::Run(const LocalBuffers& buffers) {
  buffers_ = &buffers;
  if (route_ == Route::kInline) {
    ReduceInline();
    return absl::OkStatus();
  }
  const int processes = membership_.processes();
  const size_t copies = partial_ ? 1 : membership_.most_local_ranks();
  const size_t slices = processes == 2 ? 1 : processes;
  step_ = std::max<int64_t>(
      1, PieceBytes(membership_) / (width_ * copies * slices));
  int64_t longest = 0;
  for (int process = 0; process < processes; ++process) {
    longest = std::max(longest, ShareOf(process).size);
  }
  for (done_ = 0; done_ < longest; done_ += step_) {
    PARDEV_RETURN_IF_ERROR(route_ == Route::kNative ? ReduceNatively()
                                                    : Shuffle());
  }
  return absl::OkStatus();
}

Shard Reducer::ShardOfRank(int rank) const {
  const Shard rows = ShardOf(call_->rows(), rank, membership_.ranks());
  const auto row = static_cast<int64_t>(call_->row_bytes / element_bytes_);
  return {rows.begin * row, rows.size * row};
}

// The elements that `process` reduces.
Shard Reducer::ShareOf(int process) const {
  if (call_->kind == CallKind::kReduceScatter) {
    const int first = membership_.FirstRankOf(process);
    const int64_t begin = ShardOfRank(first).begin;
    const Shard last = ShardOfRank(first + membership_.RanksOf(process) - 1);
    return {begin, last.begin + last.size - begin};
  }
  const auto count = static_cast<int64_t>(call_->bytes / element_bytes_);
  if (route_ == Route::kTwoShot || route_ == Route::kNative) {
    return ShardOf(count, process, membership_.processes());
  }
  const bool has_output = call_->kind == CallKind::kAllReduce ||
                          process == membership_.ProcessOf(call_->peer);
  return {0, has_output ? count : 0};
}

Shard Reducer::SliceOf(int process) const {
  const Shard share = ShareOf(process);
  const int64_t skipped = std::min(done_, share.size);
  return {share.begin + skipped, std::min(step_, share.size - skipped)};
}

size_t Reducer::CopiesFrom(int process) const {
  return partial_ ? 1 : membership_.RanksOf(process);
}

void Reducer::ReduceInline() {
  const Shard share = ShareOf(membership_.index());
  sources_.clear();
  for (int process = 0; process < membership_.processes(); ++process) {
    if (process == membership_.index()) {
      AddLocalSources(share);
      continue;
    }
    const std::byte* first =
        coordinator_.InlinePayloadOf(process) + (share.begin * width_);
    for (int i = 0; i < membership_.RanksOf(process); ++i) {
      sources_.push_back(first + (i * call_->bytes));
    }
  }
  Deliver(share);
}

absl::Status Reducer::ReduceNatively() {
  const int processes = membership_.processes();
  const auto bytes_of = [&](int process) {
    return SliceOf(process).size * width_;
  };
  channel_.out().Lay(processes, bytes_of);
  channel_.in().Lay(processes, bytes_of);
  for (int process = 0; process < processes; ++process) {
    Pack(SliceOf(process), channel_.out()[process]);
  }
  const NativeReduction native =
      *FindNative(MpiTransport::Of(coordinator_).library(), *partial_);
  PARDEV_RETURN_IF_ERROR(channel_.Reduce(
      call_->kind, membership_.ProcessOf(call_->peer), native.type,
      ElementSize(partial_->dtype()), native.operation));
  if (call_->kind == CallKind::kReduceScatter) {
    sources_.assign(1, channel_.in()[0]);
    Deliver(SliceOf(membership_.index()));
    return absl::OkStatus();
  }
  for (int process = 0; process < processes; ++process) {
    sources_.assign(1, channel_.in()[process]);
    Deliver(SliceOf(process));
  }
  return absl::OkStatus();
}

// Brings each process its slice of all inputs, and reduces that in rank order.
absl::Status Reducer::Shuffle() {
  const int processes = membership_.processes();
  const int self = membership_.index();
  const Shard own = SliceOf(self);
  channel_.out().Lay(processes, [&](int process) {
    return process == self ? 0
                           : CopiesFrom(self) * SliceOf(process).size * width_;
  });
  channel_.in().Lay(processes, [&](int process) {
    return process == self && !partial_
               ? 0
               : CopiesFrom(process) * own.size * width_;
  });
  for (int process = 0; process < processes; ++process) {
    if (process != self) Pack(SliceOf(process), channel_.out()[process]);
  }
  PARDEV_RETURN_IF_ERROR(channel_.AllToAll());

  const bool sent_own = processes == 2 && call_->kind == CallKind::kAllReduce;
  if (partial_ && !sent_own) Pack(own, channel_.in()[self]);
  sources_.clear();
  for (int process = 0; process < processes; ++process) {
    if (process == self && !partial_) {
      AddLocalSources(own);
    } else if (process == self && sent_own) {
      sources_.push_back(channel_.out()[1 - self]);
    } else {
      for (size_t i = 0; i < CopiesFrom(process); ++i) {
        sources_.push_back(channel_.in()[process] + (i * own.size * width_));
      }
    }
  }
  if (route_ == Route::kTwoShot) return HandRound();
  Deliver(own);
  return absl::OkStatus();
}

// Reduces sources_, and gives every process the results of all.
absl::Status Reducer::HandRound() {
  Parts& results = channel_.out();
  results.Lay(membership_.processes(), [&](int process) {
    return SliceOf(process).size * element_bytes_;
  });
  targets_.assign(1, results[membership_.index()]);
  Produce(SliceOf(membership_.index()).size);
  PARDEV_RETURN_IF_ERROR(channel_.AllGather());
  for (int process = 0; process < membership_.processes(); ++process) {
    const Shard slice = SliceOf(process);
    AimAtOutputs(slice);
    for (std::byte* target : targets_) {
      std::memcpy(target, results[process], slice.size * element_bytes_);
    }
  }
  return absl::OkStatus();
}

// Writes what travels of this process's inputs. Overwrites sources_.
void Reducer::Pack(Shard slice, std::byte* to) {
  sources_.clear();
  AddLocalSources(slice);
  if (partial_) {
    partial_->Combine(sources_, slice.size, to);
    return;
  }
  const bool bypass_cache =
      membership_.on_one_host() && call_->bytes >= kBypassCacheBytes;
  for (const std::byte* source : sources_) {
    // Of one input, that is a copy.
    ReduceElements({.dtype = call_->dtype,
                    .reduction = call_->reduction,
                    .inputs = {&source, 1},
                    .outputs = {&to, 1},
                    .count = static_cast<size_t>(slice.size),
                    .bypass_cache = bypass_cache});
    to += slice.size * width_;
  }
}

void Reducer::AddLocalSources(Shard slice) {
  for (const std::byte* input : buffers_->inputs) {
    sources_.push_back(input + (slice.begin * element_bytes_));
  }
}

// Reduces sources_, which hold `slice`, into the outputs that it belongs in.
void Reducer::Deliver(Shard slice) {
  if (call_->kind != CallKind::kReduceScatter) {
    AimAtOutputs(slice);
    Produce(slice.size);
    return;
  }
  for (int i = 0; i < membership_.local_ranks(); ++i) {
    const Shard shard = ShardOfRank(membership_.first_rank() + i);
    const int64_t begin = std::max(shard.begin, slice.begin);
    const int64_t count =
        std::min(shard.begin + shard.size, slice.begin + slice.size) - begin;
    if (count <= 0) continue;
    targets_.assign(
        1, buffers_->outputs[i] + ((begin - shard.begin) * element_bytes_));
    Produce(count);
    for (const std::byte*& source : sources_) source += count * width_;
  }
}

void Reducer::AimAtOutputs(Shard slice) {
  targets_.clear();
  for (std::byte* output : buffers_->outputs) {
    if (output != nullptr) {
      targets_.push_back(output + (slice.begin * element_bytes_));
    }
  }
}

// Reduces `count` elements of sources_ into every one of targets_.
void Reducer::Produce(size_t count) {
  if (count == 0 || targets_.empty()) return;
  if (!partial_ || (partial_->is_plain() && sources_.size() > 1)) {
    ReduceElements({call_->dtype, call_->reduction, sources_, targets_, count});
    return;
  }
  const std::byte* total = sources_[0];
  if (sources_.size() > 1) {
    std::byte* sum = total_.Reserve(count * width_);
    ReduceElements({partial_->dtype(),
                    partial_->reduction(),
                    sources_,
                    {&sum, 1},
                    count * partial_->lanes()});
    total = sum;
  }
  partial_->Finish(total, count, targets_[0]);
  for (size_t i = 1; i < targets_.size(); ++i) {
    std::memcpy(targets_[i], targets_[0], count * element_bytes_);
  }
}

}  // namespace pardev::internal::mpi
