#include "pardev/training/metrics.h"

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "training/op_names.h"

namespace pardev {

absl::Status MeanMetric::Add(Replica& replica, const Tensor& values) {
  namespace op = internal::op_names;
  PARDEV_ASSIGN_OR_RETURN(
      Tensor sum,
      replica.ExecuteOne({op::kCast, {{"dtype", DType::kFloat64}}}, {values}));
  PARDEV_ASSIGN_OR_RETURN(const Shape shape, sum->shape());
  PARDEV_ASSIGN_OR_RETURN(const int64_t count, ElementCount(shape));
  PARDEV_ASSIGN_OR_RETURN(sum, replica.ExecuteOne({op::kSum}, {sum}));
  if (sum_ != nullptr) {
    PARDEV_ASSIGN_OR_RETURN(sum, replica.ExecuteOne({op::kAdd}, {sum_, sum}));
  }
  sum_ = std::move(sum);
  count_ += count;
  return absl::OkStatus();
}

absl::StatusOr<MetricTotals> MeanMetric::OwnTotals() const {
  MetricTotals totals = {.count = count_};
  if (sum_ != nullptr) {
    PARDEV_ASSIGN_OR_RETURN(totals.sum, ToScalar<double>(sum_));
  }
  return totals;
}

absl::StatusOr<MetricTotals> MeanMetric::Totals(Replica& replica) const {
  const auto total = [&]() -> absl::StatusOr<std::vector<double>> {
    PARDEV_ASSIGN_OR_RETURN(const MetricTotals totals, OwnTotals());
    const double own[] = {totals.sum, static_cast<double>(totals.count)};
    PARDEV_ASSIGN_OR_RETURN(Tensor pair,
                            MakeTensor<double>(replica.device(), own));
    PARDEV_ASSIGN_OR_RETURN(pair, replica.AllReduce(pair));
    return ToVector<double>(pair);
  }();
  if (total.ok()) {
    return MetricTotals{(*total)[0], static_cast<int64_t>((*total)[1])};
  }
  replica.Fail(total.status());
  return total.status();
}

}  // namespace pardev
