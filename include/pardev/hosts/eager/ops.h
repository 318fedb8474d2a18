// The built-in ops, as typed calls. Each runs one op on `executor`, with the
// tensors as inputs in the order given, and blocks as Executor::Execute does.
// The op and its attributes are named as the function and its parameters are,
// unless the comment gives other names.
//
// Arithmetic takes float32, float64, int32 and int64, and never converts: the
// inputs share a dtype. Integers wrap. A negative axis counts from the end.
// Sum and Mean accumulate floats in float64. An unknown attribute is an error.
//
// A GPU finds a division by zero, or an index or label out of range, after the
// op has returned. Reads fail with it until Device::Synchronize has reported
// it.

#ifndef PARDEV_HOSTS_EAGER_OPS_H_
#define PARDEV_HOSTS_EAGER_OPS_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::ops {

// These broadcast as NumPy does. Integer Div truncates toward zero, and by zero
// is INVALID_ARGUMENT. Equal takes any data type, and gives bool.
absl::StatusOr<Tensor> Add(Executor& executor, const Tensor& a,
                           const Tensor& b);
absl::StatusOr<Tensor> Sub(Executor& executor, const Tensor& a,
                           const Tensor& b);
absl::StatusOr<Tensor> Mul(Executor& executor, const Tensor& a,
                           const Tensor& b);
absl::StatusOr<Tensor> Div(Executor& executor, const Tensor& a,
                           const Tensor& b);
absl::StatusOr<Tensor> Equal(Executor& executor, const Tensor& a,
                             const Tensor& b);

absl::StatusOr<Tensor> Neg(Executor& executor, const Tensor& x);
absl::StatusOr<Tensor> Square(Executor& executor, const Tensor& x);
// Keeps NaN.
absl::StatusOr<Tensor> Relu(Executor& executor, const Tensor& x);
// `gradient` where x > 0, and 0 elsewhere. `x` is Relu's input or its output.
absl::StatusOr<Tensor> ReluGrad(Executor& executor, const Tensor& gradient,
                                const Tensor& x);

// For float32 and float64.
absl::StatusOr<Tensor> Sqrt(Executor& executor, const Tensor& x);
absl::StatusOr<Tensor> Exp(Executor& executor, const Tensor& x);
absl::StatusOr<Tensor> Log(Executor& executor, const Tensor& x);
absl::StatusOr<Tensor> Tanh(Executor& executor, const Tensor& x);

// Between any two data types. A float becomes an integer by truncating and
// saturating, and NaN becomes 0.
absl::StatusOr<Tensor> Cast(Executor& executor, const Tensor& x, DType dtype);

// The product of two matrices.
absl::StatusOr<Tensor> MatMul(Executor& executor, const Tensor& a,
                              const Tensor& b, bool transpose_a = false,
                              bool transpose_b = false);

// Over `axes`, or over every axis when that attribute is absent. The mean of
// nothing is NaN, or INVALID_ARGUMENT for integers, whose mean truncates toward
// zero and never wraps.
absl::StatusOr<Tensor> Sum(Executor& executor, const Tensor& x);
absl::StatusOr<Tensor> Sum(Executor& executor, const Tensor& x, Shape axes,
                           bool keep_dims = false);
absl::StatusOr<Tensor> Mean(Executor& executor, const Tensor& x);
absl::StatusOr<Tensor> Mean(Executor& executor, const Tensor& x, Shape axes,
                            bool keep_dims = false);

// The int64 index of the first largest element along `axis`. NaN is largest.
absl::StatusOr<Tensor> ArgMax(Executor& executor, const Tensor& x,
                              int64_t axis = -1);

// These two share the input's memory. One dimension of `shape` may be -1.
absl::StatusOr<Tensor> Identity(Executor& executor, const Tensor& x);
absl::StatusOr<Tensor> Reshape(Executor& executor, const Tensor& x,
                               Shape shape);

// The number of elements, as an int64 scalar.
absl::StatusOr<Tensor> Size(Executor& executor, const Tensor& x);

// `value` converted as Cast would. Attributes: "dtype", "shape" and "value".
absl::StatusOr<Tensor> Fill(Executor& executor, const TensorSpec& spec,
                            double value);
absl::StatusOr<Tensor> ZerosLike(Executor& executor, const Tensor& x);
absl::StatusOr<Tensor> OnesLike(Executor& executor, const Tensor& x);

struct RandomOptions {
  uint64_t seed = 0;
  // Tells apart the draws made with one seed.
  uint64_t stream = 0;
  // The index of the first element, for making one part of a larger tensor.
  int64_t offset = 0;
  double minval = 0;
  double maxval = 1;
};

// Floats in [minval, maxval). An element depends only on the options and its
// index. Attributes: "dtype", "shape" and the fields of `options`.
absl::StatusOr<Tensor> RandomUniform(Executor& executor, const TensorSpec& spec,
                                     const RandomOptions& options = {});

// The rows of `x` at `indices`, which are of any shape and any integer type.
// INVALID_ARGUMENT for an index that is negative or past the last row.
absl::StatusOr<Tensor> Gather(Executor& executor, const Tensor& x,
                              const Tensor& indices);

struct CrossEntropy {
  Tensor loss;      // [examples]
  Tensor backprop;  // [examples, classes]: each loss's gradient by its logits.
};

// Takes float logits [examples, classes], and labels [examples] of any integer
// type. INVALID_ARGUMENT for a label that is not a class.
absl::StatusOr<CrossEntropy> SparseSoftmaxCrossEntropy(Executor& executor,
                                                       const Tensor& logits,
                                                       const Tensor& labels);

// INVALID_ARGUMENT, "assertion failed", unless all of the bool tensor is true.
absl::Status Assert(Executor& executor, const Tensor& condition,
                    absl::string_view message = "");

// Ops for gradients. They take a shape from a tensor rather than an attribute,
// so they work on parallel tensors whose components differ in shape.

// A new handle to the memory of `x`, where Identity may return `x` itself.
absl::StatusOr<Tensor> Alias(Executor& executor, const Tensor& x);
// Undoes a broadcast: sums `x` down to the shape of `like`.
absl::StatusOr<Tensor> SumLike(Executor& executor, const Tensor& x,
                               const Tensor& like);
absl::StatusOr<Tensor> ReshapeLike(Executor& executor, const Tensor& x,
                                   const Tensor& like);
// The gradient by `x` of Sum or Mean, given that of its result, with or without
// kept dimensions. These ops accept the attributes of Sum and Mean as they are.
absl::StatusOr<Tensor> SumGrad(Executor& executor, const Tensor& gradient,
                               const Tensor& x);
absl::StatusOr<Tensor> SumGrad(Executor& executor, const Tensor& gradient,
                               const Tensor& x, Shape axes);
absl::StatusOr<Tensor> MeanGrad(Executor& executor, const Tensor& gradient,
                                const Tensor& x);
absl::StatusOr<Tensor> MeanGrad(Executor& executor, const Tensor& gradient,
                                const Tensor& x, Shape axes);
// The gradient by `x` of Gather(x, indices). Repeated rows add up.
absl::StatusOr<Tensor> GatherGrad(Executor& executor, const Tensor& gradient,
                                  const Tensor& x, const Tensor& indices);

// Combines `x` over the replicas of the running parallel device; without one,
// the group is this device alone. `merge_op` is "Add", "Mul", "Min" or "Max".
// `final_op` is "Id", or "Div" to divide by the size of the group. The op also
// checks "group_size" if given, and ignores keys, since calls match by order.
absl::StatusOr<Tensor> CollectiveReduce(Executor& executor, const Tensor& x,
                                        absl::string_view merge_op = "Add",
                                        absl::string_view final_op = "Id");

// Variables. A variable's first value fixes its dtype and shape. An update is
// atomic, and changes no tensor: it works in place when nothing else holds the
// value, and on a copy otherwise. So drop what you have read before updating.

// "VarHandleOp": a new variable, with no value or with `initial_value`.
absl::StatusOr<Tensor> MakeVariable(Executor& executor);
absl::StatusOr<Tensor> MakeVariable(Executor& executor,
                                    const Tensor& initial_value);
// "ReadVariableOp": the value, without a copy. FAILED_PRECONDITION if none.
absl::StatusOr<Tensor> ReadVariable(Executor& executor, const Tensor& variable);
// "AssignVariableOp".
absl::Status AssignVariable(Executor& executor, const Tensor& variable,
                            const Tensor& value);
// "AssignAddVariableOp".
absl::Status AssignAddVariable(Executor& executor, const Tensor& variable,
                               const Tensor& value);
// "DestroyResourceOp": frees the value now. Any later use is NOT_FOUND.
absl::Status DestroyVariable(Executor& executor, const Tensor& variable);

struct MomentumOptions {
  double learning_rate = 0;
  double momentum = 0;
  // Under a parallel device, meets the other replicas after every check and
  // before the first write, so that all of them apply the step or none does.
  bool synchronized = false;
};

// For each (variable, velocity, gradient) in `triples`, where the first two are
// float variables: velocity = momentum * velocity + gradient, and then
// variable -= learning_rate * velocity. After a failure none has changed.
// Attributes: the fields of `options`.
absl::Status ApplyMomentum(Executor& executor, absl::Span<const Tensor> triples,
                           const MomentumOptions& options);

}  // namespace pardev::ops

#endif  // PARDEV_HOSTS_EAGER_OPS_H_
