// The attributes of the training ops, for shape functions and kernels alike.

#ifndef PARDEV_HOSTS_EAGER_TRAINING_ARGUMENTS_H_
#define PARDEV_HOSTS_EAGER_TRAINING_ARGUMENTS_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/parallel_device/op.h"

namespace pardev::internal::training {

// Where things are in the counters, and in a row of the plan.
enum Counter : uint8_t { kSteps, kSkippedSteps, kNorm, kFirstUpdateCount };
enum PlanColumn : uint8_t { kFactor, kFirstBias, kSecondBias, kPlanColumns };

struct Rule {
  int64_t slots;
  double rate;
  double beta1;
  double beta2;
  double epsilon;
  double decay;   // Times the weight, added to the gradient.
  double shrink;  // Multiplies the weight.
};

absl::StatusOr<Rule> ParseRule(const Attributes& attributes);

// Reads "indices", which ascend and are below `variables`.
absl::StatusOr<Shape> ParseIndices(const Attributes& attributes,
                                   int64_t variables);

// A plan, for consecutive variables that all have a gradient or all lack one.
struct PlanRun {
  size_t first;
  size_t count;
  bool present;
  double scale;
  double max_norm;
  double beta1;
  double beta2;
};

// The runs cover one variable more than there are, which stands for the step's
// own counters.
absl::StatusOr<std::vector<PlanRun>> ParsePlan(const Attributes& attributes,
                                               int64_t variables);

struct DropoutKey {
  static constexpr int kStepBits = 48;
  static constexpr int kLayerBits = 15;

  double rate;
  uint64_t seed;
  int64_t step;
  int64_t layer;
  int64_t first_example;
};

absl::StatusOr<DropoutKey> ParseDropout(const Attributes& attributes,
                                        const TensorSpec& x);

struct Smoothing {
  double momentum;
  double epsilon;
};

absl::StatusOr<Smoothing> ParseSmoothing(const Attributes& attributes);

}  // namespace pardev::internal::training

#endif  // PARDEV_HOSTS_EAGER_TRAINING_ARGUMENTS_H_
