// What it costs to start work on two devices and wait for it.

#include "absl/status/status.h"
#include "benchmarks/harness.h"
#include "benchmarks/method.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::benchmark {
namespace {

constexpr int kIterations = 20000;

// `execute` takes an op and its inputs, and returns the outputs.
template <typename Execute>
double TimeScalarAdd(ParallelDevice& device, Execute execute) {
  const Op add("Add");
  const Tensor inputs[] = {Check(device.ScalarsFromSequence<float>({1, 2})),
                           Check(device.ScalarsFromSequence<float>({10, 20}))};
  const double micros =
      MedianMicros(kIterations, [&] { Check(execute(add, inputs)); });
  const Tensors sums = Check(device.Unpack(Check(execute(add, inputs))[0]));
  if (Check(ToScalar<float>(sums[0])) != 11 ||
      Check(ToScalar<float>(sums[1])) != 22) {
    Fail("wrong sum of scalars");
  }
  return micros;
}

double TimeExecute(const ParallelDeviceOptions& options) {
  const Cpus cpus(2, options);
  return TimeScalarAdd(*cpus.device, [&](const Op& op, const auto& inputs) {
    return cpus.device->Execute(op, inputs);
  });
}

}  // namespace

void BenchmarkDispatch() {
  Report("pardev_execute", 0, TimeExecute({}));
  // Counts recording and formatting the events, but no disk.
  Report("pardev_execute_traced", 0, TimeExecute({.trace_file = "/dev/null"}));

  const Cpus cpus(2);
  ParallelDevice& device = *cpus.device;
  Report("pardev_start_execute_join", 0,
         TimeScalarAdd(device, [&](const Op& op, const auto& inputs) {
           return device.StartExecute(op, inputs).Join();
         }));
  Report("pardev_empty_run", 0, MedianMicros(kIterations, [&] {
           Check(device.Run([](Replica&) { return absl::OkStatus(); }));
         }));
}

}  // namespace pardev::benchmark
