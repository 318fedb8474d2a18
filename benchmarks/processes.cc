// Collectives between the processes of a launcher, through shared memory, timed
// as peers/mpi_collectives.cc times MPI's.

#include <cstddef>
#include <cstdint>
#include <fstream>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "benchmarks/harness.h"
#include "benchmarks/method.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/process_group.h"
#include "pardev/collectives/tensor_spec.h"

namespace pardev::benchmark {
namespace {

std::unique_ptr<Communicator> JoinWorld() {
  const ProcessGroup world = Check(ProcessGroup::World());
  if (world.size() == 1) Fail("start this group with pardev_run -n 2");
  return std::move(Check(CreateCommunicators(
      world, 1, {.backend = BackendKind::kSharedMemory}))[0]);
}

// Small, so that sums are exact.
float Element(int rank, int64_t index) {
  return static_cast<float>(((index % 83) + 1) * (rank + 1));
}

float SumOfElements(int ranks, int64_t index) {
  return Element((ranks * (ranks + 1) / 2) - 1, index);
}

TensorSpec Floats(int64_t count) { return {DType::kFloat32, {count}}; }

// Both buffers have `bytes`, and start with this rank's elements. Afterwards
// the first `results` of the output must be as `expected` says.
template <typename Call, typename Expected>
void TimeCollective(Communicator& peers, const char* name, size_t bytes,
                    int64_t results, Call call, Expected expected) {
  std::vector<float> input(bytes / sizeof(float));
  for (int64_t i = 0; float& value : input) value = Element(peers.rank(), i++);
  std::vector<float> output = input;
  const double micros = MedianMicros(
      peers.size() == kCrowdedRanks ? kCrowdedIterations : IterationsFor(bytes),
      [&] { Check(call(input.data(), output.data())); },
      [&] { Check(peers.Barrier()); });
  for (int64_t i = 0; i < results; ++i) {
    if (output[i] != expected(i)) {
      Fail(absl::StrCat("wrong ", name, " of ", bytes, " bytes"));
    }
  }
  if (peers.rank() == 0) Report(name, bytes, micros);
}

void TimeProcessSum(Communicator& peers, size_t bytes) {
  const auto count = static_cast<int64_t>(bytes / sizeof(float));
  const TensorSpec spec = Floats(count);
  TimeCollective(
      peers, "all_reduce", bytes, count,
      [&](const float* in, float* out) {
        return peers.AllReduce(in, out, spec);
      },
      [&](int64_t i) { return SumOfElements(peers.size(), i); });
}

void TimeOthers(Communicator& peers, size_t bytes) {
  const auto block = static_cast<int64_t>(bytes / sizeof(float) / peers.size());
  const int64_t count = block * peers.size();
  const int64_t own = block * peers.rank();
  const TensorSpec part = Floats(block);
  const TensorSpec whole = Floats(count);
  const auto sender = [&](int64_t i) { return static_cast<int>(i / block); };
  TimeCollective(
      peers, "all_gather", bytes, count,
      [&](const float* in, float* out) {
        return peers.AllGather(in, out, part);
      },
      [&](int64_t i) { return Element(sender(i), i % block); });
  TimeCollective(
      peers, "reduce_scatter", bytes, block,
      [&](const float* in, float* out) {
        return peers.ReduceScatter(in, out, whole);
      },
      [&](int64_t i) { return SumOfElements(peers.size(), own + i); });
  TimeCollective(
      peers, "broadcast", bytes, count,
      [&](const float*, float* out) {
        return peers.Broadcast(out, out, whole, 0);
      },
      [&](int64_t i) { return Element(0, i); });
  TimeCollective(
      peers, "all_to_all", bytes, count,
      [&](const float* in, float* out) {
        return peers.AllToAll(in, out, whole);
      },
      [&](int64_t i) { return Element(sender(i), own + (i % block)); });
}

// The sum of `field`, such as "Rss:", over this process's writable shared
// mappings, which hold its peers' staging too.
double SharedKibibytes(const std::string& field) {
  std::ifstream words("/proc/self/smaps");
  double total = 0;
  bool shared = false;
  for (std::string word; words >> word;) {
    shared |= word == "rw-s";
    if (double size = 0; word == field && std::exchange(shared, false)) {
      words >> size;
      total += size;
    }
  }
  return total;
}

}  // namespace

void BenchmarkProcessAllReduce() {
  const std::unique_ptr<Communicator> peers = JoinWorld();
  if (peers->size() == kCrowdedRanks) {
    TimeProcessSum(*peers, kCrowdedBytes);
    return;
  }
  for (const size_t bytes : kSizes) {
    TimeProcessSum(*peers, bytes);
    if (peers->rank() == 0) {
      Report("mapped", bytes, SharedKibibytes("Size:") / peers->size());
      Report("touched", bytes, SharedKibibytes("Rss:") / peers->size());
    }
  }
}

void BenchmarkProcessOthers() {
  const std::unique_ptr<Communicator> peers = JoinWorld();
  for (const size_t bytes : kOtherSizes) TimeOthers(*peers, bytes);
}

}  // namespace pardev::benchmark
