// The loops of the training ops that pass over every parameter or activation,
// chosen at run time as those of loops.h are. All versions give the same bits.

#ifndef PARDEV_HOSTS_EAGER_CPU_TRAINING_LOOPS_H_
#define PARDEV_HOSTS_EAGER_CPU_TRAINING_LOOPS_H_

#include <array>
#include <cstddef>
#include <tuple>

#include "hosts/eager/training/elements.h"

namespace pardev::internal::cpu {

// What a loop writes overlaps nothing else that it is given.
template <typename T>
struct TrainingLoops {
  double (*sum_of_squares)(const T* x, size_t size);
  // By the number of slots. The others are null.
  std::array<void (*)(training::Step<T> step, const T* gradient, T* weight,
                      T* first, T* second, size_t size),
             3>
      update;
  void (*dropout)(training::DropoutMask<T> mask, const T* x, T* out,
                  size_t rows, size_t row_size);
};

using AllTrainingLoops =
    std::tuple<TrainingLoops<float>, TrainingLoops<double>>;

const AllTrainingLoops& BestTrainingLoops();

template <typename T>
const TrainingLoops<T>& TrainingLoopsOf() {
  return std::get<TrainingLoops<T>>(BestTrainingLoops());
}

}  // namespace pardev::internal::cpu

#endif  // PARDEV_HOSTS_EAGER_CPU_TRAINING_LOOPS_H_
