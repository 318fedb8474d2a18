// What each training op does to one element, for the kernels of every type of
// device. Constructors run on the host, and only take the call apart.

#ifndef PARDEV_HOSTS_EAGER_TRAINING_ELEMENTS_H_
#define PARDEV_HOSTS_EAGER_TRAINING_ELEMENTS_H_

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "gpu/host_device.h"
#include "hosts/eager/elements.h"
#include "hosts/eager/random_elements.h"
#include "hosts/eager/training/arguments.h"
#include "pardev/hosts/eager/kernel.h"

namespace pardev::internal::training {

// One term of a fingerprint, which is their sum. For each position it maps
// distinct bits to distinct terms. The constants are those of SplitMix64.
PARDEV_HOST_DEVICE inline uint64_t FingerprintTerm(uint64_t bits,
                                                   uint64_t position) {
  uint64_t x = bits + ((position + 1) * 0x9e3779b97f4a7c15);
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

struct Bits128 {
  uint64_t low;
  uint64_t high;
};

PARDEV_HOST_DEVICE inline uint64_t FingerprintTerm(Bits128 bits,
                                                   uint64_t position) {
  return FingerprintTerm(bits.low ^ FingerprintTerm(bits.high, position),
                         position);
}

// Calls `visitor` with the unsigned type of `bytes` bytes.
template <typename Visitor>
decltype(auto) VisitBits(size_t bytes, Visitor visitor) {
  if (bytes == 1) return visitor(uint8_t{});
  if (bytes == 2) return visitor(uint16_t{});
  if (bytes == 16) return visitor(Bits128{});
  return bytes == 4 ? visitor(uint32_t{}) : visitor(uint64_t{});
}

PARDEV_HOST_DEVICE inline double InfinityForNaN(double x) {
  return std::isnan(x) ? std::numeric_limits<double>::infinity() : x;
}

// Unlike std::pow, it gives the same bits on every device.
PARDEV_HOST_DEVICE inline double Power(double base, uint64_t exponent) {
  double result = 1;
  for (; exponent != 0; exponent >>= 1, base *= base) {
    if ((exponent & 1) != 0) result *= base;
  }
  return result;
}

// The factor of a variable that is to stay as it is.
inline constexpr double kNoUpdate = -1;

struct PlanVariable {
  PlanVariable(const KernelCall& call, const PlanRun& run)
      : counters(call.inputs[0].data<double>()),
        squares(call.inputs[1].data<double>()),
        next_counters(call.outputs[0].data<double>()),
        plan(call.outputs[1].data<double>()),
        variables(call.outputs[1].size() / kPlanColumns),
        run(run) {}

  PARDEV_HOST_DEVICE void operator()(size_t index_in_run) const {
    const size_t index = run.first + index_in_run;
    const double norm = std::sqrt(*squares) * run.scale;
    const bool finite = std::isfinite(norm);
    if (index == variables) {
      next_counters[kSteps] = counters[kSteps] + 1;
      next_counters[kSkippedSteps] = counters[kSkippedSteps] + (finite ? 0 : 1);
      next_counters[kNorm] = InfinityForNaN(norm);
      return;
    }
    const bool updates = finite && run.present;
    const double count =
        counters[kFirstUpdateCount + index] + (updates ? 1 : 0);
    next_counters[kFirstUpdateCount + index] = count;
    const double clip =
        run.max_norm > 0 && norm > run.max_norm ? run.max_norm / norm : 1;
    const auto exponent = elements::Cast<uint64_t>(count);
    double* row = plan + (index * kPlanColumns);
    row[kFactor] = updates ? run.scale * clip : double{kNoUpdate};
    row[kFirstBias] = 1 - Power(run.beta1, exponent);
    row[kSecondBias] = 1 - Power(run.beta2, exponent);
  }

  const double* counters;
  const double* squares;
  double* next_counters;
  double* plan;
  size_t variables;
  PlanRun run;
};

// A slot whose gradient stays 0 decays to a subnormal number and sticks there,
// and a processor takes many times as long over those.
template <typename T>
PARDEV_HOST_DEVICE T Flushed(T x) {
  return std::fabs(x) < std::numeric_limits<T>::min() ? T{0} : x;
}

// A rule and a row of the plan, worked out for the elements.
template <typename T>
class Step {
 public:
  PARDEV_HOST_DEVICE Step(const Rule& rule, const double* plan_row)
      : factor_(static_cast<T>(plan_row[kFactor])),
        decay_(static_cast<T>(rule.decay)),
        shrink_(static_cast<T>(rule.shrink)),
        rate_(static_cast<T>(rule.slots == 2 ? rule.rate / plan_row[kFirstBias]
                                             : rule.rate)),
        beta1_(static_cast<T>(rule.beta1)),
        beta2_(static_cast<T>(rule.beta2)),
        rest1_(static_cast<T>(1 - rule.beta1)),
        rest2_(static_cast<T>(1 - rule.beta2)),
        unbias_(static_cast<T>(
            rule.slots == 2 ? 1 / std::sqrt(plan_row[kSecondBias]) : 1)),
        epsilon_(static_cast<T>(rule.epsilon)) {}

  // Uses only as many of the last two as the rule has slots.
  template <int kSlots>
  PARDEV_HOST_DEVICE void Take(T gradient, T& weight, T& first,
                               T& second) const {
    gradient = (factor_ * gradient) + (decay_ * weight);
    if constexpr (kSlots == 0) {
      weight -= rate_ * gradient;
    } else if constexpr (kSlots == 1) {
      elements::MomentumStep(weight, first, gradient, rate_, beta1_);
      first = Flushed(first);
    } else {
      first = Flushed((beta1_ * first) + (rest1_ * gradient));
      second = Flushed((beta2_ * second) + (rest2_ * gradient * gradient));
      weight = (shrink_ * weight) -
               (rate_ * first / ((std::sqrt(second) * unbias_) + epsilon_));
    }
  }

 private:
  T factor_;
  T decay_;
  T shrink_;
  T rate_;
  T beta1_;
  T beta2_;
  T rest1_;
  T rest2_;
  T unbias_;
  T epsilon_;
};

// The memory of Updated and Update: the weights, and then the slots. In place,
// `to` equals `from`.
template <typename T>
struct UpdateOperands {
  explicit UpdateOperands(const KernelCall& call)
      : plan_row(call.inputs[0].data<double>()),
        gradient(call.inputs[1].data<T>()) {
    for (size_t i = 0; i < call.outputs.size(); ++i) {
      from[i] = call.inputs[2 + i].data<T>();
      to[i] = call.outputs[i].data<T>();
    }
  }

  const double* plan_row;
  const T* gradient;
  const T* from[3] = {};
  T* to[3] = {};
};

// Philox4x32-10, keyed by the seed. Its counter is the block within the row,
// the example, the step and the layer. The top bit is set, which keeps it apart
// from RandomUniform's streams below 2^63.
template <typename T>
class DropoutMask {
 public:
  static constexpr size_t kPerBlock = 4;

  explicit DropoutMask(const DropoutKey& key)
      : key_{{static_cast<uint32_t>(key.seed),
              static_cast<uint32_t>(key.seed >> 32)}},
        first_example_(static_cast<uint32_t>(key.first_example)),
        low_(static_cast<uint32_t>(key.step)),
        high_(
            static_cast<uint32_t>((int64_t{1} << 31) | (key.step >> 32) |
                                  (key.layer << (DropoutKey::kStepBits - 32)))),
        threshold_(static_cast<uint32_t>(std::ldexp(key.rate, 32))),
        scale_(static_cast<T>(1 / (1 - key.rate))) {}

  PARDEV_HOST_DEVICE elements::RandomBlock Bits(uint32_t row,
                                                uint32_t block) const {
    const elements::RandomBlock counter = {
        {block, first_example_ + row, low_, high_}};
    return philox4x32(counter, key_);
  }

  PARDEV_HOST_DEVICE T Apply(T x, uint32_t bits) const {
    return (bits < threshold_ ? T{0} : x) * scale_;
  }

 private:
  philox4x32_key_t key_;
  uint32_t first_example_;
  uint32_t low_;
  uint32_t high_;
  uint32_t threshold_;
  T scale_;
};

// A tensor as rows of features.
struct Table {
  explicit Table(const KernelInput& x)
      : features(x.spec().shape.back()),
        rows(features == 0 ? 0 : x.size() / features) {}

  size_t features;
  size_t rows;
};

template <typename T>
const T* OptionalInput(const KernelCall& call, size_t index) {
  return index < call.inputs.size() ? call.inputs[index].data<T>() : nullptr;
}

template <typename T>
struct MomentTerms {
  explicit MomentTerms(const KernelCall& call)
      : a(call.inputs[0].data<T>()),
        b(call.inputs[1].data<T>()),
        shift(OptionalInput<T>(call, 2)) {}

  PARDEV_HOST_DEVICE void Add(size_t i, size_t feature, double& sum,
                              double& products) const {
    const double origin = shift != nullptr ? shift[feature] : 0;
    const double term = a[i] - origin;
    const double product = term * (b[i] - origin);
    sum += term;
    products += product;
  }

  const T* a;
  const T* b;
  const T* shift;
};

template <typename T>
struct FeatureStatistics {
  FeatureStatistics(const KernelCall& call, const Smoothing& smoothing)
      : moments(call.inputs[0].data<double>()),
        running{call.inputs[1].data<T>(), call.inputs[2].data<T>()},
        shift(OptionalInput<T>(call, 3)),
        means(call.outputs[0].data<T>()),
        inverse_deviations(call.outputs[1].data<T>()),
        next_running{call.outputs[2].data<T>(), call.outputs[3].data<T>()},
        features(call.outputs[0].size()),
        smoothing(smoothing) {}

  PARDEV_HOST_DEVICE void operator()(size_t i) const {
    const double count = moments[2 * features];
    const double shifted = moments[i] / count;
    const double mean = shifted + (shift != nullptr ? shift[i] : 0);
    const double variance =
        elements::Relu()((moments[features + i] / count) - (shifted * shifted));
    means[i] = static_cast<T>(mean);
    inverse_deviations[i] =
        static_cast<T>(1 / std::sqrt(variance + smoothing.epsilon));
    next_running[0][i] = Blend(running[0][i], mean);
    next_running[1][i] =
        count > 1 ? Blend(running[1][i], variance * count / (count - 1))
                  : running[1][i];
  }

  PARDEV_HOST_DEVICE T Blend(T old, double batch) const {
    const auto blend = static_cast<T>(((1 - smoothing.momentum) * old) +
                                      (smoothing.momentum * batch));
    return std::isfinite(blend) ? blend : old;
  }

  const double* moments;
  const T* running[2];
  const T* shift;
  T* means;
  T* inverse_deviations;
  T* next_running[2];
  size_t features;
  Smoothing smoothing;
};

template <typename T>
struct Standardize {
  explicit Standardize(const KernelCall& call)
      : x(call.inputs[0].data<T>()),
        means(call.inputs[1].data<T>()),
        inverse_deviations(call.inputs[2].data<T>()) {}

  PARDEV_HOST_DEVICE T operator()(size_t i, size_t feature) const {
    return (x[i] - means[feature]) * inverse_deviations[feature];
  }

  const T* x;
  const T* means;
  const T* inverse_deviations;
};

template <typename T>
struct StandardizeGrad {
  explicit StandardizeGrad(const KernelCall& call)
      : gradient(call.inputs[0].data<T>()),
        standardized(call.inputs[1].data<T>()),
        inverse_deviations(call.inputs[2].data<T>()),
        moments(call.inputs[3].data<double>()),
        features(call.inputs[2].size()) {}

  PARDEV_HOST_DEVICE T operator()(size_t i, size_t feature) const {
    const double through_statistics =
        (moments[feature] + (standardized[i] * moments[features + feature])) *
        (1 / moments[2 * features]);
    return (gradient[i] - static_cast<T>(through_statistics)) *
           inverse_deviations[feature];
  }

  const T* gradient;
  const T* standardized;
  const T* inverse_deviations;
  const double* moments;
  size_t features;
};

}  // namespace pardev::internal::training

#endif  // PARDEV_HOSTS_EAGER_TRAINING_ELEMENTS_H_
