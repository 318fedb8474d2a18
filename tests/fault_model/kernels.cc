#include "tests/fault_model/kernels.h"

#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "hwy/targets.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/replica.h"

namespace pardev::fault_model {
namespace {

using Floats = std::vector<float>;

constexpr int64_t kRows = 13;
constexpr int64_t kInner = 270;
constexpr int64_t kColumns = 70;
// A subnormal, and one whose sums round.
constexpr std::array kTerms = {1e-39F, 0.1F};

struct Reference {
  Floats operand;
  Floats result;
  std::vector<Floats> sums;  // By the number of ranks.
};

Reference& TheReference() {
  static Reference& reference = *new Reference;
  return reference;
}

absl::StatusOr<Floats> Compute(Executor& executor, Device& device) {
  const float* values = TheReference().operand.data();
  PARDEV_ASSIGN_OR_RETURN(
      const Tensor a,
      MakeTensor<float>(device, {values, kRows * kInner}, {kRows, kInner}));
  PARDEV_ASSIGN_OR_RETURN(const Tensor b,
                          MakeTensor<float>(device, {values, kInner * kColumns},
                                            {kInner, kColumns}));
  PARDEV_ASSIGN_OR_RETURN(Tensor x, ops::MatMul(executor, a, b));
  PARDEV_ASSIGN_OR_RETURN(const Tensor sum, ops::Sum(executor, x));
  PARDEV_ASSIGN_OR_RETURN(x, ops::Div(executor, x, sum));
  PARDEV_ASSIGN_OR_RETURN(x, ops::Tanh(executor, x));
  return ToVector<float>(x);
}

void RequireBits(const Floats& actual, const Floats& expected,
                 const char* what) {
  if (actual.size() == expected.size() &&
      std::memcmp(actual.data(), expected.data(),
                  actual.size() * sizeof(float)) == 0) {
    return;
  }
  std::cerr << "wrong bits from " << what << '\n';
  std::_Exit(EXIT_FAILURE);
}

}  // namespace

void PrepareKernels() {
  Reference& reference = TheReference();
  for (int i = 0; i < kInner * kColumns; ++i) {
    reference.operand.push_back(static_cast<float>((i * 37 % 101) - 50) / 7);
  }
  const auto cpu = Context::Create().value()->FindDevice("cpu:0").value();
  reference.result = Compute(*cpu, *cpu).value();
  Floats sum(kTerms.size());
  for (int ranks = 0; ranks <= 16; ++ranks) {
    reference.sums.push_back(sum);
    for (size_t i = 0; i < sum.size(); ++i) sum[i] += kTerms[i];
  }
}

absl::Status CheckKernels(Replica& replica) {
  PARDEV_ASSIGN_OR_RETURN(const Floats result,
                          Compute(replica, replica.device()));
  RequireBits(result, TheReference().result, "the kernels");
  return absl::OkStatus();
}

absl::Status CheckFloatSum(Replica& replica) {
  PARDEV_ASSIGN_OR_RETURN(Tensor x,
                          MakeTensor<float>(replica.device(), kTerms));
  PARDEV_ASSIGN_OR_RETURN(x, replica.AllReduce(x));
  PARDEV_ASSIGN_OR_RETURN(const Floats sum, ToVector<float>(x));
  RequireBits(sum, TheReference().sums[replica.size()], "a sum of floats");
  return absl::OkStatus();
}

void LimitToAvx2(bool limit) {
  static const int64_t all = hwy::SupportedTargets();
  hwy::SetSupportedTargetsForTest(limit ? all & ~(HWY_AVX2 - 1) : all);
}

}  // namespace pardev::fault_model
