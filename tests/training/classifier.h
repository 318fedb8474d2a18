#ifndef PARDEV_TESTS_TRAINING_CLASSIFIER_H_
#define PARDEV_TESTS_TRAINING_CLASSIFIER_H_

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pardev/collectives/dtype.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/training/batch_norm.h"
#include "pardev/training/fused_optimizer.h"
#include "pardev/training/schedule.h"
#include "tests/training/fixture.h"

namespace pardev::testing {

struct Recipe {
  OptimizerOptions optimizer;
  Schedule schedule;
  DType dtype = DType::kFloat32;
  double dropout = 0;
  bool normalizes = true;
  // Replica r splits its shard into this many micro-batches, plus r.
  std::optional<int> micro_batches;
};

// The network of pytorch_reference.py, with dropout too. Its batches have 13
// examples or 5, and one of its variables is used only on every third step.
class Classifier {
 public:
  Classifier(ParallelDevice& device, const Recipe& recipe);

  absl::Status Train(int64_t first_step, int64_t end_step,
                     const CallOptions& options = {});

  // The weights, the running statistics and the logits of two examples.
  Values Results();

  // Those that the optimizer updates, and then the running statistics.
  Tensors variables() const;
  FusedOptimizer& optimizer() { return *optimizer_; }

 private:
  absl::StatusOr<Tensor> Logits(Executor& executor, const Tensor& x,
                                std::optional<int64_t> step,
                                int64_t first_example) const;
  absl::StatusOr<Tensor> Losses(Replica& replica, GradientTape& tape,
                                int64_t step, Shard examples) const;
  absl::Status Step(Replica& replica, int64_t step);

  ParallelDevice& device_;
  Recipe recipe_;
  BatchNorm norm_;
  Tensor first_;
  Tensor second_;
  Tensor bias_;
  Tensor gain_;
  std::unique_ptr<FusedOptimizer> optimizer_;
};

// The results of 20 steps. Fails the test if the replicas then differ.
Values TrainedResults(ParallelDevice& device, const Recipe& recipe);

// The largest difference: infinite for a NaN, or for lists of different length.
double Distance(absl::Span<const double> a, absl::Span<const double> b);

}  // namespace pardev::testing

#endif  // PARDEV_TESTS_TRAINING_CLASSIFIER_H_
