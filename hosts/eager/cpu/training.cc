// The kernels of the ops in training/ops.h.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "absl/status/status.h"
#include "hosts/eager/cpu/kernels.h"
#include "hosts/eager/cpu/training_loops.h"
#include "hosts/eager/training/arguments.h"
#include "hosts/eager/training/elements.h"
#include "pardev/collectives/dtype.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/kernel.h"

namespace pardev::internal::cpu {
namespace {

absl::Status Fingerprint(const KernelCall& call) {
  uint64_t total = 0;
  uint64_t position = 0;
  for (const KernelInput& x : call.inputs) {
    training::VisitBits(ElementSize(x.spec().dtype), [&]<typename T>(T bits) {
      for (size_t i = 0; i < x.size(); ++i) {
        std::memcpy(&bits, x.data<std::byte>() + (i * sizeof(T)), sizeof(T));
        total += training::FingerprintTerm(bits, position++);
      }
    });
  }
  *call.outputs[0].data<uint64_t>() = total;
  return absl::OkStatus();
}

absl::Status SumOfSquares(const KernelCall& call) {
  double total = 0;
  for (const KernelInput& x : call.inputs) {
    total += VisitFloat(x.spec().dtype, [&]<typename T>(T) {
      return TrainingLoopsOf<T>().sum_of_squares(x.data<T>(), x.size());
    });
  }
  *call.outputs[0].data<double>() = training::InfinityForNaN(total);
  return absl::OkStatus();
}

absl::Status Plan(const KernelCall& call) {
  PARDEV_ASSIGN_OR_RETURN(
      const std::vector<training::PlanRun> runs,
      training::ParsePlan(call.attributes, call.outputs[1].spec().shape[0]));
  for (const training::PlanRun& run : runs) {
    const training::PlanVariable plan(call, run);
    for (size_t i = 0; i < run.count; ++i) plan(i);
  }
  return absl::OkStatus();
}

// Out of place, each tile is copied and then updated while it is in the cache.
template <typename T>
void UpdateTiles(const training::Rule& rule,
                 const training::UpdateOperands<T>& x, size_t size) {
  const size_t tile = x.from[0] == x.to[0] ? size : 4096 / sizeof(T);
  const bool updates = x.plan_row[training::kFactor] != training::kNoUpdate;
  const training::Step<T> step(rule, x.plan_row);
  const auto update = TrainingLoopsOf<T>().update[rule.slots];
  for (size_t first = 0; first < size; first += tile) {
    const size_t count = std::min(tile, size - first);
    T* to[3] = {};
    for (int64_t i = 0; i <= rule.slots; ++i) {
      to[i] = x.to[i] + first;
      if (x.from[i] != x.to[i]) std::copy_n(x.from[i] + first, count, to[i]);
    }
    if (updates) update(step, x.gradient + first, to[0], to[1], to[2], count);
  }
}

absl::Status Update(const KernelCall& call) {
  PARDEV_ASSIGN_OR_RETURN(const training::Rule rule,
                          training::ParseRule(call.attributes));
  VisitFloat(call.outputs[0].spec().dtype, [&]<typename T>(T) {
    UpdateTiles(rule, training::UpdateOperands<T>(call),
                call.outputs[0].size());
  });
  return absl::OkStatus();
}

absl::Status Dropout(const KernelCall& call) {
  const KernelInput& x = call.inputs[0];
  PARDEV_ASSIGN_OR_RETURN(const training::DropoutKey key,
                          training::ParseDropout(call.attributes, x.spec()));
  if (x.size() == 0) return absl::OkStatus();
  VisitFloat(x.spec().dtype, [&]<typename T>(T) {
    TrainingLoopsOf<T>().dropout(training::DropoutMask<T>(key), x.data<T>(),
                                 call.outputs[0].data<T>(), x.spec().shape[0],
                                 RowSize(x));
  });
  return absl::OkStatus();
}

// Calls `function(index, feature)` for each element, in order.
template <typename Function>
void ForEachCell(training::Table table, Function function) {
  for (size_t row = 0; row < table.rows; ++row) {
    for (size_t feature = 0; feature < table.features; ++feature) {
      function((row * table.features) + feature, feature);
    }
  }
}

absl::Status Moments(const KernelCall& call) {
  const training::Table table(call.inputs[0]);
  double* const sums = call.outputs[0].data<double>();
  double* const products = sums + table.features;
  std::fill_n(sums, 2 * table.features, 0.0);
  products[table.features] = static_cast<double>(table.rows);
  VisitFloat(call.inputs[0].spec().dtype, [&]<typename T>(T) {
    const training::MomentTerms<T> terms(call);
    ForEachCell(table, [=](size_t i, size_t feature) {
      terms.Add(i, feature, sums[feature], products[feature]);
    });
  });
  return absl::OkStatus();
}

absl::Status Statistics(const KernelCall& call) {
  PARDEV_ASSIGN_OR_RETURN(const training::Smoothing smoothing,
                          training::ParseSmoothing(call.attributes));
  VisitFloat(call.outputs[0].spec().dtype, [&]<typename T>(T) {
    const training::FeatureStatistics<T> statistics(call, smoothing);
    for (size_t i = 0; i < statistics.features; ++i) statistics(i);
  });
  return absl::OkStatus();
}

template <template <typename> typename Element>
absl::Status Cellwise(const KernelCall& call) {
  VisitFloat(call.outputs[0].spec().dtype, [&]<typename T>(T) {
    const Element<T> element(call);
    T* const out = call.outputs[0].data<T>();
    ForEachCell(training::Table(call.inputs[0]), [=](size_t i, size_t feature) {
      out[i] = element(i, feature);
    });
  });
  return absl::OkStatus();
}

}  // namespace

KernelList TrainingKernels() {
  return {
      {"pardev.Fingerprint", Fingerprint},
      {"pardev.SumOfSquares", SumOfSquares},
      {"pardev.Plan", Plan},
      {"pardev.Updated", Update},
      {"pardev.Update", Update},
      {"pardev.Dropout", Dropout},
      {"pardev.Moments", Moments},
      {"pardev.Statistics", Statistics},
      {"pardev.Standardize", Cellwise<training::Standardize>},
      {"pardev.StandardizeGrad", Cellwise<training::StandardizeGrad>},
  };
}

}  // namespace pardev::internal::cpu
