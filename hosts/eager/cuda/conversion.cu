// Ops that convert elements, a constant or random bits to a data type.

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "absl/status/status.h"
#include "gpu/host_device.h"
#include "gpu/launch.h"
#include "hosts/eager/cuda/addressing.h"
#include "hosts/eager/cuda/kernels.h"
#include "hosts/eager/elements.h"
#include "hosts/eager/op_attributes.h"
#include "hosts/eager/random_elements.h"
#include "pardev/collectives/dtype.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/hosts/eager/ops.h"

namespace pardev::internal::gpu {
namespace {

// Goes through a Number, which loses nothing, so that one kernel serves every
// source type.
template <typename To>
struct Convert {
  PARDEV_HOST_DEVICE void operator()(size_t i) const {
    const Number value = x[i];
    if (IsFloat(x.dtype())) {
      out[i] = elements::Cast<To>(value.real);
    } else if (x.dtype() == DType::kUint64) {
      out[i] = elements::Cast<To>(static_cast<uint64_t>(value.integer));
    } else {
      out[i] = elements::Cast<To>(value.integer);
    }
  }

  AnyElements x;
  To* out;
};

absl::Status Cast(const KernelCall& call) {
  const KernelOutput& out = call.outputs[0];
  return VisitDType(out.spec().dtype, [&]<typename To>(To) {
    return cuda::ForEach(
        StreamOf(call), out.size(),
        Convert<To>{AnyElements(call.inputs[0]), out.data<To>()});
  });
}

template <typename Word>
struct Repeat {
  PARDEV_HOST_DEVICE void operator()(size_t i) const {
    out[i] = static_cast<Word>(value);
  }

  Word* out;
  uint64_t value;
};

template <typename Word>
absl::Status FillWords(const KernelCall& call, const void* element) {
  Word value = 0;
  std::memcpy(&value, element, sizeof(value));
  const KernelOutput& out = call.outputs[0];
  return cuda::ForEach(StreamOf(call), out.size(),
                       Repeat<Word>{out.data<Word>(), value});
}

absl::Status FillWith(const KernelCall& call, const void* element) {
  switch (ElementSize(call.outputs[0].spec().dtype)) {
    case sizeof(uint8_t):
      return FillWords<uint8_t>(call, element);
    case sizeof(uint16_t):
      return FillWords<uint16_t>(call, element);
    case sizeof(uint32_t):
      return FillWords<uint32_t>(call, element);
    default:
      return FillWords<uint64_t>(call, element);
  }
}

absl::Status Fill(const KernelCall& call) {
  PARDEV_ASSIGN_OR_RETURN(
      const ElementBytes element,
      ParseFillValue(call.attributes, call.outputs[0].spec().dtype));
  return FillWith(call, element.data());
}

template <int kValue>
absl::Status Constant(const KernelCall& call) {
  ElementBytes element = {};
  VisitDType(call.outputs[0].spec().dtype, [&]<typename T>(T) {
    const T value = elements::Cast<T>(kValue);
    std::memcpy(element.data(), &value, sizeof(value));
  });
  return FillWith(call, element.data());
}

template <typename T>
struct Draw {
  PARDEV_HOST_DEVICE void operator()(size_t i) const {
    out[i] = sequence.At(i, sequence.BlockOf(i));
  }

  elements::UniformSequence<T> sequence;
  T* out;
};

absl::Status RandomUniform(const KernelCall& call) {
  const KernelOutput& out = call.outputs[0];
  PARDEV_ASSIGN_OR_RETURN(const ops::RandomOptions options,
                          ParseRandom(call.attributes, out.spec().dtype));
  return VisitFloat(out.spec().dtype, [&]<typename T>(T) {
    return cuda::ForEach(
        StreamOf(call), out.size(),
        Draw<T>{elements::UniformSequence<T>(options), out.data<T>()});
  });
}

}  // namespace

KernelList ConversionKernels() {
  return {
      {"Cast", Cast},
      {"Fill", Fill},
      {"ZerosLike", Constant<0>},
      {"OnesLike", Constant<1>},
      {"RandomUniform", RandomUniform},
  };
}

}  // namespace pardev::internal::gpu
