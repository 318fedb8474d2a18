#include "pardev/training/sgd.h"

#include <cmath>
#include <cstddef>
#include <memory>
#include <unordered_set>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/op_names.h"
#include "pardev/training/optimizer.h"
#include "pardev/training/variables.h"

namespace pardev {
namespace {

class Sgd final : public Optimizer {
 public:
  Sgd(Tensors variables, Tensors velocities, const SgdOptions& options)
      : Optimizer(std::move(variables)),
        velocities_(std::move(velocities)),
        op_{internal::op_names::kApplyMomentum,
            {{"learning_rate", options.learning_rate},
             {"momentum", options.momentum},
             {"synchronized", true}}} {}

 private:
  absl::Status Update(Executor& executor,
                      absl::Span<const Tensor> gradients) override {
    Tensors triples;
    triples.reserve(3 * gradients.size());
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (gradients[i] == nullptr) continue;
      triples.insert(triples.end(),
                     {variables()[i], velocities_[i], gradients[i]});
    }
    return executor.Execute(op_, triples).status();
  }

  const Tensors velocities_;
  const Op op_;
};

absl::Status CheckOption(absl::string_view name, double value) {
  if (std::isfinite(value) && value >= 0) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(name, " must be finite and not negative, but is ", value));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Optimizer>> CreateSgd(
    Executor& executor, absl::Span<const Tensor> variables,
    const SgdOptions& options) {
  PARDEV_RETURN_IF_ERROR(CheckOption("learning_rate", options.learning_rate));
  PARDEV_RETURN_IF_ERROR(CheckOption("momentum", options.momentum));
  PARDEV_RETURN_IF_ERROR(internal::CheckVariables(variables));
  std::unordered_set<Tensor> seen;
  Tensors velocities(variables.size());
  for (size_t i = 0; i < variables.size(); ++i) {
    if (!seen.insert(variables[i]).second) {
      return absl::InvalidArgumentError(
          absl::StrCat("variable ", i, " is listed twice"));
    }
    PARDEV_ASSIGN_OR_RETURN(const Tensor zeros, internal::ZerosLikeVariable(
                                                    executor, variables[i]));
    if (!IsFloat(zeros->dtype())) {
      return absl::InvalidArgumentError(
          absl::StrCat("variable ", i, " must hold floats, but holds ",
                       DTypeName(zeros->dtype())));
    }
    PARDEV_ASSIGN_OR_RETURN(
        velocities[i],
        executor.ExecuteOne({internal::op_names::kVarHandleOp}, {zeros}));
  }
  return std::make_unique<Sgd>(Tensors(variables.begin(), variables.end()),
                               std::move(velocities), options);
}

}  // namespace pardev
