#include "tools/train/arrays.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/tensor.h"
#include "tools/train/flags.h"
#include "tools/train/sources.h"

namespace train {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

bool HasImages(const Array& inputs) { return inputs.spec.shape.size() > 2; }

absl::Status CheckPair(const Array& inputs, const Array& labels) {
  const char* noun = HasImages(inputs) ? "images" : "examples";
  if (inputs.width == 0) {
    return inputs.Error("holds no ", noun, ", but ", inputs.spec.ToString());
  }
  if (labels.width > 1 && labels.width != labels.spec.shape.back()) {
    return labels.Error("holds ", labels.spec.ToString(),
                        ", not a list of labels");
  }
  if (labels.rows != inputs.rows) {
    return labels.Error("holds ", labels.rows, " labels for ", inputs.rows, " ",
                        noun);
  }
  return absl::OkStatus();
}

// Whether the two may order their examples' values alike. Flat ones may.
bool SameLayout(const Array& a, const Array& b) {
  const auto axes = [](const Array& inputs) {
    std::vector<int64_t> sizes(inputs.spec.shape.begin() + 1,
                               inputs.spec.shape.end());
    std::erase(sizes, 1);
    return sizes;
  };
  return axes(a).size() != axes(b).size() || axes(a) == axes(b);
}

struct Range {
  void Include(double value) {
    least = std::min(least, value);
    most = std::max(most, value);
  }

  double least = kInfinity;
  double most = -kInfinity;
};

struct Ranges {
  Range all;
  std::vector<Range> columns;  // Incomplete for bytes.
};

absl::StatusOr<Ranges> RangesOf(const Array& inputs) {
  Ranges ranges = {.columns = std::vector<Range>(inputs.width)};
  std::vector<double> values;
  for (int64_t row = 0; row < inputs.rows; ++row) {
    ReadRow(inputs, row, values);
    for (size_t i = 0; i < values.size(); ++i) {
      if (!(std::abs(values[i]) <= std::numeric_limits<float>::max())) {
        return inputs.Error("value ", i, " of example ", row, " is ", values[i],
                            ", which is not a finite float32");
      }
      ranges.all.Include(values[i]);
      ranges.columns[i].Include(values[i]);
    }
    if (inputs.spec.dtype == pardev::DType::kUint8 &&
        ranges.all.most - ranges.all.least == UINT8_MAX) {
      break;
    }
  }
  return ranges;
}

// What never varies in training says nothing, and is scaled to 0.
float Reciprocal(double spread) {
  return spread < std::numeric_limits<float>::min()
             ? 0
             : static_cast<float>(1 / spread);
}

}  // namespace

absl::StatusOr<Arrays> ReadArrays(const DataFlags& data, pardev::Device& host) {
  PARDEV_ASSIGN_OR_RETURN(Arrays arrays, ReadDataFiles(data, host));
  PARDEV_RETURN_IF_ERROR(CheckPair(arrays.train_x, arrays.train_y));
  PARDEV_RETURN_IF_ERROR(CheckPair(arrays.test_x, arrays.test_y));
  if (arrays.train_x.width != arrays.test_x.width) {
    return arrays.test_x.Error(
        "training examples have ", arrays.train_x.width,
        HasImages(arrays.train_x) ? " pixels" : " values",
        ", but test examples have ", arrays.test_x.width);
  }
  if (!SameLayout(arrays.train_x, arrays.test_x)) {
    return arrays.test_x.Error("holds ", arrays.test_x.spec.ToString(),
                               ", but the training images are ",
                               arrays.train_x.spec.ToString(),
                               "; give both the same order of axes");
  }
  return arrays;
}

void ReadRow(const Array& array, int64_t row, std::vector<double>& values) {
  values.resize(array.width);
  pardev::VisitDType(array.spec.dtype, [&]<typename T>(T) {
    const T* next =
        static_cast<const T*>(array.tensor->data()) + (row * array.width);
    for (double& value : values) {
      if constexpr (std::is_arithmetic_v<T>) {
        value = static_cast<double>(*next++);
      } else {
        value = (next++)->ToFloat();
      }
    }
  });
}

bool SharesOneScale(const Array& inputs) {
  return HasImages(inputs) || inputs.spec.dtype == pardev::DType::kUint8;
}

absl::StatusOr<std::vector<float>> ScalesOf(const Array& inputs,
                                            const std::vector<double>& center) {
  PARDEV_ASSIGN_OR_RETURN(const Ranges ranges, RangesOf(inputs));
  std::vector<float> scales(inputs.width,
                            Reciprocal(ranges.all.most - ranges.all.least));
  if (SharesOneScale(inputs)) return scales;
  for (size_t i = 0; i < scales.size(); ++i) {
    const auto [least, most] = ranges.columns[i];
    scales[i] = Reciprocal(
        least == most ? 0 : std::max(most - center[i], center[i] - least));
  }
  return scales;
}

absl::Status CheckFinite(const Array& inputs) {
  if (!pardev::IsFloat(inputs.spec.dtype)) return absl::OkStatus();
  return RangesOf(inputs).status();
}

}  // namespace train
