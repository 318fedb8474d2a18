// The kernels of the ops in training/ops.h.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <vector>

#include "absl/status/status.h"
#include "gpu/host_device.h"
#include "gpu/launch.h"
#include "hosts/eager/cuda/kernels.h"
#include "hosts/eager/training/arguments.h"
#include "hosts/eager/training/elements.h"
#include "pardev/collectives/dtype.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/parallel_device/device.h"

namespace pardev::internal::gpu {
namespace {

constexpr size_t PartsOf(size_t size, size_t part) {
  return (size + part - 1) / part;
}

// Each block of threads sums this many terms of a total.
constexpr size_t kTermsPerBlock = 16384;

template <typename T>
struct SquareTerms {
  PARDEV_HOST_DEVICE double operator()(size_t i) const {
    return double{x[i]} * x[i];
  }

  const T* x;
};

template <typename T>
struct FingerprintTerms {
  PARDEV_HOST_DEVICE uint64_t operator()(size_t i) const {
    return training::FingerprintTerm(x[i], first + i);
  }

  const T* x;
  uint64_t first;
};

template <typename Total>
struct StoredTerms {
  PARDEV_HOST_DEVICE Total operator()(size_t i) const { return x[i]; }

  const Total* x;
};

// Sums each kTermsPerBlock of `size` terms, or all of them in one row.
template <typename Total, typename Terms>
struct Summer {
  PARDEV_HOST_DEVICE Total Identity() const { return 0; }
  PARDEV_HOST_DEVICE Total Load(size_t row, size_t index) const {
    const size_t i = (row * kTermsPerBlock) + index;
    return i < size ? terms(i) : 0;
  }
  PARDEV_HOST_DEVICE Total Combine(Total a, Total b) const { return a + b; }
  PARDEV_HOST_DEVICE void Store(size_t row, Total total) const {
    if constexpr (std::is_floating_point_v<Total>) {
      total = training::InfinityForNaN(total);
    }
    totals[row] = total;
  }

  Terms terms;
  size_t size;
  Total* totals;
};

// Sums terms of all the inputs into the output. `visit(input, position, sum)`
// returns `sum(terms)`, where `position` counts the elements before the input.
template <typename Total, typename Visit>
absl::Status SumInputs(const KernelCall& call, Visit visit) {
  size_t blocks = 0;
  for (const KernelInput& x : call.inputs) {
    blocks += PartsOf(x.size(), kTermsPerBlock);
  }
  PARDEV_ASSIGN_OR_RETURN(
      const Allocation scratch,
      call.device.Allocate({DTypeOf<Total>(), {static_cast<int64_t>(blocks)}}));
  auto* const partials =
      blocks > 0 ? static_cast<Total*>(scratch.data) : nullptr;
  size_t done = 0;
  uint64_t position = 0;
  for (const KernelInput& x : call.inputs) {
    const size_t rows = PartsOf(x.size(), kTermsPerBlock);
    const auto sum = [&]<typename Terms>(Terms terms) {
      return cuda::ReduceRows(
          StreamOf(call), rows, std::min(x.size(), kTermsPerBlock),
          Summer<Total, Terms>{terms, x.size(), partials + done});
    };
    PARDEV_RETURN_IF_ERROR(visit(x, position, sum));
    done += rows;
    position += x.size();
  }
  return cuda::ReduceRows(
      StreamOf(call), 1, blocks,
      Summer<Total, StoredTerms<Total>>{
          {partials}, blocks, call.outputs[0].data<Total>()});
}

absl::Status Fingerprint(const KernelCall& call) {
  return SumInputs<uint64_t>(call, [](const KernelInput& x, uint64_t position,
                                      const auto& sum) {
    return training::VisitBits(ElementSize(x.spec().dtype), [&]<typename T>(T) {
      return sum(FingerprintTerms<T>{x.data<T>(), position});
    });
  });
}

absl::Status SumOfSquares(const KernelCall& call) {
  return SumInputs<double>(
      call, [](const KernelInput& x, uint64_t /*position*/, const auto& sum) {
        return VisitFloat(x.spec().dtype, [&]<typename T>(T) {
          return sum(SquareTerms<T>{x.data<T>()});
        });
      });
}

absl::Status Plan(const KernelCall& call) {
  PARDEV_ASSIGN_OR_RETURN(
      const std::vector<training::PlanRun> runs,
      training::ParsePlan(call.attributes, call.outputs[1].spec().shape[0]));
  for (const training::PlanRun& run : runs) {
    PARDEV_RETURN_IF_ERROR(cuda::ForEach(StreamOf(call), run.count,
                                         training::PlanVariable(call, run)));
  }
  return absl::OkStatus();
}

// A thread takes several elements, which share the cost of making its Step.
template <int kSlots, typename T>
struct UpdateElements {
  static constexpr size_t kPerThread = 4;

  PARDEV_HOST_DEVICE void operator()(size_t thread) const {
    const bool updates = x.plan_row[training::kFactor] != training::kNoUpdate;
    const training::Step<T> step(rule, x.plan_row);
    for (size_t i = thread; i < size; i += threads) {
      T values[3] = {};
      for (int j = 0; j <= kSlots; ++j) values[j] = x.from[j][i];
      if (updates) {
        step.template Take<kSlots>(x.gradient[i], values[0], values[1],
                                   values[2]);
      }
      for (int j = 0; j <= kSlots; ++j) x.to[j][i] = values[j];
    }
  }

  training::Rule rule;
  training::UpdateOperands<T> x;
  size_t size;
  size_t threads;
};

template <int kSlots, typename T>
absl::Status LaunchUpdate(const KernelCall& call, const training::Rule& rule) {
  using Elements = UpdateElements<kSlots, T>;
  const size_t size = call.outputs[0].size();
  const size_t threads = PartsOf(size, Elements::kPerThread);
  return cuda::ForEach(
      StreamOf(call), threads,
      Elements{rule, training::UpdateOperands<T>(call), size, threads});
}

absl::Status Update(const KernelCall& call) {
  PARDEV_ASSIGN_OR_RETURN(const training::Rule rule,
                          training::ParseRule(call.attributes));
  return VisitFloat(call.outputs[0].spec().dtype, [&]<typename T>(T) {
    if (rule.slots == 0) return LaunchUpdate<0, T>(call, rule);
    if (rule.slots == 1) return LaunchUpdate<1, T>(call, rule);
    return LaunchUpdate<2, T>(call, rule);
  });
}

template <typename T>
struct DropBlock {
  static constexpr size_t kPerBlock = training::DropoutMask<T>::kPerBlock;

  PARDEV_HOST_DEVICE void operator()(size_t index) const {
    const size_t row = index / row_blocks;
    const size_t block = index % row_blocks;
    const elements::RandomBlock bits =
        mask.Bits(static_cast<uint32_t>(row), static_cast<uint32_t>(block));
    for (size_t i = 0; i < kPerBlock; ++i) {
      const size_t column = (block * kPerBlock) + i;
      const size_t at = (row * row_size) + column;
      if (column < row_size) out[at] = mask.Apply(x[at], bits.v[i]);
    }
  }

  training::DropoutMask<T> mask;
  const T* x;
  T* out;
  size_t row_size;
  size_t row_blocks;
};

absl::Status Dropout(const KernelCall& call) {
  const KernelInput& x = call.inputs[0];
  PARDEV_ASSIGN_OR_RETURN(const training::DropoutKey key,
                          training::ParseDropout(call.attributes, x.spec()));
  return VisitFloat(x.spec().dtype, [&]<typename T>(T) {
    const size_t row_blocks = PartsOf(RowSize(x), DropBlock<T>::kPerBlock);
    return cuda::ForEach(
        StreamOf(call), x.spec().shape[0] * row_blocks,
        DropBlock<T>{training::DropoutMask<T>(key), x.data<T>(),
                     call.outputs[0].data<T>(), RowSize(x), row_blocks});
  });
}

// The moments of every `parts`-th row. Neighbouring threads take neighbouring
// features, so their reads coalesce.
template <typename T>
struct PartialMoments {
  PARDEV_HOST_DEVICE void operator()(size_t index) const {
    const size_t part = index / table.features;
    const size_t feature = index % table.features;
    double sum = 0;
    double products = 0;
    for (size_t row = part; row < table.rows; row += parts) {
      terms.Add((row * table.features) + feature, feature, sum, products);
    }
    partials[(2 * part * table.features) + feature] = sum;
    partials[(((2 * part) + 1) * table.features) + feature] = products;
  }

  training::MomentTerms<T> terms;
  training::Table table;
  size_t parts;
  double* partials;
};

struct TotalMoments {
  PARDEV_HOST_DEVICE void operator()(size_t i) const {
    const size_t width = 2 * table.features;
    double total = i < width ? 0 : static_cast<double>(table.rows);
    for (size_t part = 0; i < width && part < parts; ++part) {
      total += partials[(part * width) + i];
    }
    moments[i] = total;
  }

  training::Table table;
  size_t parts;
  const double* partials;
  double* moments;
};

absl::Status Moments(const KernelCall& call) {
  const training::Table table(call.inputs[0]);
  const size_t parts = std::min<size_t>(PartsOf(table.rows, 16), 1024);
  const size_t cells = parts * table.features;
  PARDEV_ASSIGN_OR_RETURN(
      const Allocation scratch,
      call.device.Allocate(
          {DType::kFloat64, {static_cast<int64_t>(2 * cells)}}));
  auto* const partials =
      cells > 0 ? static_cast<double*>(scratch.data) : nullptr;
  const auto sum_parts = [&]<typename T>(T) {
    return cuda::ForEach(StreamOf(call), cells,
                         PartialMoments<T>{training::MomentTerms<T>(call),
                                           table, parts, partials});
  };
  PARDEV_RETURN_IF_ERROR(VisitFloat(call.inputs[0].spec().dtype, sum_parts));
  return cuda::ForEach(
      StreamOf(call), call.outputs[0].size(),
      TotalMoments{table, parts, partials, call.outputs[0].data<double>()});
}

absl::Status Statistics(const KernelCall& call) {
  PARDEV_ASSIGN_OR_RETURN(const training::Smoothing smoothing,
                          training::ParseSmoothing(call.attributes));
  return VisitFloat(call.outputs[0].spec().dtype, [&]<typename T>(T) {
    return cuda::ForEach(StreamOf(call), call.outputs[0].size(),
                         training::FeatureStatistics<T>(call, smoothing));
  });
}

template <typename Element, typename T>
struct Cells {
  PARDEV_HOST_DEVICE void operator()(size_t i) const {
    out[i] = element(i, i % features);
  }

  Element element;
  T* out;
  size_t features;
};

template <template <typename> typename Element>
absl::Status Cellwise(const KernelCall& call) {
  const KernelOutput& out = call.outputs[0];
  return VisitFloat(out.spec().dtype, [&]<typename T>(T) {
    return cuda::ForEach(
        StreamOf(call), out.size(),
        Cells<Element<T>, T>{Element<T>(call), out.data<T>(),
                             training::Table(call.inputs[0]).features});
  });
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

}  // namespace pardev::internal::gpu
