// Reads the attributes of built-in ops, for shape functions and kernels alike.

#ifndef PARDEV_HOSTS_EAGER_OP_ATTRIBUTES_H_
#define PARDEV_HOSTS_EAGER_OP_ATTRIBUTES_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "absl/status/statusor.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/op.h"

namespace pardev::internal {

// Which axes an op reduces.
struct ReducedAxes {
  Shape kept;         // The input's shape with 1 for each of them.
  Shape dropped;      // The input's shape without them.
  int64_t count = 1;  // How many elements make each result.
};

// Reads "axes".
absl::StatusOr<ReducedAxes> ParseAxes(const Attributes& attributes,
                                      const Shape& shape);

// Reads "axis", and counts it from the front.
absl::StatusOr<size_t> ParseAxis(const Attributes& attributes,
                                 const Shape& shape);

// Reads "dtype" and "shape".
absl::StatusOr<TensorSpec> ParseSpec(const Attributes& attributes);

// The bytes of one element of any data type, at the front.
using ElementBytes = std::array<std::byte, sizeof(double)>;

// Reads "value", a number, an integer or a bool, as an element of `dtype`.
absl::StatusOr<ElementBytes> ParseFillValue(const Attributes& attributes,
                                            DType dtype);

// The sizes of a product: [m, k] times [k, n].
struct MatMulSizes {
  bool transpose_a;
  bool transpose_b;
  int64_t m;
  int64_t k;
  int64_t n;
};

absl::StatusOr<MatMulSizes> ParseMatMul(const Attributes& attributes,
                                        const TensorSpec& a,
                                        const TensorSpec& b);

// The bounds come back rounded to `dtype`.
absl::StatusOr<ops::RandomOptions> ParseRandom(const Attributes& attributes,
                                               DType dtype);

absl::StatusOr<ops::MomentumOptions> ParseMomentum(
    const Attributes& attributes);

}  // namespace pardev::internal

#endif  // PARDEV_HOSTS_EAGER_OP_ATTRIBUTES_H_
