// RandomUniform's elements, for the kernels of every type of device.

#ifndef PARDEV_HOSTS_EAGER_RANDOM_ELEMENTS_H_
#define PARDEV_HOSTS_EAGER_RANDOM_ELEMENTS_H_

#include <cstddef>
#include <cstdint>

#include "gpu/host_device.h"
#include "hosts/eager/elements.h"
#include "pardev/hosts/eager/ops.h"

#define R123_CUDA_DEVICE PARDEV_HOST_DEVICE
#define R123_USE_PHILOX_64BIT 0
#define R123_USE_SSE 0
#include <Random123/philox.h>

namespace pardev::internal::elements {

using RandomBlock = philox4x32_ctr_t;

// Philox4x32-10, keyed by the seed. Its counter is the block, then the stream.
template <typename T>
class UniformSequence {
 public:
  explicit UniformSequence(const ops::RandomOptions& options)
      : seed_(options.seed),
        stream_(options.stream),
        offset_(options.offset),
        low_(static_cast<T>(options.minval)),
        high_(static_cast<T>(options.maxval)) {}

  bool StartsBlock(size_t index) const { return WordOf(index) == 0; }

  PARDEV_HOST_DEVICE RandomBlock BlockOf(size_t index) const {
    const auto low = [](uint64_t x) { return static_cast<uint32_t>(x); };
    const auto high = [](uint64_t x) { return static_cast<uint32_t>(x >> 32); };
    const uint64_t block = (offset_ + index) / kPerBlock;
    const RandomBlock counter = {
        {low(block), high(block), low(stream_), high(stream_)}};
    const philox4x32_key_t key = {{low(seed_), high(seed_)}};
    return philox4x32(counter, key);
  }

  // `block` is BlockOf(index).
  PARDEV_HOST_DEVICE T At(size_t index, const RandomBlock& block) const {
    const size_t word = WordOf(index);
    uint64_t bits = block.v[word];
    if constexpr (kWords == 2) bits = (bits << 32) | block.v[word + 1];
    return Uniform(bits, low_, high_);
  }

 private:
  static constexpr size_t kWords = sizeof(T) / sizeof(uint32_t);
  static constexpr size_t kPerBlock = 4 / kWords;

  PARDEV_HOST_DEVICE size_t WordOf(size_t index) const {
    return (offset_ + index) % kPerBlock * kWords;
  }

  uint64_t seed_;
  uint64_t stream_;
  uint64_t offset_;
  T low_;
  T high_;
};

}  // namespace pardev::internal::elements

#endif  // PARDEV_HOSTS_EAGER_RANDOM_ELEMENTS_H_
