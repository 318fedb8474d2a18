#include <cstddef>

#include "absl/status/status.h"
#include "hosts/eager/cpu/kernels.h"
#include "hosts/eager/op_attributes.h"
#include "hosts/eager/random_elements.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/hosts/eager/ops.h"

namespace pardev::internal::cpu {
namespace {

template <typename T>
void FillUniform(const ops::RandomOptions& options, T* out, size_t size) {
  const elements::UniformSequence<T> sequence(options);
  elements::RandomBlock block = {};
  for (size_t i = 0; i < size; ++i) {
    if (i == 0 || sequence.StartsBlock(i)) block = sequence.BlockOf(i);
    out[i] = sequence.At(i, block);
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
