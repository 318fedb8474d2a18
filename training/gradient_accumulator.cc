#include "pardev/training/gradient_accumulator.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "device_thread/errors.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/fused_optimizer.h"
#include "pardev/training/gradient_tape.h"
#include "training/bucket_layout.h"
#include "training/gradient_buckets.h"
#include "training/updater.h"

namespace pardev {

GradientAccumulator::GradientAccumulator(Replica& replica,
                                         FusedOptimizer& optimizer)
    : replica_(replica), optimizer_(optimizer) {}

GradientAccumulator::~GradientAccumulator() = default;

absl::Status GradientAccumulator::Add(GradientTape& tape, const Tensor& losses,
                                      std::optional<int64_t> examples) {
  return Settle(internal::CatchExceptions(
      [&] { return Differentiate(tape, losses, examples, /*last=*/false); }));
}

absl::Status GradientAccumulator::Apply(double rate_scale) {
  return Settle(internal::CatchExceptions([&] { return Step(rate_scale); }));
}

absl::Status GradientAccumulator::AddAndApply(GradientTape& tape,
                                              const Tensor& losses,
                                              double rate_scale,
                                              std::optional<int64_t> examples) {
  PARDEV_RETURN_IF_ERROR(Settle(internal::CatchExceptions(
      [&] { return Differentiate(tape, losses, examples, /*last=*/true); })));
  return Apply(rate_scale);
}

absl::Status GradientAccumulator::Differentiate(GradientTape& tape,
                                                const Tensor& losses,
                                                std::optional<int64_t> examples,
                                                bool last) {
  if (tape.innermost_ != &replica_) {
    return absl::InvalidArgumentError(
        "the tape must wrap the replica that takes the step");
  }
  if (!examples) {
    PARDEV_ASSIGN_OR_RETURN(const Tensor own, replica_.Local(losses));
    PARDEV_ASSIGN_OR_RETURN(const Shape shape, own->shape());
    PARDEV_ASSIGN_OR_RETURN(examples, ElementCount(shape));
  }
  if (*examples < 0 || *examples > kMaxElements - examples_) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the number of examples must be from 0 to 2^48, but is ", *examples));
  }
  examples_ += *examples;
  PARDEV_RETURN_IF_ERROR(Begin());
  if (last) buckets_->ExpectLastTape();
  return tape.Differentiate(losses, optimizer_.variables(), buckets_.get())
      .status();
}

absl::Status GradientAccumulator::Step(double rate_scale) {
  PARDEV_RETURN_IF_ERROR(Begin());
  const std::unique_ptr<internal::GradientBuckets> buckets =
      std::move(buckets_);
  PARDEV_ASSIGN_OR_RETURN(
      const internal::ReducedGradients reduced,
      std::move(*buckets).Finish(std::exchange(examples_, 0)));
  const internal::GradientPresence& all = reduced.presence;
  if (all.examples > 0 && !all.present.empty() &&
      std::ranges::none_of(all.present, std::identity())) {
    return absl::InvalidArgumentError(
        "the loss depends on none of the optimizer's variables, on any "
        "replica; run every op from the variables to the loss on the tape, "
        "after Watch");
  }
  return optimizer_.updater_->ApplyBuckets(replica_, reduced, rate_scale);
}

absl::Status GradientAccumulator::Begin() {
  if (buckets_ != nullptr) return absl::OkStatus();
  const internal::Updater& updater = *optimizer_.updater_;
  PARDEV_RETURN_IF_ERROR(updater.layout.status());
  buckets_ = std::make_unique<internal::GradientBuckets>(
      replica_, *updater.layout, updater.sharded());
  return updater.CheckReplica(&replica_);
}

absl::Status GradientAccumulator::Settle(const absl::Status& status) {
  if (!status.ok()) {
    buckets_.reset();
    examples_ = 0;
    replica_.Fail(status);
  }
  return status;
}

}  // namespace pardev
