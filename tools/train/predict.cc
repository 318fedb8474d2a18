#include "tools/train/predict.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <map>
#include <memory>
#include <numeric>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/process_group.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/checkpoint.h"
#include "pardev/training/safetensors.h"
#include "tools/train/arrays.h"
#include "tools/train/dataset.h"
#include "tools/train/flags.h"
#include "tools/train/model.h"
#include "tools/train/sources.h"

namespace train {
namespace {

namespace ops = pardev::ops;
using pardev::DType;
using pardev::Tensor;

constexpr int64_t kPredictedRowsPerReplica = 256;

struct Classifier {
  Model model;
  Dataset scaling;  // It has no examples.
};

// The file's shapes give the layers, so the flags of its training are not
// needed.
absl::StatusOr<Classifier> LoadClassifier(const std::string& path, bool scales,
                                          pardev::ParallelDevice& device) {
  PARDEV_ASSIGN_OR_RETURN(const auto file, pardev::SafetensorsFile::Open(path));
  ModelOptions options = {.batch_norm = file.spec("layers.0.norm.scale").ok()};
  for (int layer = 0;; ++layer) {
    const auto weight = file.spec(absl::StrCat("layers.", layer, ".weight"));
    if (layer > 0 && absl::IsNotFound(weight.status())) break;
    PARDEV_RETURN_IF_ERROR(weight.status());
    if (weight->shape.size() != 2 || std::ranges::count(weight->shape, 0) > 0) {
      return absl::InvalidArgumentError(
          absl::StrCat(path, ": the weight of layer ", layer, " is ",
                       weight->ToString(), ", not [inputs, outputs]"));
    }
    if (layer == 0) options.widths.push_back(weight->shape[0]);
    options.widths.push_back(weight->shape[1]);
  }
  Classifier classifier = {.scaling = {.features = options.widths.front(),
                                       .classes = options.widths.back()}};
  PARDEV_ASSIGN_OR_RETURN(classifier.model, Model::Create(device, options));

  const auto center = file.spec(kCenterName);
  if (!center.ok() && scales) {
    return absl::InvalidArgumentError(absl::StrCat(
        path, " has no ", kCenterName,
        "; if the model takes its inputs as they are, add --scaling none"));
  }
  std::map<std::string, Tensor> variables = classifier.model.variables();
  const auto add = [&](const char* name, DType dtype,
                       double value) -> absl::StatusOr<Tensor> {
    PARDEV_ASSIGN_OR_RETURN(
        const Tensor start,
        ops::Fill(device, {dtype, {classifier.scaling.features}}, value));
    PARDEV_ASSIGN_OR_RETURN(Tensor variable, ops::MakeVariable(device, start));
    if (center.ok()) variables[name] = variable;
    return variable;
  };
  const bool is_wide = center.ok() && center->dtype == DType::kFloat64;
  PARDEV_ASSIGN_OR_RETURN(
      const Tensor centers,
      add(kCenterName, is_wide ? DType::kFloat64 : DType::kFloat32, 0));
  PARDEV_ASSIGN_OR_RETURN(const Tensor factors,
                          add(kScaleName, DType::kFloat32, 1));
  PARDEV_RETURN_IF_ERROR(pardev::LoadWeights(device, path, variables));
  PARDEV_ASSIGN_OR_RETURN(classifier.scaling.center,
                          ops::ReadVariable(device, centers));
  PARDEV_ASSIGN_OR_RETURN(classifier.scaling.scale,
                          ops::ReadVariable(device, factors));
  return classifier;
}

void AppendPrediction(absl::Span<const float> logits, bool json,
                      std::string& text) {
  const auto best = std::ranges::max_element(logits);
  std::vector<double> shares;
  for (const double logit : logits) shares.push_back(std::exp(logit - *best));
  const double total = std::reduce(shares.begin(), shares.end());
  for (double& share : shares) share /= total;
  absl::StrAppend(&text, json ? R"({"class":)" : "", best - logits.begin(),
                  json ? R"(,"probabilities":[)" : ",",
                  absl::StrJoin(shares, ","), json ? "]}\n" : "\n");
}

absl::StatusOr<std::string> PredictRows(pardev::Replica& replica,
                                        const Classifier& classifier,
                                        const Array& inputs, pardev::Shard rows,
                                        bool json) {
  pardev::Device& host = *inputs.tensor->device();
  std::vector<int64_t> indices(rows.size);
  std::iota(indices.begin(), indices.end(), rows.begin);
  PARDEV_ASSIGN_OR_RETURN(Tensor x, pardev::MakeTensor<int64_t>(host, indices));
  PARDEV_ASSIGN_OR_RETURN(x, ops::Gather(host, inputs.tensor, x));
  PARDEV_ASSIGN_OR_RETURN(x, ops::Reshape(host, x, {rows.size, inputs.width}));
  PARDEV_ASSIGN_OR_RETURN(x, ScaleInputs(replica, classifier.scaling, x));
  PARDEV_ASSIGN_OR_RETURN(x, classifier.model.Logits(replica, x));
  PARDEV_ASSIGN_OR_RETURN(const std::vector<float> logits,
                          pardev::ToVector<float>(x));
  const int64_t classes = classifier.scaling.classes;
  std::string text;
  for (int64_t row = 0; row < rows.size; ++row) {
    const auto own = absl::MakeSpan(logits).subspan(row * classes, classes);
    if (!std::ranges::all_of(own, [](float y) { return std::isfinite(y); })) {
      return inputs.Error("the model's output for example ", rows.begin + row,
                          " is not finite");
    }
    AppendPrediction(own, json, text);
  }
  return text;
}

}  // namespace

absl::StatusOr<int> Predict(const Flags& flags) {
  if (!flags.alone) {
    PARDEV_ASSIGN_OR_RETURN(const auto world, pardev::ProcessGroup::World());
    if (world.index() != 0) return EXIT_SUCCESS;
  }
  PARDEV_ASSIGN_OR_RETURN(const auto context, pardev::Context::Create());
  PARDEV_ASSIGN_OR_RETURN(
      const auto device,
      context->CreateParallelDevice(
          "parallel:0",
          flags.devices.empty() ? DefaultDevices(flags.batch, 1) : flags.devices,
          {.timeout = absl::Seconds(flags.timeout)}));
  PARDEV_ASSIGN_OR_RETURN(const auto host, context->FindDevice("cpu:0"));
  PARDEV_ASSIGN_OR_RETURN(
      const Classifier classifier,
      LoadClassifier(flags.checkpoint.empty() ? flags.weights : flags.checkpoint,
                     flags.data.scales, *device));
  PARDEV_ASSIGN_OR_RETURN(
      const Array inputs,
      ReadInputs({.path = flags.predict, .mmap = flags.data.mmap}, *host));
  if (inputs.width != classifier.scaling.features) {
    return inputs.Error("holds ", inputs.spec.ToString(),
                        ", but the model takes examples of ",
                        classifier.scaling.features, " values");
  }
  PARDEV_RETURN_IF_ERROR(CheckFinite(inputs));

  if (!flags.json) {
    std::cout << "class";
    for (int64_t i = 0; i < classifier.scaling.classes; ++i) {
      std::cout << ",p" << i;
    }
    std::cout << '\n';
  }
  std::vector<std::string> texts(device->size());
  const int64_t step = kPredictedRowsPerReplica * device->size();
  for (int64_t first = 0; first < inputs.rows; first += step) {
    PARDEV_RETURN_IF_ERROR(device->Run([&](pardev::Replica& replica) {
      pardev::Shard rows = pardev::ShardOf(std::min(step, inputs.rows - first),
                                           replica.rank(), replica.size());
      rows.begin += first;
      PARDEV_ASSIGN_OR_RETURN(
          texts[replica.rank()],
          PredictRows(replica, classifier, inputs, rows, flags.json));
      return absl::OkStatus();
    }));
    std::cout << absl::StrJoin(texts, "") << std::flush;
    if (!std::cout) return absl::ErrnoToStatus(errno, "cannot write to stdout");
  }
  return EXIT_SUCCESS;
}

}  // namespace train
