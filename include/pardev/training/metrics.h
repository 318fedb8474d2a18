#ifndef PARDEV_TRAINING_METRICS_H_
#define PARDEV_TRAINING_METRICS_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {

struct MetricTotals {
  // NaN if there is no value.
  double mean() const { return sum / static_cast<double>(count); }

  double sum = 0;
  int64_t count = 0;
};

// The mean of a value per example, such as a loss or a hit, over any number of
// batches and replicas. Each replica has its own, which may outlive a Run.
class MeanMetric {
 public:
  // Adds every element of `values`, of any data type, in float64. It waits for
  // no other replica, and for no GPU. After a failure nothing was added.
  absl::Status Add(Replica& replica, const Tensor& values);

  // What all replicas have added so far. A collective, which blocks until the
  // values are ready.
  absl::StatusOr<MetricTotals> Totals(Replica& replica) const;

  // What this replica has added. Blocks likewise, but is no collective.
  absl::StatusOr<MetricTotals> OwnTotals() const;

 private:
  Tensor sum_;
  int64_t count_ = 0;
};

}  // namespace pardev

#endif  // PARDEV_TRAINING_METRICS_H_
