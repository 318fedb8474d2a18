// Ops that convert elements, or a constant, to any data type.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "absl/status/status.h"
#include "hosts/eager/cpu/kernels.h"
#include "hosts/eager/cpu/loops.h"
#include "hosts/eager/elements.h"
#include "hosts/eager/op_attributes.h"
#include "pardev/collectives/dtype.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/kernel.h"

namespace pardev::internal::cpu {
namespace {

template <typename To, typename From>
void Convert(const From* x, To* out, size_t size) {
  if constexpr (std::is_same_v<From, uint8_t> && std::is_floating_point_v<To>) {
    LoopsOf<To>().from_bytes(x, out, size);
  } else {
    for (size_t i = 0; i < size; ++i) out[i] = elements::Cast<To>(x[i]);
  }
}

absl::Status Cast(const KernelCall& call) {
  const KernelInput& x = call.inputs[0];
  const KernelOutput& out = call.outputs[0];
  VisitDType(x.spec().dtype, [&]<typename From>(From) {
    VisitDType(out.spec().dtype, [&]<typename To>(To) {
      Convert(x.data<From>(), out.data<To>(), x.size());
    });
  });
  return absl::OkStatus();
}

absl::Status Fill(const KernelCall& call) {
  const KernelOutput& out = call.outputs[0];
  PARDEV_ASSIGN_OR_RETURN(const ElementBytes bytes,
                          ParseFillValue(call.attributes, out.spec().dtype));
  VisitDType(out.spec().dtype, [&]<typename T>(T value) {
    std::memcpy(&value, bytes.data(), sizeof(value));
    std::fill_n(out.data<T>(), out.size(), value);
  });
  return absl::OkStatus();
}

template <int kValue>
absl::Status Constant(const KernelCall& call) {
  const KernelOutput& out = call.outputs[0];
  VisitDType(out.spec().dtype, [&]<typename T>(T) {
    std::fill_n(out.data<T>(), out.size(), elements::Cast<T>(kValue));
  });
  return absl::OkStatus();
}

}  // namespace

KernelList ConversionKernels() {
  return {
      {"Cast", Cast},
      {"Fill", Fill},
      {"ZerosLike", Constant<0>},
      {"OnesLike", Constant<1>},
  };
}

}  // namespace pardev::internal::cpu
