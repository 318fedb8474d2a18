// The ops that only training/ runs. They are not public, and their names start
// with "pardev.", so that they take none from users.
//
// Buffers. A buffer is a tensor that its one owner fills before sharing it.
//
//   Empty() {dtype, shape}       A new buffer.
//   Slice(x) {offset, shape}     A view of x's elements from `offset` on.
//   Write(buffer, inputs...) {offset, shape, op}
//       Runs `op`, an Op in a std::any, with its first output in that part of
//       the buffer, and returns the others. "Identity" copies its input there,
//       and "AssignAddVariableOp" adds it.
//   FillBeside(x) {dtype, shape, value}     Fill, placed where x is.
//   Copy(x)                      A tensor with memory of its own.
//   Fingerprint(x...)            A uint64 hash of all the bits.
//
// A step. `counters` is float64: the steps, the skipped steps, the last norm,
// and then how often each variable has been updated. `plan` has a row of three
// float64 for each variable. A rule is {slots, rate, beta1, beta2, epsilon,
// decay, shrink}, where 0, 1 and 2 slots are SGD, momentum beta1, and Adam.
//
//   SumOfSquares(x...)           A float64 scalar; infinity in place of NaN.
//   Plan(counters, squares) {indices, scale, max_norm, beta1, beta2}
//       The next counters and the plan, for a step on the variables at the
//       ascending `indices`, whose gradients are to be multiplied by `scale`.
//   Updated(plan row, gradient, weights, slots...) {rule}
//       The next weights and slots.
//   Update(counters variable, counters, plan, groups..., pairs...)
//       {indices, rule}
//       The same in place, for groups of a gradient, a variable and its slots.
//       The pairs are as in Assign.
//   Assign(variable, value, ...)
//       This and Update meet the other replicas after every check and before
//       the first write.
//
// Layers. The last axis holds the features. `moments` is float64: for each
// feature the sum of a, then for each that of a * b, and then the row count.
//
//   Dropout(x) {rate, seed, step, layer, first_example}
//   Moments(a, b, shift?)        Of a - shift and b - shift.
//   Statistics(moments, running mean, running variance, shift?)
//       {momentum, epsilon}      The mean, the inverse deviation, and the next
//                                running mean and variance.
//   Standardize(x, mean, inverse deviation)
//   StandardizeGrad(gradient, standardized, inverse deviation, their moments)

#ifndef PARDEV_HOSTS_EAGER_TRAINING_OPS_H_
#define PARDEV_HOSTS_EAGER_TRAINING_OPS_H_

#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "hosts/eager/op_registry.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal::training {

// Without their kernels.
std::vector<std::pair<std::string_view, OpDefinition>> Definitions();

namespace handlers {

absl::StatusOr<Tensors> Empty(const OpCall& call);
absl::StatusOr<Tensors> Slice(const OpCall& call);
absl::StatusOr<Tensors> Write(const OpCall& call);
absl::StatusOr<Tensors> Copy(const OpCall& call);
absl::StatusOr<Tensors> Update(const OpCall& call);
absl::StatusOr<Tensors> Assign(const OpCall& call);

}  // namespace handlers
}  // namespace pardev::internal::training

#endif  // PARDEV_HOSTS_EAGER_TRAINING_OPS_H_
