#include "tools/train/model.h"

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/batch_norm.h"
#include "pardev/training/random.h"

namespace train {

namespace ops = pardev::ops;
using pardev::DType;
using pardev::Tensor;

absl::StatusOr<Model> Model::Create(pardev::Executor& executor,
                                    const ModelOptions& options) {
  Model model;
  model.options_ = options;
  while (model.layers_.size() + 1 < options.widths.size()) {
    PARDEV_RETURN_IF_ERROR(model.AddLayer(executor));
  }
  return model;
}

absl::Status Model::AddLayer(pardev::Executor& executor) {
  const size_t index = layers_.size();
  const int64_t inputs = options_.widths[index];
  const int64_t outputs = options_.widths[index + 1];
  const std::string prefix = absl::StrCat("layers.", index, ".");
  const auto add_trainable = [&](const char* name, const Tensor& variable) {
    trainable_.push_back(variable);
    variables_[prefix + name] = variable;
  };

  Layer& layer = layers_.emplace_back();
  PARDEV_ASSIGN_OR_RETURN(
      const Tensor weight,
      pardev::GlorotUniform(executor, {DType::kFloat32, {inputs, outputs}},
                            options_.seed, index));
  PARDEV_ASSIGN_OR_RETURN(layer.weight, ops::MakeVariable(executor, weight));
  add_trainable("weight", layer.weight);
  if (options_.batch_norm && index + 2 < options_.widths.size()) {
    PARDEV_ASSIGN_OR_RETURN(layer.norm,
                            pardev::BatchNorm::Create(executor, outputs));
    add_trainable("norm.scale", layer.norm->scale());
    add_trainable("norm.offset", layer.norm->offset());
    variables_[prefix + "norm.running_mean"] = layer.norm->running_mean();
    variables_[prefix + "norm.running_variance"] =
        layer.norm->running_variance();
    return absl::OkStatus();
  }
  PARDEV_ASSIGN_OR_RETURN(const Tensor zeros,
                          ops::Fill(executor, {DType::kFloat32, {outputs}}, 0));
  PARDEV_ASSIGN_OR_RETURN(layer.bias, ops::MakeVariable(executor, zeros));
  add_trainable("bias", layer.bias);
  return absl::OkStatus();
}

absl::StatusOr<Tensor> Model::Logits(pardev::Executor& executor,
                                     const Tensor& inputs,
                                     std::optional<Place> training) const {
  Tensor x = inputs;
  for (size_t i = 0; i < layers_.size(); ++i) {
    const Layer& layer = layers_[i];
    PARDEV_ASSIGN_OR_RETURN(const Tensor weight,
                            ops::ReadVariable(executor, layer.weight));
    PARDEV_ASSIGN_OR_RETURN(x, ops::MatMul(executor, x, weight));
    if (layer.norm.has_value()) {
      PARDEV_ASSIGN_OR_RETURN(x, training ? layer.norm->Train(executor, x)
                                          : layer.norm->Evaluate(executor, x));
    } else {
      PARDEV_ASSIGN_OR_RETURN(const Tensor bias,
                              ops::ReadVariable(executor, layer.bias));
      PARDEV_ASSIGN_OR_RETURN(x, ops::Add(executor, x, bias));
    }
    if (i + 1 == layers_.size()) break;
    PARDEV_ASSIGN_OR_RETURN(x, ops::Relu(executor, x));
    if (training && options_.dropout > 0) {
      PARDEV_ASSIGN_OR_RETURN(
          x, pardev::Dropout(executor, x, training->first_example,
                             {.rate = options_.dropout,
                              .seed = options_.seed,
                              .step = training->step,
                              .layer = static_cast<int64_t>(i)}));
    }
  }
  return x;
}

}  // namespace train
