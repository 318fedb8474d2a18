#include "tools/perf/meter.h"

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/tensor.h"
#include "tools/perf/collective.h"
#include "tools/perf/gpu_stream.h"
#include "tools/perf/options.h"
#include "tools/perf/values.h"

namespace pardev::perf {
namespace {

using Clock = std::chrono::steady_clock;

double Micros(Clock::duration duration) {
  return std::chrono::duration<double, std::micro>(duration).count();
}

// A percentile needs more samples than the default 20 iterations. Latency gets
// up to this many, as far as they fit in this time.
constexpr double kWantedSamples = 1000;
constexpr double kSamplingMicros = 20'000;

// Copies are no collectives, so a long run of them would count as a hang. The
// ranks meet after this many bytes, which take far longer than a barrier.
constexpr size_t kBytesBetweenBarriers = 64 << 20;
constexpr size_t kLeastCopyBytes = 256;

double Percentile(const std::vector<double>& sorted, size_t percent) {
  return sorted[(((sorted.size() * percent) + 99) / 100) - 1];
}

}  // namespace

absl::Status Meter::Prepare(const Case& largest) {
  const Call call(largest, replica_.rank(), replica_.size());
  input_ = output_ = {};
  capacity_ = call.bytes();
  std::vector<std::byte> bytes(capacity_);
  FillInput(call, 0, bytes.data());
  PARDEV_ASSIGN_OR_RETURN(input_, Upload(largest.dtype, bytes));
  PARDEV_ASSIGN_OR_RETURN(output_, Upload(largest.dtype, bytes));
  for (int i = 0; i < options_.warmups; ++i) {
    PARDEV_RETURN_IF_ERROR(Run(call, false, input_.data, output_.data));
  }
  return Wait();
}

absl::StatusOr<Row> Meter::Measure(const Case& of) {
  Row row = {Call(of, replica_.rank(), replica_.size())};
  const size_t bytes = row.call.bytes();
  PARDEV_ASSIGN_OR_RETURN(row.out_of_place, TimeAndCheck(row.call, false));
  PARDEV_ASSIGN_OR_RETURN(row.in_place, TimeAndCheck(row.call, true));
  PARDEV_RETURN_IF_ERROR(MeasureLatency(row));
  size_t copied = 0;
  const auto copy = [&](size_t offset) {
    PARDEV_RETURN_IF_ERROR(Copy(offset, bytes));
    copied += std::max(bytes, kLeastCopyBytes);
    if (copied < kBytesBetweenBarriers) return absl::OkStatus();
    copied = 0;
    return communicator_.Barrier();
  };
  PARDEV_ASSIGN_OR_RETURN(row.copy_time, Time(bytes, Blocking::kAtEnd, copy));
  return row;
}

absl::StatusOr<Meter::Buffer> Meter::Upload(
    DType dtype, const std::vector<std::byte>& bytes) {
  const auto count = static_cast<int64_t>(bytes.size() / ElementSize(dtype));
  PARDEV_ASSIGN_OR_RETURN(Tensor tensor,
                          memory_.CopyFromHost({dtype, {count}}, bytes));
  auto* data = static_cast<std::byte*>(const_cast<void*>(tensor->data()));
  return Buffer{std::move(tensor), data};
}

// In place, `output` is the one buffer.
absl::Status Meter::Run(const Call& call, bool in_place, const std::byte* input,
                        std::byte* output) {
  if (in_place && call.works_in_place()) {
    input = output + call.in_place_input_offset();
    output += call.in_place_output_offset();
  }
  return call.Run(communicator_, input, output);
}

absl::Status Meter::Copy(size_t offset, size_t bytes) {
  std::byte* const to = output_.data + offset;
  const std::byte* const from = input_.data + offset;
  if (const std::optional<int> gpu = memory_.traits().cuda_device) {
    return CopyOnGpu(*gpu, to, from, bytes);
  }
  if (bytes != 0) std::memcpy(to, from, bytes);
  return absl::OkStatus();
}

absl::Status Meter::Wait() {
  const std::optional<int> gpu = memory_.traits().cuda_device;
  return gpu ? WaitForGpu(*gpu) : absl::OkStatus();
}

absl::Status Meter::Barrier() {
  PARDEV_RETURN_IF_ERROR(Wait());
  PARDEV_RETURN_IF_ERROR(communicator_.Barrier());
  return Wait();
}

// Calls move on through the buffers, so small sizes do not stay in the cache.
size_t Meter::NextOffset(size_t bytes) {
  if (offset_ + bytes > capacity_) offset_ = 0;
  return std::exchange(offset_, offset_ + bytes);
}

absl::StatusOr<Timing> Meter::TimeAndCheck(const Call& call, bool in_place) {
  Timing timing;
  const auto run = [&](size_t offset) {
    return Run(call, in_place, input_.data + offset, output_.data + offset);
  };
  PARDEV_ASSIGN_OR_RETURN(timing.time,
                          Time(call.bytes(), options_.blocking, run));
  if (options_.checks == 0 || (in_place && !call.works_in_place())) {
    return timing;
  }
  int64_t worst = 0;
  for (int seed = 0; seed < options_.checks; ++seed) {
    PARDEV_ASSIGN_OR_RETURN(const int64_t wrong, Check(call, in_place, seed));
    worst = std::max(worst, wrong);
  }
  PARDEV_ASSIGN_OR_RETURN(const std::vector<double> counts,
                          Gather(static_cast<double>(worst)));
  // A back end that is wrong may have spoiled these counts too.
  timing.wrong = std::max(
      worst, static_cast<int64_t>(std::reduce(counts.begin(), counts.end())));
  return timing;
}

absl::StatusOr<double> Meter::Time(size_t bytes, Blocking blocking,
                                   Action action) {
  offset_ = 0;
  for (int i = 0; i < options_.warmups; ++i) {
    PARDEV_RETURN_IF_ERROR(action(NextOffset(bytes)));
  }
  PARDEV_RETURN_IF_ERROR(Barrier());
  Clock::time_point start = Clock::now();
  for (int i = 0; i < options_.iterations; ++i) {
    for (int j = 0; j < options_.aggregated; ++j) {
      PARDEV_RETURN_IF_ERROR(action(NextOffset(bytes)));
      if (blocking == Blocking::kWait) PARDEV_RETURN_IF_ERROR(Wait());
      if (blocking == Blocking::kWaitAndBarrier) {
        PARDEV_RETURN_IF_ERROR(Barrier());
      }
    }
    if (blocking == Blocking::kUntimedBarrier) {
      PARDEV_RETURN_IF_ERROR(Wait());
      const Clock::time_point paused = Clock::now();
      PARDEV_RETURN_IF_ERROR(Barrier());
      start += Clock::now() - paused;
    }
  }
  PARDEV_RETURN_IF_ERROR(Wait());
  return OverRanks(Micros(Clock::now() - start) / options_.iterations /
                   options_.aggregated);
}

absl::Status Meter::MeasureLatency(Row& row) {
  const double affordable = kSamplingMicros / row.out_of_place.time;
  std::vector<double> samples(
      std::max(static_cast<size_t>(std::min(affordable, kWantedSamples)),
               static_cast<size_t>(options_.iterations)));
  offset_ = 0;
  PARDEV_RETURN_IF_ERROR(Barrier());
  for (double& micros : samples) {
    const size_t offset = NextOffset(row.call.bytes());
    const Clock::time_point start = Clock::now();
    PARDEV_RETURN_IF_ERROR(
        Run(row.call, false, input_.data + offset, output_.data + offset));
    PARDEV_RETURN_IF_ERROR(Wait());
    micros = Micros(Clock::now() - start);
  }
  row.algorithm = std::string(communicator_.last_algorithm());
  std::ranges::sort(samples);
  PARDEV_ASSIGN_OR_RETURN(row.median, OverRanks(Percentile(samples, 50)));
  PARDEV_ASSIGN_OR_RETURN(row.percentile_99,
                          OverRanks(Percentile(samples, 99)));
  return absl::OkStatus();
}

absl::StatusOr<int64_t> Meter::Check(const Call& call, bool in_place,
                                     uint64_t seed) {
  const DType dtype = call.of().dtype;
  std::vector<std::byte> bytes(call.bytes(), kPoison);
  Buffer output;
  if (!in_place) {
    PARDEV_ASSIGN_OR_RETURN(output, Upload(dtype, bytes));
  }
  FillInput(call, seed,
            bytes.data() + (in_place ? call.in_place_input_offset() : 0));
  PARDEV_ASSIGN_OR_RETURN(const Buffer input, Upload(dtype, bytes));
  if (in_place) output = input;
  PARDEV_RETURN_IF_ERROR(Run(call, in_place, input.data, output.data));
  PARDEV_RETURN_IF_ERROR(output.tensor->CopyToHost(absl::MakeSpan(bytes)));
  return CountWrong(
      call, seed,
      bytes.data() + (in_place ? call.in_place_output_offset() : 0));
}

absl::StatusOr<std::vector<double>> Meter::Gather(double value) {
  PARDEV_ASSIGN_OR_RETURN(const Tensor own,
                          MakeScalar(replica_.device(), value));
  PARDEV_ASSIGN_OR_RETURN(const Tensor all, replica_.AllGather(own));
  return ToVector<double>(all);
}

absl::StatusOr<double> Meter::OverRanks(double value) {
  PARDEV_ASSIGN_OR_RETURN(const std::vector<double> all, Gather(value));
  switch (options_.average) {
    case Average::kFirstRank:
      return all[0];
    case Average::kMin:
      return std::ranges::min(all);
    case Average::kMax:
      return std::ranges::max(all);
    case Average::kMean:
      break;
  }
  return std::reduce(all.begin(), all.end()) / replica_.size();
}

}  // namespace pardev::perf
