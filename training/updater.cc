#include "training/updater.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <unordered_set>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "device_thread/errors.h"
#include "device_thread/float_mode.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/parallel_tensor.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/fused_optimizer.h"
#include "training/bucket_layout.h"
#include "training/buffers.h"
#include "training/gradient_buckets.h"
#include "training/op_names.h"
#include "training/running_statistics.h"
#include "training/variables.h"

namespace pardev::internal {
namespace {

namespace op = op_names;

constexpr int64_t kPlanColumns = 3;

absl::Status CheckOption(absl::string_view name, double value) {
  if (std::isfinite(value) && value >= 0) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(name, " must be finite and not negative, but is ", value));
}

absl::Status CheckOptions(const OptimizerOptions& options) {
  if (options.kind > OptimizerKind::kAdamW) {
    return absl::InvalidArgumentError("there is no such kind of optimizer");
  }
  const std::pair<const char*, double> numbers[] = {
      {"learning_rate", options.learning_rate},
      {"momentum", options.momentum},
      {"beta1", options.beta1},
      {"beta2", options.beta2},
      {"epsilon", options.epsilon},
      {"weight_decay", options.weight_decay},
      {"max_gradient_norm", options.max_gradient_norm}};
  for (const auto& [name, value] : numbers) {
    PARDEV_RETURN_IF_ERROR(CheckOption(name, value));
  }
  if (options.beta1 < 1 && options.beta2 < 1 && options.epsilon > 0) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "beta1 and beta2 must be below 1 and epsilon positive, but they are ",
      options.beta1, ", ", options.beta2, " and ", options.epsilon));
}

// The values of `variables`, if an optimizer can update them.
absl::StatusOr<Tensors> ReadWeights(Executor& executor,
                                    absl::Span<const Tensor> variables) {
  PARDEV_RETURN_IF_ERROR(CheckVariables(variables));
  std::unordered_set<Tensor> seen;
  Tensors values(variables.size());
  for (size_t i = 0; i < variables.size(); ++i) {
    if (!seen.insert(variables[i]).second) {
      return absl::InvalidArgumentError(
          absl::StrCat("variable ", i, " is listed twice"));
    }
    PARDEV_ASSIGN_OR_RETURN(values[i], ReadVariable(executor, variables[i]));
    const DType dtype = values[i]->dtype();
    if (dtype != DType::kFloat32 && dtype != DType::kFloat64) {
      return absl::InvalidArgumentError(absl::StrCat(
          "variable ", i, " must hold float32 or float64, but holds ",
          DTypeName(dtype)));
    }
  }
  return values;
}

// A variable of zeros, on the device of `neighbour` unless that is null.
absl::StatusOr<Tensor> NewZeros(Executor& executor, const Tensor& neighbour,
                                DType dtype, int64_t size) {
  const Attributes attributes = {
      {"dtype", dtype}, {"shape", Shape{size}}, {"value", 0}};
  PARDEV_ASSIGN_OR_RETURN(
      const Tensor zeros,
      neighbour == nullptr
          ? executor.ExecuteOne({op::kFill, attributes}, {})
          : executor.ExecuteOne({op::kFillBeside, attributes}, {neighbour}));
  return executor.ExecuteOne({op::kVarHandleOp}, {zeros});
}

ParallelDevice* DeviceOf(absl::Span<const Tensor> variables) {
  const ParallelTensor* first =
      variables.empty() ? nullptr : ParallelTensor::From(variables[0]);
  return first != nullptr ? &first->parallel_device() : nullptr;
}

Attributes RuleOf(const OptimizerOptions& options, double rate_scale) {
  const DefaultFloatMode default_mode;
  const double rate = options.learning_rate * rate_scale;
  const bool is_sgd = options.kind == OptimizerKind::kSgd;
  const bool shrinks = options.kind == OptimizerKind::kAdamW;
  return {{"slots", SlotNames(options).size()},
          {"rate", rate},
          {"beta1", is_sgd ? options.momentum : options.beta1},
          {"beta2", options.beta2},
          {"epsilon", options.epsilon},
          {"decay", shrinks ? 0 : options.weight_decay},
          {"shrink", shrinks ? 1 - (rate * options.weight_decay) : 1}};
}

// The largest sum of squares on any replica: reduced gradients should be equal,
// and if they are not, the replicas must still agree on the step.
absl::StatusOr<Tensor> AgreedSquares(Executor& executor,
                                     absl::Span<const Tensor> gradients) {
  Tensors present;
  std::ranges::copy_if(gradients, std::back_inserter(present),
                       [](const Tensor& x) { return x != nullptr; });
  PARDEV_ASSIGN_OR_RETURN(const Tensor squares,
                          executor.ExecuteOne({op::kSumOfSquares}, present));
  return executor.ExecuteOne({op::kCollectiveReduce, {{"merge_op", "Max"}}},
                             {squares});
}

}  // namespace

absl::Span<const char* const> SlotNames(const OptimizerOptions& options) {
  static constexpr const char* kSgd[] = {"velocity"};
  static constexpr const char* kAdam[] = {"first_moment", "second_moment"};
  if (options.kind != OptimizerKind::kSgd) return kAdam;
  return {kSgd, options.momentum > 0 ? 1U : 0U};
}

absl::StatusOr<std::unique_ptr<Updater>> Updater::Create(
    Executor& executor, absl::Span<const Tensor> variables,
    const OptimizerOptions& options) {
  PARDEV_RETURN_IF_ERROR(CheckOptions(options));
  PARDEV_ASSIGN_OR_RETURN(const Tensors values,
                          ReadWeights(executor, variables));
  auto updater = std::make_unique<Updater>();
  updater->options = options;
  updater->variables.assign(variables.begin(), variables.end());
  updater->layout = BucketLayout::Create(values, options.bucket_bytes);
  if (options.sharded) {
    PARDEV_RETURN_IF_ERROR(updater->layout.status());
    if (const auto* replica = dynamic_cast<const Replica*>(&executor)) {
      updater->shards = replica->size();
    } else if (const ParallelDevice* device = DeviceOf(variables)) {
      updater->shards = device->global_size();
    }
  }
  PARDEV_RETURN_IF_ERROR(updater->MakeState(executor, values));
  return updater;
}

absl::Status Updater::MakeState(Executor& executor,
                                absl::Span<const Tensor> values) {
  PARDEV_ASSIGN_OR_RETURN(
      counters, NewZeros(executor, values.empty() ? nullptr : values[0],
                         DType::kFloat64, kFirstUpdateCount + values.size()));
  const size_t count = SlotNames(options).size();
  const auto make = [&](Executor& own,
                        Replica* replica) -> absl::StatusOr<Tensors> {
    Tensors made(values.size() * count);
    for (size_t i = 0; i < made.size(); ++i) {
      const Tensor& value = values[i / count];
      if (sharded()) {
        const int64_t size = layout->PieceFor(i / count, *replica).size;
        PARDEV_ASSIGN_OR_RETURN(made[i],
                                NewZeros(own, value, value->dtype(), size));
        continue;
      }
      PARDEV_ASSIGN_OR_RETURN(made[i],
                              own.ExecuteOne({op::kZerosLike}, {value}));
      PARDEV_ASSIGN_OR_RETURN(made[i],
                              own.ExecuteOne({op::kVarHandleOp}, {made[i]}));
    }
    return made;
  };
  PARDEV_ASSIGN_OR_RETURN(
      const Tensors made,
      sharded() ? OnReplicas(executor, make) : make(executor, nullptr));
  for (size_t i = 0; i < values.size(); ++i) {
    slots.emplace_back(made.begin() + (i * count),
                       made.begin() + ((i + 1) * count));
  }
  return absl::OkStatus();
}

absl::Status Updater::CheckReplica(const Replica* replica) const {
  if (!sharded() || (replica != nullptr && replica->size() == shards)) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(
      absl::StrCat("the optimizer is sharded over ", shards,
                   " replicas; use it on the parallel device that made it, or "
                   "its replicas"));
}

absl::StatusOr<Tensors> Updater::OnReplicas(Executor& executor,
                                            Work work) const {
  const auto attempt = [&](Executor& own, Replica* replica) {
    absl::StatusOr<Tensors> results =
        CatchExceptions([&]() -> absl::StatusOr<Tensors> {
          PARDEV_RETURN_IF_ERROR(CheckReplica(replica));
          return work(own, replica);
        });
    if (!results.ok() && replica != nullptr) replica->Fail(results.status());
    return results;
  };
  auto* const replica = dynamic_cast<Replica*>(&executor);
  ParallelDevice* const device =
      counters != nullptr ? DeviceOf({counters}) : nullptr;
  if (replica != nullptr || device == nullptr)
    return attempt(executor, replica);
  return device->RunAndPack(
      [&](Replica& each) { return attempt(each, &each); });
}

absl::Status Updater::ApplyGradients(Executor& executor,
                                     absl::Span<const Tensor> gradients,
                                     double rate_scale) const {
  const auto apply = [&](Executor& own,
                         Replica* replica) -> absl::StatusOr<Tensors> {
    if (sharded()) {
      PARDEV_RETURN_IF_ERROR(ApplyPieces(*replica, gradients, rate_scale));
    } else {
      PARDEV_ASSIGN_OR_RETURN(const Tensor squares,
                              AgreedSquares(own, gradients));
      PARDEV_RETURN_IF_ERROR(Step(own, {gradients, squares}, rate_scale));
    }
    return Tensors();
  };
  // Any other executor may be running within a replica, as a tape can be.
  const bool is_known = dynamic_cast<Replica*>(&executor) != nullptr ||
                        &executor == DeviceOf({counters});
  return (is_known || sharded() ? OnReplicas(executor, apply)
                                : apply(executor, nullptr))
      .status();
}

absl::Status Updater::ApplyPieces(Replica& replica,
                                  absl::Span<const Tensor> gradients,
                                  double rate_scale) const {
  Tensors pieces(gradients.size());
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i] == nullptr) continue;
    PARDEV_ASSIGN_OR_RETURN(const Tensor own, replica.Local(gradients[i]));
    PARDEV_ASSIGN_OR_RETURN(const TensorSpec spec, own->spec());
    if (spec != layout->places[i].spec) {
      return absl::InvalidArgumentError(absl::StrCat(
          "variable ", i, " holds ", layout->places[i].spec.ToString(),
          ", but its gradient is ", spec.ToString()));
    }
    const BucketLayout::Piece piece = layout->PieceFor(i, replica);
    PARDEV_ASSIGN_OR_RETURN(
        pieces[i], Slice(replica, own, piece.offset_in_variable, {piece.size}));
  }
  PARDEV_ASSIGN_OR_RETURN(const Tensor squares,
                          AgreedSquares(replica, gradients));
  return Step(replica, {pieces, squares}, rate_scale);
}

absl::Status Updater::ApplyBuckets(Replica& replica,
                                   const ReducedGradients& reduced,
                                   double rate_scale) const {
  // Each replica squares only its shard, even where it has the whole bucket.
  Tensors own;
  for (size_t i = 0; i < reduced.buckets.size(); ++i) {
    if (reduced.buckets[i] == nullptr) continue;
    const Shard shard = layout->ShardFor(i, replica);
    PARDEV_ASSIGN_OR_RETURN(own.emplace_back(),
                            Slice(replica, reduced.buckets[i],
                                  sharded() ? 0 : shard.begin, {shard.size}));
  }
  PARDEV_ASSIGN_OR_RETURN(Tensor squares,
                          replica.ExecuteOne({op::kSumOfSquares}, own));
  if (replica.size() > 1) {
    PARDEV_ASSIGN_OR_RETURN(squares, replica.AllReduce(squares));
  }
  const int64_t examples = reduced.presence.examples;
  Tensors gradients(variables.size());
  for (size_t i = 0; i < variables.size(); ++i) {
    if (examples == 0 || !reduced.presence.present[i]) continue;
    const BucketLayout::Place& place = layout->places[i];
    const BucketLayout::Piece piece = layout->PieceFor(i, replica);
    const Tensor& bucket = reduced.buckets[place.bucket];
    PARDEV_ASSIGN_OR_RETURN(
        gradients[i],
        sharded() ? Slice(replica, bucket, piece.offset_in_shard, {piece.size})
                  : Slice(replica, bucket, place.offset, place.spec.shape));
  }
  const DefaultFloatMode default_mode;
  const double scale = 1 / static_cast<double>(std::max<int64_t>(examples, 1));
  return Step(replica, {gradients, squares, scale, reduced.blends}, rate_scale);
}

absl::Status Updater::Step(Executor& executor, const Gradients& gradients,
                           double rate_scale) const {
  PARDEV_RETURN_IF_ERROR(CheckOption("rate_scale", rate_scale));
  Shape indices;
  for (size_t i = 0; i < variables.size(); ++i) {
    if (gradients.each[i] != nullptr) indices.push_back(i);
  }
  const Op plan = {op::kPlan,
                   {{"indices", indices},
                    {"scale", gradients.scale},
                    {"max_norm", options.max_gradient_norm},
                    {"beta1", options.beta1},
                    {"beta2", options.beta2}}};
  PARDEV_ASSIGN_OR_RETURN(const Tensor counts,
                          ReadVariable(executor, counters));
  PARDEV_ASSIGN_OR_RETURN(const Tensors planned,
                          executor.Execute(plan, {counts, gradients.squares}));
  PARDEV_ASSIGN_OR_RETURN(
      Tensors assignments,
      BlendAssignments(executor, gradients.blends, gradients.squares));
  if (sharded()) {
    return StepShards(dynamic_cast<Replica&>(executor), gradients.each, planned,
                      {op::kUpdated, RuleOf(options, rate_scale)},
                      std::move(assignments));
  }
  Tensors inputs = {counters, planned[0], planned[1]};
  for (const int64_t i : indices) {
    inputs.insert(inputs.end(), {gradients.each[i], variables[i]});
    inputs.insert(inputs.end(), slots[i].begin(), slots[i].end());
  }
  inputs.insert(inputs.end(), assignments.begin(), assignments.end());
  Op update = {op::kUpdate, RuleOf(options, rate_scale)};
  update.attributes.Set("indices", std::move(indices));
  return executor.Execute(update, inputs).status();
}

// A collective may fail after the shards are updated, so all is computed aside
// and assigned at the end. The variables become views of the gathered buckets.
absl::Status Updater::StepShards(Replica& replica,
                                 absl::Span<const Tensor> pieces,
                                 const Tensors& planned, const Op& updated,
                                 Tensors assignments) const {
  assignments.insert(assignments.end(), {counters, planned[0]});
  for (size_t b = 0; b < layout->buckets.size(); ++b) {
    const BucketLayout::Bucket& bucket = layout->buckets[b];
    if (std::ranges::all_of(bucket.variables,
                            [&](size_t i) { return pieces[i] == nullptr; })) {
      continue;
    }
    PARDEV_ASSIGN_OR_RETURN(Tensor whole,
                            NewBuffer(replica, bucket.dtype, bucket.size));
    for (const size_t i : bucket.variables) {
      PARDEV_RETURN_IF_ERROR(StepPiece(replica, i, pieces[i], planned[1],
                                       updated, whole, assignments));
    }
    PARDEV_RETURN_IF_ERROR(AllGatherBuffer(replica, whole));
    for (const size_t i : bucket.variables) {
      const BucketLayout::Place& place = layout->places[i];
      assignments.push_back(variables[i]);
      PARDEV_ASSIGN_OR_RETURN(
          assignments.emplace_back(),
          Slice(replica, whole, place.offset, place.spec.shape));
    }
  }
  return replica.Execute({op::kAssign}, assignments).status();
}

// Writes the next weights into `bucket`, and adds the next slots to
// `assignments`.
absl::Status Updater::StepPiece(Replica& replica, size_t variable,
                                const Tensor& gradient, const Tensor& plan,
                                const Op& updated, const Tensor& bucket,
                                Tensors& assignments) const {
  const BucketLayout::Piece piece = layout->PieceFor(variable, replica);
  if (piece.size == 0) return absl::OkStatus();
  const Shape shape = {piece.size};
  const int64_t offset =
      layout->places[variable].offset + piece.offset_in_variable;
  PARDEV_ASSIGN_OR_RETURN(Tensor weights,
                          ReadVariable(replica, variables[variable]));
  PARDEV_ASSIGN_OR_RETURN(
      weights, Slice(replica, weights, piece.offset_in_variable, shape));
  if (gradient == nullptr) {
    return Write(replica, bucket, offset, shape, {op::kIdentity}, {weights})
        .status();
  }
  PARDEV_ASSIGN_OR_RETURN(
      const Tensor row,
      Slice(replica, plan, variable * kPlanColumns, {kPlanColumns}));
  Tensors inputs = {row, gradient, weights};
  for (const Tensor& slot : slots[variable]) {
    PARDEV_ASSIGN_OR_RETURN(inputs.emplace_back(), ReadVariable(replica, slot));
  }
  PARDEV_ASSIGN_OR_RETURN(const Tensors next, Write(replica, bucket, offset,
                                                    shape, updated, inputs));
  for (size_t i = 0; i < next.size(); ++i) {
    assignments.insert(assignments.end(), {slots[variable][i], next[i]});
  }
  return absl::OkStatus();
}

}  // namespace pardev::internal
