// A blocked matrix product, which Highway compiles once per instruction set.
// CONTRIBUTING.md says why no BLAS library does this.
//
// The inner dimension is cut into blocks of kDepth. For each, a few vectors'
// width of `b` is copied to a panel that stays in the cache, and tiles of the
// output are summed in registers, one block at a time.

#include "hosts/eager/cpu/gemm.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <stop_token>

#include "absl/status/status.h"
#include "hosts/eager/op_attributes.h"
#include "hwy/aligned_allocator.h"

// clang-format off
// Targets that would only add build time: SSSE3, the refinements of AVX-512
// (all the bits below it), and SVE, whose vectors cannot form an array.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | (HWY_AVX3 - 1) | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "hosts/eager/cpu/gemm.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
#include "hwy/highway.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace pardev::internal::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Tag = hn::ScalableTag<float>;

constexpr size_t kLanes = hn::MaxLanes(Tag());
// A tile is as large as the registers allow.
constexpr size_t kTileVectors = kLanes == 16 ? 4 : 2;
constexpr size_t kTileRows = 6;
constexpr size_t kPanelWidth = kTileVectors * kLanes;
// The same on every target, since it decides the order of the sums.
constexpr size_t kDepth = 256;
// The rows of `a` that stay in the second-level cache.
constexpr size_t kBlockRows = 384;
// How early rows of `b` are fetched, which are too far apart for the processor
// to foresee.
constexpr size_t kRowsAhead = 8;
constexpr size_t kFloatsPerLine = 16;

struct Matrix {
  const float* At(size_t row, size_t column) const {
    return data + (row * row_stride) + (column * column_stride);
  }
  Matrix From(size_t row, size_t column) const {
    return {At(row, column), row_stride, column_stride};
  }

  const float* data;
  size_t row_stride;
  size_t column_stride;  // One of the two is 1.
};

// Where the products of one panel go.
struct Output {
  float* data;
  size_t stride;
  size_t width;
  bool accumulate;
};

HWY_INLINE void Put(hn::Vec<Tag> sum, size_t count, bool accumulate,
                    float* to) {
  const Tag d;
  if (count >= kLanes) {
    hn::StoreU(accumulate ? hn::Add(hn::LoadU(d, to), sum) : sum, d, to);
    return;
  }
  HWY_ALIGN float sums[kLanes];
  hn::Store(sum, d, sums);
  for (size_t i = 0; i < count; ++i) {
    to[i] = accumulate ? to[i] + sums[i] : sums[i];
  }
}

// Rows of `b`, each with room for whole vectors.
struct Panel {
  const float* data;
  size_t stride;
};

// With kCopies, also packs `panel` into `copy`, in the shadow of the
// arithmetic.
template <size_t kRows, size_t kVectors, bool kCopies = false>
HWY_NOINLINE void MultiplyTile(const Matrix& a, Panel panel, size_t depth,
                               const Output& output, float* copy = nullptr) {
  const Tag d;
  const Output out = output;
  hn::Vec<Tag> sums[kRows][kVectors];
#pragma GCC unroll 8
  for (size_t row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (size_t v = 0; v < kVectors; ++v) {
      sums[row][v] = hn::Zero(d);
      __builtin_prefetch(out.data + (row * out.stride) + (v * kLanes), 1);
    }
  }
  Matrix column = a;
  for (size_t k = 0; k < depth; ++k) {
    hn::Vec<Tag> b[kVectors];
#pragma GCC unroll 4
    for (size_t v = 0; v < kVectors; ++v) {
      b[v] = hn::LoadU(d, panel.data + (v * kLanes));
      if constexpr (kCopies) {
        hn::Store(b[v], d, copy + (k * kPanelWidth) + (v * kLanes));
        __builtin_prefetch(panel.data + (kRowsAhead * panel.stride) +
                           (v * kLanes));
      }
    }
#pragma GCC unroll 8
    for (size_t row = 0; row < kRows; ++row) {
      const hn::Vec<Tag> factor = hn::Set(d, *column.At(row, 0));
#pragma GCC unroll 4
      for (size_t v = 0; v < kVectors; ++v) {
        sums[row][v] = hn::MulAdd(factor, b[v], sums[row][v]);
      }
    }
    panel.data += panel.stride;
    column = column.From(0, 1);
  }
#pragma GCC unroll 8
  for (size_t row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (size_t v = 0; v < kVectors; ++v) {
      Put(sums[row][v], v + 1 < kVectors ? kLanes : out.width - (v * kLanes),
          out.accumulate, out.data + (row * out.stride) + (v * kLanes));
    }
  }
}

// In tiles of kRows by kVectors, or smaller ones where those do not fit.
template <size_t kRows, size_t kVectors>
void MultiplyRows(Matrix a, size_t rows, Panel panel, size_t depth,
                  Output out) {
  if constexpr (kVectors > 1 && kRows == kTileRows) {
    if (out.width <= (kVectors - 1) * kLanes) {
      MultiplyRows<kRows, kVectors - 1>(a, rows, panel, depth, out);
      return;
    }
  }
  for (; rows >= kRows; rows -= kRows) {
    MultiplyTile<kRows, kVectors>(a, panel, depth, out);
    a = a.From(kRows, 0);
    out.data += kRows * out.stride;
  }
  if constexpr (kRows > 1) {
    MultiplyRows<(kRows > 4 ? 4 : kRows / 2), kVectors>(a, rows, panel, depth,
                                                        out);
  }
}

// Copies the 4 by 4 elements at `from`, whose columns are contiguous.
HWY_INLINE void TransposeBlock(const float* from, size_t stride, float* to) {
#if HWY_TARGET == HWY_SCALAR
  for (size_t i = 0; i < 16; ++i) {
    to[(i / 4 * kPanelWidth) + (i % 4)] = from[(i % 4 * stride) + (i / 4)];
  }
#else
  const hn::Full128<float> d;
  const auto c0 = hn::LoadU(d, from);
  const auto c1 = hn::LoadU(d, from + stride);
  const auto c2 = hn::LoadU(d, from + (2 * stride));
  const auto c3 = hn::LoadU(d, from + (3 * stride));
  const auto low02 = hn::InterleaveLower(d, c0, c2);
  const auto low13 = hn::InterleaveLower(d, c1, c3);
  const auto high02 = hn::InterleaveUpper(d, c0, c2);
  const auto high13 = hn::InterleaveUpper(d, c1, c3);
  hn::Store(hn::InterleaveLower(d, low02, low13), d, to);
  hn::Store(hn::InterleaveUpper(d, low02, low13), d, to + kPanelWidth);
  hn::Store(hn::InterleaveLower(d, high02, high13), d, to + (2 * kPanelWidth));
  hn::Store(hn::InterleaveUpper(d, high02, high13), d, to + (3 * kPanelWidth));
#endif
}

// Copies `depth` rows of `width` from `b`, padded with zeros.
void PackPanel(const Matrix b, size_t depth, size_t width, float* panel) {
  if (width < kPanelWidth) std::fill_n(panel, depth * kPanelWidth, 0.0F);
  const size_t block_width = b.row_stride == 1 ? width / 4 * 4 : 0;
  const size_t block_depth = depth / 4 * 4;
  for (size_t j = 0; j < block_width; j += 4) {
    for (size_t k = 0; k < block_depth; k += 4) {
      TransposeBlock(b.At(k, j), b.column_stride,
                     panel + (k * kPanelWidth) + j);
    }
  }
  for (size_t k = 0; k < depth; ++k) {
    for (size_t j = k < block_depth ? block_width : 0; j < width; ++j) {
      panel[(k * kPanelWidth) + j] = *b.At(k, j);
    }
  }
}

// Multiplies `rows` of `a` by one panel's width of `b`. `packed` is scratch.
void MultiplyPanel(Matrix a, size_t rows, const Matrix b, size_t depth,
                   float* packed, Output out) {
  const Panel in_place = {b.data, b.row_stride};
  if (b.column_stride != 1 || out.width < kPanelWidth) {
    PackPanel(b, depth, out.width, packed);
  } else if (rows < kTileRows) {
    MultiplyRows<kTileRows, kTileVectors>(a, rows, in_place, depth, out);
    return;
  } else {
    MultiplyTile<kTileRows, kTileVectors, true>(a, in_place, depth, out,
                                                packed);
    a = a.From(kTileRows, 0);
    rows -= kTileRows;
    out.data += kTileRows * out.stride;
  }
  MultiplyRows<kTileRows, kTileVectors>(a, rows, {packed, kPanelWidth}, depth,
                                        out);
}

// Copies a block of `a` to lines that are an odd number of cache lines apart.
Matrix PackBlock(const Matrix a, size_t rows, size_t depth, float* to) {
  const bool by_rows = a.column_stride == 1;
  const size_t stride = (by_rows ? kDepth : kBlockRows) + kFloatsPerLine;
  for (size_t i = 0; i < (by_rows ? rows : depth); ++i) {
    std::memcpy(to + (i * stride), by_rows ? a.At(i, 0) : a.At(0, i),
                (by_rows ? depth : rows) * sizeof(float));
  }
  return by_rows ? Matrix{to, stride, 1} : Matrix{to, 1, stride};
}

}  // namespace

absl::Status GemmOnTarget(const MatMulSizes& sizes, const float* a_data,
                          const float* b_data, float* out,
                          const std::stop_token& stop) {
  const size_t m = sizes.m;
  const size_t k = sizes.k;
  const size_t n = sizes.n;
  const Matrix a =
      sizes.transpose_a ? Matrix{a_data, 1, m} : Matrix{a_data, k, 1};
  const Matrix b =
      sizes.transpose_b ? Matrix{b_data, 1, k} : Matrix{b_data, n, 1};
  // Lines that are far apart compete for the cache's sets and for the TLB.
  const bool packs_a =
      n >= 256 && std::max(a.row_stride, a.column_stride) >= 1024;
  constexpr size_t kPanelSize = kDepth * kPanelWidth;
  constexpr size_t kBlockSize =
      (kDepth + kFloatsPerLine) * (kBlockRows + kFloatsPerLine);
  const auto scratch =
      hwy::AllocateAligned<float>(kPanelSize + (packs_a ? kBlockSize : 0));
  if (scratch == nullptr) {
    return absl::ResourceExhaustedError("the system is out of memory");
  }
  float* const panel = scratch.get();
  for (size_t i = 0; i < m; i += kBlockRows) {
    const size_t rows = std::min(kBlockRows, m - i);
    for (size_t p = 0; p < k; p += kDepth) {
      if (stop.stop_requested()) return absl::CancelledError("asked to stop");
      const size_t depth = std::min(kDepth, k - p);
      const Matrix block =
          packs_a ? PackBlock(a.From(i, p), rows, depth, panel + kPanelSize)
                  : a.From(i, p);
      for (size_t j = 0; j < n; j += kPanelWidth) {
        MultiplyPanel(
            block, rows, b.From(p, j), depth, panel,
            {out + (i * n) + j, n, std::min(kPanelWidth, n - j), p > 0});
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace pardev::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pardev::internal::cpu {

HWY_EXPORT(GemmOnTarget);

absl::Status Gemm(const MatMulSizes& sizes, const float* a, const float* b,
                  float* out, const std::stop_token& stop) {
  return HWY_DYNAMIC_DISPATCH(GemmOnTarget)(sizes, a, b, out, stop);
}

}  // namespace pardev::internal::cpu
#endif  // HWY_ONCE
