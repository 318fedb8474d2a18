#include "pardev/training/batches.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "pardev/collectives/tensor_spec.h"

namespace pardev {
namespace {

// A random permutation that takes no memory, and any of whose elements costs
// the same: a Feistel network, applied until its result is in range.
//
// Checkpoints hold positions in it, so it must never change. It is defined in
// docs/training.md.
class Permutation {
 public:
  Permutation(uint64_t size, uint64_t seed, uint64_t epoch)
      : size_(size),
        half_bits_(
            std::max(kMinHalfBits,
                     (static_cast<int>(std::bit_width(size - 1)) + 1) / 2)) {
    uint64_t key = Mix(seed) + epoch;
    for (uint64_t& round_key : keys_) round_key = key = Mix(key);
  }

  uint64_t operator()(uint64_t index) const {
    const uint64_t mask = (uint64_t{1} << half_bits_) - 1;
    do {
      uint64_t high = index >> half_bits_;
      uint64_t low = index & mask;
      for (const uint64_t key : keys_) {
        high = std::exchange(low, high ^ (Mix(key ^ low) & mask));
      }
      index = (high << half_bits_) | low;
    } while (index >= size_);
    return index;
  }

 private:
  static constexpr int kRounds = 8;
  // A narrower network favours some orders.
  static constexpr int kMinHalfBits = 4;

  // The output of SplitMix64 in state `x`.
  static uint64_t Mix(uint64_t x) {
    x += 0x9E3779B97F4A7C15;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    return x ^ (x >> 31);
  }

  uint64_t size_;
  int half_bits_;
  std::array<uint64_t, kRounds> keys_ = {};
};

}  // namespace

absl::StatusOr<Batches> Batches::Create(const BatchOptions& options,
                                        DataPosition position) {
  if (options.examples <= 0 || options.batch_size <= 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("examples and batch_size must be positive, but are ",
                     options.examples, " and ", options.batch_size));
  }
  if (position.epoch < 0 || position.epoch > kMaxElements ||
      position.offset < 0 || position.offset >= options.examples) {
    return absl::InvalidArgumentError(absl::StrCat(
        "offset ", position.offset, " of epoch ", position.epoch,
        " is outside a data set of ", options.examples, " examples"));
  }
  return Batches(options, position);
}

int64_t Batches::size() const {
  return std::min(options_.batch_size, options_.examples - position_.offset);
}

BatchShard Batches::ShardFor(int rank, int replicas) const {
  BatchShard result = {.global_size = size()};
  if (rank < 0 || rank >= replicas) return result;
  const Shard shard = ShardOf(size(), rank, replicas);
  result.first = shard.begin;
  result.rows.resize(shard.size);
  const Permutation order(options_.examples, options_.seed, position_.epoch);
  int64_t place = position_.offset + shard.begin;
  for (int64_t& row : result.rows) {
    row = options_.shuffle ? static_cast<int64_t>(order(place)) : place;
    ++place;
  }
  return result;
}

void Batches::Advance() {
  position_.offset += size();
  if (position_.offset == options_.examples) {
    position_ = {.epoch = position_.epoch + 1};
  }
}

}  // namespace pardev
