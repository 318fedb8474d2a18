// Launches functors as kernels. Include it only from .cu files.
//
// A functor is trivially copyable and under 4 KB, and its methods are const and
// PARDEV_HOST_DEVICE. Where a C++ compiler builds the file, for the tests, a
// launch hands a host loop to the test double of the CUDA runtime.

#ifndef PARDEV_GPU_LAUNCH_H_
#define PARDEV_GPU_LAUNCH_H_

#include <algorithm>
#include <cstddef>
#include <functional>
#include <type_traits>

#include "absl/status/status.h"
#include "gpu/host_device.h"
#include "gpu/kernel_list.h"
#include "gpu/runtime.h"
#include "gpu/stream.h"

#ifdef __CUDACC__
#include <cub/block/block_reduce.cuh>
#endif

namespace pardev::internal::cuda {
namespace launch_detail {

inline constexpr unsigned kBlockSize = 256;
inline constexpr size_t kMaxBlocks = size_t{1} << 20;

// One thread's part of a row.
template <typename Reducer>
PARDEV_HOST_DEVICE auto ReduceLane(const Reducer& reducer, size_t row,
                                   size_t lane, size_t length) {
  auto value = reducer.Identity();
  for (size_t i = lane; i < length; i += kBlockSize) {
    value = reducer.Combine(value, reducer.Load(row, i));
  }
  return value;
}

#ifdef __CUDACC__

// __grid_constant__ lets a functor index its own arrays without a local copy.
template <typename Functor>
__global__ void __launch_bounds__(kBlockSize)
    ForEachKernel(const __grid_constant__ Functor functor, size_t count) {
  const size_t stride = size_t{gridDim.x} * kBlockSize;
  for (size_t i = size_t{blockIdx.x} * kBlockSize + threadIdx.x; i < count;
       i += stride) {
    functor(i);
  }
}

template <typename Reducer>
__global__ void __launch_bounds__(kBlockSize)
    ReduceKernel(const __grid_constant__ Reducer reducer, size_t rows,
                 size_t length) {
  using Value = decltype(reducer.Identity());
  using BlockReduce = cub::BlockReduce<Value, kBlockSize>;
  __shared__ typename BlockReduce::TempStorage storage;
  for (size_t row = blockIdx.x; row < rows; row += gridDim.x) {
    const Value total = BlockReduce(storage).Reduce(
        ReduceLane(reducer, row, threadIdx.x, length),
        [&](const Value& a, const Value& b) { return reducer.Combine(a, b); });
    if (threadIdx.x == 0) reducer.Store(row, total);
    __syncthreads();  // The next row reuses the storage.
  }
}

#endif

// The kernel that applies a functor to indices, or to rows. Any program that
// can launch it lists it when it starts.
template <typename Functor, bool kReduces>
struct Kernel {
  static const void* Get() {
    static_cast<void>(kListed);  // Only a static that is used is initialized.
    return Address();
  }

  static const void* Address() {
#ifdef __CUDACC__
    if constexpr (kReduces) {
      return reinterpret_cast<const void*>(&ReduceKernel<Functor>);
    } else {
      return reinterpret_cast<const void*>(&ForEachKernel<Functor>);
    }
#else
    return &kListed;
#endif
  }

  static const bool kListed;
};

template <typename Functor, bool kReduces>
const bool Kernel<Functor, kReduces>::kListed = ListKernel(Address());

absl::Status Launch(Stream& stream, const void* kernel, size_t blocks,
                    void** arguments);

// The test double takes a null kernel to mean that the arguments are `loop`,
// the functor's bytes and size, in which it checks the pointers, and the
// kernel.
template <bool kReduces, typename Functor>
absl::Status LaunchOnHost(Stream& stream, Functor functor,
                          std::function<void()> loop) {
#if !defined(__CUDACC__) && __has_builtin(__builtin_clear_padding)
  __builtin_clear_padding(&functor);  // Stale bytes could pass for a pointer.
#endif
  size_t size = sizeof(functor);
  void* arguments[] = {&loop, &functor, &size,
                       const_cast<void*>(Kernel<Functor, kReduces>::Get())};
  return Launch(stream, nullptr, 1, arguments);
}

}  // namespace launch_detail

// Enqueues `functor(index)` for each index below `count`, in any order.
template <typename Functor>
absl::Status ForEach(Stream& stream, size_t count, Functor functor) {
  static_assert(std::is_trivially_copyable_v<Functor> &&
                sizeof(Functor) <= 4000);
  if (count == 0) return absl::OkStatus();
#ifdef __CUDACC__
  void* arguments[] = {&functor, &count};
  return launch_detail::Launch(
      stream, launch_detail::Kernel<Functor, false>::Get(),
      (count - 1) / launch_detail::kBlockSize + 1, arguments);
#else
  return launch_detail::LaunchOnHost<false>(stream, functor, [functor, count] {
    // Backwards, so that a kernel that relies on the order fails its tests.
    for (size_t i = count; i-- > 0;) functor(i);
  });
#endif
}

// Enqueues a reduction of each of `rows` rows of `length` values, by one block
// of threads for each row. The order of combining is fixed, but is not that of
// the indices. For some trivially copyable Value, `reducer` has:
//
//   Value Identity() const;
//   Value Load(size_t row, size_t index) const;
//   Value Combine(Value a, Value b) const;  // Commutative.
//   void Store(size_t row, Value total) const;
template <typename Reducer>
absl::Status ReduceRows(Stream& stream, size_t rows, size_t length,
                        Reducer reducer) {
  static_assert(std::is_trivially_copyable_v<Reducer> &&
                sizeof(Reducer) <= 4000);
  if (rows == 0) return absl::OkStatus();
#ifdef __CUDACC__
  void* arguments[] = {&reducer, &rows, &length};
  return launch_detail::Launch(
      stream, launch_detail::Kernel<Reducer, true>::Get(), rows, arguments);
#else
  return launch_detail::LaunchOnHost<true>(
      stream, reducer, [reducer, rows, length] {
        const size_t lanes =
            std::min<size_t>(length, launch_detail::kBlockSize);
        for (size_t row = rows; row-- > 0;) {
          auto total = reducer.Identity();
          for (size_t lane = 0; lane < lanes; ++lane) {
            total = reducer.Combine(
                total, launch_detail::ReduceLane(reducer, row, lane, length));
          }
          reducer.Store(row, total);
        }
      });
#endif
}

}  // namespace pardev::internal::cuda

#endif  // PARDEV_GPU_LAUNCH_H_
