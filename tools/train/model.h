#ifndef PARDEV_TOOLS_TRAIN_MODEL_H_
#define PARDEV_TOOLS_TRAIN_MODEL_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/batch_norm.h"

namespace train {

struct ModelOptions {
  std::vector<int64_t> widths;  // From the input to the logits.
  double dropout = 0;
  bool batch_norm = false;
  uint64_t seed = 0;
};

// Where some examples are in training, which decides their dropout.
struct Place {
  int64_t step = 0;
  int64_t first_example = 0;  // Within the step.
};

// Dense layers. Between them come batch normalization, ReLU and dropout.
class Model {
 public:
  // The weights depend only on `options`, so every replica has the same.
  static absl::StatusOr<Model> Create(pardev::Executor& executor,
                                      const ModelOptions& options);

  absl::Span<const pardev::Tensor> trainable() const { return trainable_; }
  // Those and the running statistics, by their names in a file.
  const std::map<std::string, pardev::Tensor>& variables() const {
    return variables_;
  }

  // Without `training`, evaluates.
  absl::StatusOr<pardev::Tensor> Logits(
      pardev::Executor& executor, const pardev::Tensor& inputs,
      std::optional<Place> training = std::nullopt) const;

 private:
  struct Layer {
    pardev::Tensor weight;
    // One or the other, since normalizing would cancel a bias.
    pardev::Tensor bias;
    std::optional<pardev::BatchNorm> norm;
  };

  absl::Status AddLayer(pardev::Executor& executor);

  ModelOptions options_;
  std::vector<Layer> layers_;
  pardev::Tensors trainable_;
  std::map<std::string, pardev::Tensor> variables_;
};

}  // namespace train

#endif  // PARDEV_TOOLS_TRAIN_MODEL_H_
