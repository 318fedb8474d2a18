#include <dnnl.h>

#include <algorithm>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "hosts/eager/cpu/kernels.h"
#include "hosts/eager/elements.h"
#include "hosts/eager/op_attributes.h"
#include "pardev/collectives/dtype.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/kernel.h"

// From libgomp, which runs oneDNN's threads. A compiler's own <omp.h> may be
// absent, or belong to another runtime.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" int omp_get_max_threads();
extern "C" void omp_set_num_threads(int count);
// NOLINTEND(readability-identifier-naming)

namespace pardev::internal::cpu {
namespace {

absl::Status MultiplyFloats(const MatMulSizes& sizes, const float* a,
                            const float* b, float* out) {
  const auto [transpose_a, transpose_b, m, k, n] = sizes;
  // A replica has one core. The setting belongs to the calling thread alone.
  const int threads = omp_get_max_threads();
  omp_set_num_threads(1);
  const dnnl_status_t status =
      dnnl_sgemm(transpose_a ? 'T' : 'N', transpose_b ? 'T' : 'N', m, n, k, 1,
                 a, transpose_a ? m : k, b, transpose_b ? k : n, 0, out, n);
  omp_set_num_threads(threads);
  if (status == dnnl_success) return absl::OkStatus();
  if (status == dnnl_out_of_memory) {
    return absl::ResourceExhaustedError("oneDNN is out of memory");
  }
  return absl::InternalError(
      absl::StrCat("oneDNN failed with status ", static_cast<int>(status)));
}

// For the types that oneDNN does not multiply.
template <typename T>
void Multiply(const MatMulSizes& sizes, const T* a, const T* b, T* out) {
  const auto [transpose_a, transpose_b, m, k, n] = sizes;
  const elements::Add add;
  const elements::Mul multiply;
  std::fill_n(out, m * n, T{0});
  for (int64_t row = 0; row < m; ++row) {
    T* totals = out + (row * n);
    for (int64_t inner = 0; inner < k; ++inner) {
      const T factor = a[transpose_a ? (inner * m) + row : (row * k) + inner];
      for (int64_t column = 0; column < n; ++column) {
        const T other =
            b[transpose_b ? (column * k) + inner : (inner * n) + column];
        totals[column] = add(totals[column], multiply(factor, other));
      }
    }
  }
}

absl::Status MatMul(const KernelCall& call) {
  const KernelInput& a = call.inputs[0];
  const KernelInput& b = call.inputs[1];
  const KernelOutput& out = call.outputs[0];
  if (out.size() == 0) return absl::OkStatus();
  PARDEV_ASSIGN_OR_RETURN(const MatMulSizes sizes,
                          ParseMatMul(call.attributes, a.spec(), b.spec()));
  if (out.spec().dtype == DType::kFloat32 && sizes.k > 0) {
    return MultiplyFloats(sizes, a.data<float>(), b.data<float>(),
                          out.data<float>());
  }
  VisitArithmetic(out.spec().dtype, [&]<typename T>(T) {
    Multiply(sizes, a.data<T>(), b.data<T>(), out.data<T>());
  });
  return absl::OkStatus();
}

}  // namespace

KernelList MatMulKernels() { return {{"MatMul", MatMul}}; }

}  // namespace pardev::internal::cpu
