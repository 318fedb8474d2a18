#include <algorithm>
#include <cstdint>
#include <stop_token>

#include "absl/status/status.h"
#include "hosts/eager/cpu/gemm.h"
#include "hosts/eager/cpu/kernels.h"
#include "hosts/eager/elements.h"
#include "hosts/eager/op_attributes.h"
#include "pardev/collectives/dtype.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/kernel.h"

namespace pardev::internal::cpu {
namespace {

constexpr int64_t kMostTermsUnstoppable = int64_t{1} << 28;

// For the types other than float32.
template <typename T>
absl::Status Multiply(const MatMulSizes& sizes, const T* a, const T* b, T* out,
                      const std::stop_token& stop) {
  const auto [transpose_a, transpose_b, m, k, n] = sizes;
  const elements::Add add;
  const elements::Mul multiply;
  for (int64_t row = 0; row < m; ++row) {
    if (stop.stop_requested()) return absl::CancelledError("asked to stop");
    T* totals = out + (row * n);
    std::fill_n(totals, n, T{0});
    for (int64_t inner = 0; inner < k; ++inner) {
      const T factor = a[transpose_a ? (inner * m) + row : (row * k) + inner];
      for (int64_t column = 0; column < n; ++column) {
        const T other =
            b[transpose_b ? (column * k) + inner : (inner * n) + column];
        totals[column] = add(totals[column], multiply(factor, other));
      }
    }
  }
  return absl::OkStatus();
}

absl::Status MatMul(const KernelCall& call) {
  const KernelInput& a = call.inputs[0];
  const KernelInput& b = call.inputs[1];
  const KernelOutput& out = call.outputs[0];
  if (out.size() == 0) return absl::OkStatus();
  PARDEV_ASSIGN_OR_RETURN(const MatMulSizes sizes,
                          ParseMatMul(call.attributes, a.spec(), b.spec()));
  // Like every other kernel, a short product succeeds in a failed execution.
  const bool is_long =
      sizes.k > kMostTermsUnstoppable / static_cast<int64_t>(out.size());
  const std::stop_token stop = is_long ? call.stop_token() : std::stop_token();
  if (out.spec().dtype == DType::kFloat32 && sizes.k > 0) {
    return Gemm(sizes, a.data<float>(), b.data<float>(), out.data<float>(),
                stop);
  }
  return VisitArithmetic(out.spec().dtype, [&]<typename T>(T) {
    return Multiply(sizes, a.data<T>(), b.data<T>(), out.data<T>(), stop);
  });
}

}  // namespace

KernelList MatMulKernels() { return {{"MatMul", MatMul}}; }

}  // namespace pardev::internal::cpu
