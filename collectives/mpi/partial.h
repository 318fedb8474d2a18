#ifndef PARDEV_COLLECTIVES_MPI_PARTIAL_H_
#define PARDEV_COLLECTIVES_MPI_PARTIAL_H_

#include <cstddef>

#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"

namespace pardev::internal::mpi {

// The form in which one process's share of a reduction travels, so that the
// total keeps the rules of Reduction. 16-bit floats are float32, a mean is a
// sum, and an integer mean's sum is an int64, or two for a 64-bit type.
class Partial {
 public:
  Partial(DType dtype, Reduction reduction, int ranks);

  // How partial results are combined with each other.
  DType dtype() const { return wide_dtype_; }
  Reduction reduction() const {
    return reduction_ == Reduction::kMean ? Reduction::kSum : reduction_;
  }

  // Values of dtype() per element of the input, and their bytes.
  size_t lanes() const { return lanes_; }
  size_t bytes() const { return lanes_ * ElementSize(wide_dtype_); }

  bool is_wider() const { return bytes() > ElementSize(dtype_); }
  // Whether a total from ReduceElements is already the result.
  bool is_plain() const { return !is_wider() && reduction() == reduction_; }

  // Combines `count` elements of the inputs, of which there may be one.
  void Combine(absl::Span<const std::byte* const> inputs, size_t count,
               std::byte* partial) const;

  // Turns the total of all processes into the result. They do not overlap.
  void Finish(const std::byte* total, size_t count, std::byte* result) const;

 private:
  DType dtype_;
  Reduction reduction_;
  int ranks_;
  DType wide_dtype_;
  size_t lanes_ = 1;
};

}  // namespace pardev::internal::mpi

#endif  // PARDEV_COLLECTIVES_MPI_PARTIAL_H_
