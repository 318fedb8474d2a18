#include <Random123/philox.h>

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/cpu/kernels.h"
#include "pardev/hosts/eager/elements.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/hosts/eager/op_attributes.h"
#include "pardev/hosts/eager/ops.h"

namespace pardev::internal::cpu {
namespace {

// Philox4x32-10, keyed by the seed. Its counter is the block, then the stream.
philox4x32_ctr_t RandomBlock(const ops::RandomOptions& options,
                             uint64_t block) {
  const auto low = [](uint64_t x) { return static_cast<uint32_t>(x); };
  const auto high = [](uint64_t x) { return static_cast<uint32_t>(x >> 32); };
  const philox4x32_ctr_t counter = {
      {low(block), high(block), low(options.stream), high(options.stream)}};
  const philox4x32_key_t key = {{low(options.seed), high(options.seed)}};
  return philox4x32(counter, key);
}

template <typename T>
void FillUniform(const ops::RandomOptions& options, T* out, size_t size) {
  constexpr size_t kWords = sizeof(T) / sizeof(uint32_t);
  constexpr size_t kPerBlock = 4 / kWords;
  philox4x32_ctr_t block = {};
  for (size_t i = 0; i < size; ++i) {
    const uint64_t index = static_cast<uint64_t>(options.offset) + i;
    const size_t word = index % kPerBlock * kWords;
    if (i == 0 || word == 0) block = RandomBlock(options, index / kPerBlock);
    uint64_t bits = block.v[word];
    if constexpr (kWords == 2) bits = (bits << 32) | block.v[word + 1];
    out[i] = elements::Uniform(bits, static_cast<T>(options.minval),
                               static_cast<T>(options.maxval));
  }
}

absl::Status RandomUniform(const KernelCall& call) {
  const KernelOutput& out = call.outputs[0];
  PARDEV_ASSIGN_OR_RETURN(const ops::RandomOptions options,
                          ParseRandom(call.attributes, out.spec().dtype));
  VisitFloat(out.spec().dtype, [&]<typename T>(T) {
    FillUniform(options, out.data<T>(), out.size());
  });
  return absl::OkStatus();
}

}  // namespace

KernelList RandomKernels() { return {{"RandomUniform", RandomUniform}}; }

}  // namespace pardev::internal::cpu
