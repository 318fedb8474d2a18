#include "hosts/eager/cpu/training_loops.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <tuple>

#include "hosts/eager/random_elements.h"
#include "hosts/eager/training/elements.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "hosts/eager/cpu/training_loops.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
#include "hwy/highway.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace pardev::internal::cpu::HWY_NAMESPACE {
namespace {

// Keeps a fixed number of partial sums, whatever the width of a vector.
template <typename T>
double SumOfSquares(const T* HWY_RESTRICT x, size_t size) {
  constexpr size_t kLanes = 32;
  double lanes[kLanes] = {};
  for (; size >= kLanes; size -= kLanes, x += kLanes) {
    for (size_t i = 0; i < kLanes; ++i) lanes[i] += double{x[i]} * x[i];
  }
  double total = 0;
  for (size_t i = 0; i < size; ++i) total += double{x[i]} * x[i];
  for (const double lane : lanes) total += lane;
  return total;
}

template <int kSlots, typename T>
HWY_FLATTEN void Update(training::Step<T> step, const T* HWY_RESTRICT gradient,
                        T* HWY_RESTRICT weight, T* HWY_RESTRICT first,
                        T* HWY_RESTRICT second, size_t size) {
  for (size_t i = 0; i < size; ++i) {
    T values[3] = {weight[i]};
    if constexpr (kSlots > 0) values[1] = first[i];
    if constexpr (kSlots > 1) values[2] = second[i];
    step.template Take<kSlots>(gradient[i], values[0], values[1], values[2]);
    weight[i] = values[0];
    if constexpr (kSlots > 0) first[i] = values[1];
    if constexpr (kSlots > 1) second[i] = values[2];
  }
}

// Draws a tile of bits and then applies it, so that both loops vectorize.
template <typename T>
HWY_FLATTEN void Dropout(training::DropoutMask<T> mask, const T* HWY_RESTRICT x,
                         T* HWY_RESTRICT out, size_t rows, size_t row_size) {
  constexpr size_t kPerBlock = training::DropoutMask<T>::kPerBlock;
  constexpr uint32_t kBlocks = 32;
  uint32_t bits[kBlocks * kPerBlock];
  for (size_t row = 0; row < rows; ++row) {
    for (size_t done = 0; done < row_size;) {
      const size_t size = std::min(row_size - done, kBlocks * kPerBlock);
      const auto first = static_cast<uint32_t>(done / kPerBlock);
      const auto blocks =
          static_cast<uint32_t>((size + kPerBlock - 1) / kPerBlock);
      for (uint32_t block = 0; block < blocks; ++block) {
        const elements::RandomBlock drawn =
            mask.Bits(static_cast<uint32_t>(row), first + block);
        for (size_t i = 0; i < kPerBlock; ++i) {
          bits[(block * kPerBlock) + i] = drawn.v[i];
        }
      }
      for (size_t i = 0; i < size; ++i) out[i] = mask.Apply(x[i], bits[i]);
      x += size;
      out += size;
      done += size;
    }
  }
}

template <typename T>
TrainingLoops<T> Describe() {
  return {
      SumOfSquares<T>, {Update<0, T>, Update<1, T>, Update<2, T>}, Dropout<T>};
}

void DescribeTraining(AllTrainingLoops* loops) {
  std::get<0>(*loops) = Describe<float>();
  std::get<1>(*loops) = Describe<double>();
}

}  // namespace
}  // namespace pardev::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pardev::internal::cpu {

HWY_EXPORT(DescribeTraining);

const AllTrainingLoops& BestTrainingLoops() {
  static const AllTrainingLoops kLoops = [] {
    AllTrainingLoops loops;
    HWY_DYNAMIC_DISPATCH(DescribeTraining)(&loops);
    return loops;
  }();
  return kLoops;
}

}  // namespace pardev::internal::cpu
#endif  // HWY_ONCE
