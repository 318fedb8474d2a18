// The double of cuBLAS. A product runs later, on its stream, and must keep the
// rules of the real library and pardev's own: one thread to a handle, an
// explicit stream, and full precision.

#include <cublas_v2.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "tests/gpu_double/extension.h"

// cuBLAS's header leaves this type incomplete.
struct cublasContext {  // NOLINT(readability-identifier-naming)
  int gpu = 0;
  // The thread that made the handle, or last gave it a stream.
  std::thread::id owner;
  cudaStream_t stream = nullptr;
};

namespace pardev::gpu_double {
namespace {

struct Handles {
  static Handles& Get() {
    static Handles& handles = *new Handles;
    return handles;
  }

  std::mutex mutex;
  std::map<cublasHandle_t, std::unique_ptr<cublasContext>> live;
};

cublasStatus_t Refuse(const std::string& function, const std::string& why) {
  ReportViolation(function + ": " + why);
  return CUBLAS_STATUS_INVALID_VALUE;
}

// Checks what every call on a handle needs, and then runs `body`.
template <typename Body>
cublasStatus_t WithHandle(const std::string& function, cublasHandle_t handle,
                          Body body) {
  if (const int planned = BeginCall(function); planned != 0) {
    return static_cast<cublasStatus_t>(planned);
  }
  const std::scoped_lock lock(Handles::Get().mutex);
  if (!Handles::Get().live.contains(handle)) {
    return Refuse(function, "the handle is unknown or destroyed");
  }
  if (handle->gpu != CurrentGpu()) {
    return Refuse(function, "the handle's GPU is not the current one");
  }
  return body();
}

// A column-major operand, as the product sees it.
template <typename T>
struct Matrix {
  T& operator()(int64_t row, int64_t column) const {
    return data[transposed ? (row * leading) + column
                           : (column * leading) + row];
  }

  bool Check(const std::string& name, int gpu) const {
    const int64_t height = transposed ? columns : rows;
    const int64_t width = transposed ? rows : columns;
    if (rows < 0 || columns < 0 || leading < std::max<int64_t>(height, 1)) {
      Refuse(name, "a size is negative, or the leading dimension too small");
      return false;
    }
    const size_t extent =
        height == 0 || width == 0 ? 0 : ((width - 1) * leading) + height;
    return CheckDeviceMemory(data, extent * sizeof(T), gpu, name);
  }

  T* data;
  int64_t rows;
  int64_t columns;
  int64_t leading;
  bool transposed;
};

template <typename T>
void Multiply(T alpha, Matrix<const T> a, Matrix<const T> b, T beta,
              Matrix<T> c) {
  for (int64_t column = 0; column < c.columns; ++column) {
    for (int64_t row = 0; row < c.rows; ++row) {
      T total = 0;
      for (int64_t inner = 0; inner < a.columns; ++inner) {
        total += a(row, inner) * b(inner, column);
      }
      T& result = c(row, column);
      result = beta == 0 ? alpha * total : (alpha * total) + (beta * result);
    }
  }
}

template <typename T>
cublasStatus_t Gemm(const std::string& function, cublasHandle_t handle, T alpha,
                    Matrix<const T> a, Matrix<const T> b, T beta, Matrix<T> c) {
  return WithHandle(function, handle, [&] {
    if (handle->owner != std::this_thread::get_id()) {
      return Refuse(function, "the handle belongs to another thread");
    }
    if (GpuOf(handle->stream) != handle->gpu) {
      return Refuse(function, "the handle has no stream on its GPU");
    }
    if (!a.Check(function + ", A", handle->gpu) ||
        !b.Check(function + ", B", handle->gpu) ||
        !c.Check(function + ", C", handle->gpu)) {
      return CUBLAS_STATUS_INVALID_VALUE;
    }
    static char module = 0;  // One for each type.
    LoadModule(&module, function);
    const cudaError_t error =
        Enqueue(handle->stream, [=] { Multiply(alpha, a, b, beta, c); });
    return error == cudaSuccess ? CUBLAS_STATUS_SUCCESS
                                : CUBLAS_STATUS_EXECUTION_FAILED;
  });
}

}  // namespace
}  // namespace pardev::gpu_double

namespace gpu_double = pardev::gpu_double;

// The names are cuBLAS's.
// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  if (const int planned = gpu_double::BeginCall(__func__); planned != 0) {
    return static_cast<cublasStatus_t>(planned);
  }
  auto context = std::make_unique<cublasContext>(
      cublasContext{gpu_double::CurrentGpu(), std::this_thread::get_id()});
  *handle = context.get();
  const std::scoped_lock lock(gpu_double::Handles::Get().mutex);
  gpu_double::Handles::Get().live[*handle] = std::move(context);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
  gpu_double::CheckMaySynchronize(__func__);
  return gpu_double::WithHandle(__func__, handle, [&] {
    gpu_double::Handles::Get().live.erase(handle);
    return CUBLAS_STATUS_SUCCESS;
  });
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  return gpu_double::WithHandle(__func__, handle, [&] {
    if (gpu_double::GpuOf(stream) != handle->gpu) {
      return gpu_double::Refuse("cublasSetStream_v2",
                                "the stream is not on the handle's GPU");
    }
    handle->stream = stream;
    handle->owner = std::this_thread::get_id();
    return CUBLAS_STATUS_SUCCESS;
  });
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  return gpu_double::WithHandle(__func__, handle, [&] {
    const int base = mode & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    return base == CUBLAS_DEFAULT_MATH || base == CUBLAS_PEDANTIC_MATH
               ? CUBLAS_STATUS_SUCCESS
               : gpu_double::Refuse("cublasSetMathMode",
                                    "the mode allows a lower precision");
  });
}

cublasStatus_t cublasSgemm_v2_64(cublasHandle_t handle, cublasOperation_t op_a,
                                 cublasOperation_t op_b, int64_t m, int64_t n,
                                 int64_t k, const float* alpha, const float* a,
                                 int64_t lda, const float* b, int64_t ldb,
                                 const float* beta, float* c, int64_t ldc) {
  return gpu_double::Gemm<float>(
      __func__, handle, *alpha, {a, m, k, lda, op_a != CUBLAS_OP_N},
      {b, k, n, ldb, op_b != CUBLAS_OP_N}, *beta, {c, m, n, ldc, false});
}

cublasStatus_t cublasDgemm_v2_64(cublasHandle_t handle, cublasOperation_t op_a,
                                 cublasOperation_t op_b, int64_t m, int64_t n,
                                 int64_t k, const double* alpha,
                                 const double* a, int64_t lda, const double* b,
                                 int64_t ldb, const double* beta, double* c,
                                 int64_t ldc) {
  return gpu_double::Gemm<double>(
      __func__, handle, *alpha, {a, m, k, lda, op_a != CUBLAS_OP_N},
      {b, k, n, ldb, op_b != CUBLAS_OP_N}, *beta, {c, m, n, ldc, false});
}

const char* cublasGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_ALLOC_FAILED ? "the resource allocation failed"
                                              : "the call failed";
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
