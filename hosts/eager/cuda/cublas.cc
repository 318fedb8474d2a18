#include "hosts/eager/cuda/cublas.h"

#include <cublas_v2.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "device_thread/fork_guard.h"
#include "device_thread/shared_library.h"
#include "gpu/buffer.h"
#include "gpu/per_thread.h"
#include "gpu/runtime.h"
#include "gpu/stream.h"
#include "gpu/transfer.h"
#include "gpu/waiting.h"
#include "hosts/eager/op_attributes.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::gpu {
namespace {

struct Library {
  static absl::StatusOr<Library> Load() {
    const std::string name = absl::StrCat("libcublas.so.", CUBLAS_VER_MAJOR);
    PARDEV_ASSIGN_OR_RETURN(
        const SharedLibrary file,
        SharedLibrary::Open(name.c_str(), "PARDEV_CUBLAS_LIBRARY"));
    Library api;
    PARDEV_RETURN_IF_ERROR(file.Find("cublasCreate_v2", api.create));
    PARDEV_RETURN_IF_ERROR(file.Find("cublasSetStream_v2", api.set_stream));
    PARDEV_RETURN_IF_ERROR(file.Find("cublasSetMathMode", api.set_math_mode));
    PARDEV_RETURN_IF_ERROR(file.Find("cublasSgemm_v2_64", api.sgemm));
    PARDEV_RETURN_IF_ERROR(file.Find("cublasDgemm_v2_64", api.dgemm));
    PARDEV_RETURN_IF_ERROR(file.Find("cublasGetStatusString", api.describe));
    return api;
  }

  absl::Status Check(cublasStatus_t status, absl::string_view action) const {
    if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
    return {status == CUBLAS_STATUS_ALLOC_FAILED
                ? absl::StatusCode::kResourceExhausted
                : absl::StatusCode::kInternal,
            absl::StrCat("cuBLAS failed ", action, ": ", describe(status))};
  }

  decltype(cublasCreate_v2)* create = nullptr;
  decltype(cublasSetStream_v2)* set_stream = nullptr;
  decltype(cublasSetMathMode)* set_math_mode = nullptr;
  decltype(cublasSgemm_v2_64)* sgemm = nullptr;
  decltype(cublasDgemm_v2_64)* dgemm = nullptr;
  decltype(cublasGetStatusString)* describe = nullptr;
};

const absl::StatusOr<Library>& GetLibrary() {
  static const auto& library = *new absl::StatusOr<Library>(Library::Load());
  return library;
}

struct Handle {
  cublasHandle_t handle = nullptr;
  // Where it last enqueued work, which may still be using its workspace.
  std::shared_ptr<cuda::Stream> stream;
};

// The handles of threads that have ended. None is ever destroyed: that waits
// for the whole GPU, where a collective may be waiting for the caller.
class SpareHandles {
 public:
  static SpareHandles& Get() {
    static SpareHandles& spares = *new SpareHandles;
    return spares;
  }

  void Add(Handle handle) {
    if (fork_guard_.forked()) return;
    const std::scoped_lock lock(mutex_);
    handles_.push_back(std::move(handle));
  }

  std::optional<Handle> Take(int ordinal) {
    const std::scoped_lock lock(mutex_);
    const auto found = absl::c_find_if(handles_, [&](const Handle& spare) {
      return spare.stream->ordinal() == ordinal && spare.stream->IsIdle();
    });
    if (found == handles_.end()) return std::nullopt;
    Handle handle = std::move(*found);
    handles_.erase(found);
    return handle;
  }

 private:
  const ForkGuard fork_guard_;
  std::mutex mutex_;
  std::vector<Handle> handles_;
};

// One thread's handle on each GPU.
class ThreadHandles {
 public:
  ~ThreadHandles() {
    for (Handle& handle : handles_) SpareHandles::Get().Add(std::move(handle));
  }

  absl::StatusOr<cublasHandle_t> For(const Library& api, cuda::Stream& stream) {
    for (const Handle& own : handles_) {
      if (own.stream.get() == &stream) return own.handle;
    }
    Handle own = SpareHandles::Get().Take(stream.ordinal()).value_or(Handle());
    if (own.handle == nullptr) {
      PARDEV_RETURN_IF_ERROR(api.Check(api.create(&own.handle), "to start"));
    }
    own.stream = stream.shared_from_this();
    // The default mode leaves TF32 off.
    constexpr auto kMode = CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    absl::Status status =
        api.Check(api.set_math_mode(own.handle, kMode), "to set its precision");
    status.Update(api.Check(api.set_stream(own.handle, stream.get()),
                            "to take a stream"));
    if (status.ok()) return handles_.emplace_back(std::move(own)).handle;
    SpareHandles::Get().Add(std::move(own));
    return status;
  }

 private:
  std::vector<Handle> handles_;
};

template <typename T, typename Gemm>
absl::Status RunGemm(Gemm Library::* gemm, ThreadHandles& handles,
                     cuda::Stream& stream, const MatMulSizes& sizes, const T* a,
                     const T* b, T* out) {
  const absl::StatusOr<Library>& api = GetLibrary();
  PARDEV_RETURN_IF_ERROR(api.status());
  PARDEV_ASSIGN_OR_RETURN(cublasHandle_t handle, handles.For(*api, stream));
  const auto [transpose_a, transpose_b, m, k, n] = sizes;
  const T one = 1;
  const T zero = 0;
  // cuBLAS is column-major, so it sees each matrix transposed: out' = b' a'.
  return api->Check(
      (*api.*gemm)(handle, transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N,
                   transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N, n, m, k, &one, b,
                   transpose_b ? k : n, a, transpose_a ? m : k, &zero, out, n),
      "to multiply");
}

// cuBLAS picks its kernels by type, layout and size, so this loads only some.
absl::Status MultiplyZeros(int ordinal) {
  constexpr int64_t kSide = 16;
  constexpr size_t kElements = kSide * kSide;
  PARDEV_ASSIGN_OR_RETURN(const std::shared_ptr<cuda::Stream> stream,
                          cuda::Stream::Create(ordinal));
  PARDEV_ASSIGN_OR_RETURN(
      const cuda::Buffer zeros,
      cuda::Buffer::Allocate(*stream, 2 * kElements * sizeof(double)));
  PARDEV_RETURN_IF_ERROR(cuda::Fill(*stream, zeros.get(), 0, zeros.size()));
  auto* const floats = static_cast<float*>(zeros.get());
  auto* const doubles = static_cast<double*>(zeros.get());
  ThreadHandles handles;  // Leaves its handle to the first thread in need.
  for (const bool transpose_a : {false, true}) {
    for (const bool transpose_b : {false, true}) {
      const MatMulSizes sizes = {transpose_a, transpose_b, kSide, kSide, kSide};
      PARDEV_RETURN_IF_ERROR(RunGemm(&Library::sgemm, handles, *stream, sizes,
                                     floats, floats, floats + kElements));
      PARDEV_RETURN_IF_ERROR(RunGemm(&Library::dgemm, handles, *stream, sizes,
                                     doubles, doubles, doubles + kElements));
    }
  }
  return stream->Synchronize(cuda::kGrace);
}

}  // namespace

absl::Status WarmUpCublas(int ordinal) {
  static std::mutex mutex;
  static auto& warm = *new std::set<int>;
  const cuda::DeviceScope scope(ordinal);
  PARDEV_RETURN_IF_ERROR(scope.status());
  PARDEV_RETURN_IF_ERROR(GetLibrary().status());
  const std::scoped_lock lock(mutex);
  if (warm.contains(ordinal)) return absl::OkStatus();
  PARDEV_RETURN_IF_ERROR(MultiplyZeros(ordinal));
  warm.insert(ordinal);
  return absl::OkStatus();
}

absl::Status Multiply(cuda::Stream& stream, const MatMulSizes& sizes,
                      const float* a, const float* b, float* out) {
  return RunGemm(&Library::sgemm, cuda::PerThread<ThreadHandles>(), stream,
                 sizes, a, b, out);
}

absl::Status Multiply(cuda::Stream& stream, const MatMulSizes& sizes,
                      const double* a, const double* b, double* out) {
  return RunGemm(&Library::dgemm, cuda::PerThread<ThreadHandles>(), stream,
                 sizes, a, b, out);
}

}  // namespace pardev::internal::gpu
