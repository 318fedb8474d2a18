// The floor under a float32 sum between two processes whose buffers are
// private: out of place, staged through a mapping, with no checks, timeouts or
// sleeping. Reports the best of two methods and several sizes of piece.

#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <iterator>
#include <limits>
#include <vector>

#include "benchmarks/method.h"

namespace {

namespace benchmark = pardev::benchmark;

// In elements.
constexpr size_t kPieces[] = {2 << 10, 8 << 10, 32 << 10, 128 << 10};
constexpr size_t kTiny = 14;
constexpr int kSlots = 4;

struct alignas(4096) Slot {
  std::atomic<uint64_t> step;
  float tiny[kTiny];  // In the cache line of `step`.
  alignas(64) float data[kPieces[std::size(kPieces) - 1]];
};

struct Mapping {
  Slot slots[2][kSlots];
};

[[noreturn]] void Fail(const char* why) {
  std::fprintf(stderr, "bare_processes: %s\n", why);
  std::_Exit(EXIT_FAILURE);
}

class Rank {
 public:
  Rank(Mapping& mapping, int rank) : mapping_(mapping), rank_(rank) {}

  void Barrier() {
    SlotOf(rank_, step_ + 1).step.store(step_ + 1, std::memory_order_release);
    const Slot& theirs = SlotOf(1 - rank_, ++step_);
    for (unsigned spins = 1;
         theirs.step.load(std::memory_order_acquire) < step_; ++spins) {
      if (spins % (1 << 14) == 0) sched_yield();  // For a crowded machine.
    }
  }

  // Each rank stages all of its input, and sums all elements.
  void OneShot(const float* in, float* out, size_t count, size_t piece) {
    const auto payload = [&](Slot& slot) {
      return count <= kTiny ? slot.tiny : slot.data;
    };
    for (size_t at = 0; at < count; at += piece) {
      const size_t size = std::min(piece, count - at);
      std::copy_n(in + at, size, payload(SlotOf(rank_, step_ + 1)));
      Barrier();
      const float* const theirs = payload(SlotOf(1 - rank_, step_));
#pragma GCC ivdep
      for (size_t i = 0; i < size; ++i) out[at + i] = in[at + i] + theirs[i];
    }
  }

  // Each rank stages the peer's half, and the peer leaves the sum in its place.
  // `count` is even.
  void TwoShot(const float* in, float* out, size_t count, size_t piece) {
    for (size_t at = 0; at < count; at += 2 * piece) {
      const size_t half = std::min(piece, (count - at) / 2);
      const size_t own = at + (rank_ * half);
      const size_t other = at + ((1 - rank_) * half);
      float* const mine = SlotOf(rank_, step_ + 1).data;
      float* const theirs = SlotOf(1 - rank_, step_ + 1).data;
      std::copy_n(in + other, half, mine);
      Barrier();
#pragma GCC ivdep
      for (size_t i = 0; i < half; ++i) {
        out[own + i] = theirs[i] = in[own + i] + theirs[i];
      }
      Barrier();
      std::copy_n(mine, half, out + other);
    }
  }

 private:
  Slot& SlotOf(int rank, uint64_t step) {
    return mapping_.slots[rank][step % kSlots];
  }

  Mapping& mapping_;
  const int rank_;
  uint64_t step_ = 0;
};

float ValueAt(size_t index, int rank) {
  return static_cast<float>(((index * (3 + (4 * rank))) % 65521) + 1);
}

double BestMicros(Rank& self, int rank, size_t bytes) {
  const size_t count = bytes / sizeof(float);
  std::vector<float> input(count);
  std::vector<float> output(count);
  for (size_t i = 0; i < count; ++i) input[i] = ValueAt(i, rank);
  double best = std::numeric_limits<double>::infinity();
  for (const auto method : {&Rank::OneShot, &Rank::TwoShot}) {
    for (const size_t piece : kPieces) {
      std::ranges::fill(output, 0);
      const double micros = benchmark::MedianMicros(
          benchmark::IterationsFor(bytes),
          [&] { (self.*method)(input.data(), output.data(), count, piece); },
          [&] { self.Barrier(); });
      best = std::min(best, micros);
      for (size_t i = 0; i < count; ++i) {
        if (output[i] != ValueAt(i, 0) + ValueAt(i, 1)) Fail("wrong sum");
      }
      if (piece >= count) break;
    }
  }
  return best;
}

// As the launchers of both MPIs do.
void BindToOwnCpu(int rank) {
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) != 0) return;
  for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &cpus) && seen++ != rank) CPU_CLR(cpu, &cpus);
  }
  sched_setaffinity(0, sizeof cpus, &cpus);
}

void RunRank(Mapping& mapping, int rank) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  BindToOwnCpu(rank);
  Rank self(mapping, rank);
  for (const size_t bytes : benchmark::kSizes) {
    const double micros = BestMicros(self, rank, bytes);
    if (rank == 0) benchmark::Report("bare_processes", bytes, micros);
  }
}

}  // namespace

int main() {
  void* const mapping = mmap(nullptr, sizeof(Mapping), PROT_READ | PROT_WRITE,
                             MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) Fail("cannot map memory");
  for (const int rank : {0, 1}) {
    const pid_t child = fork();
    if (child < 0) Fail("cannot fork");
    if (child > 0) continue;
    RunRank(*static_cast<Mapping*>(mapping), rank);
    return 0;
  }
  for (int status = 0; wait(&status) > 0;) {
    if (status != 0) Fail("a rank failed");
  }
}
