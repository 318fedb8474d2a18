// Registers two CPUs as one custom device, runs an op on it, and all-reduces.

#include <iostream>

#include "absl/status/status.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/tensor.h"

namespace {

absl::Status Run() {
  PARDEV_ASSIGN_OR_RETURN(const auto context, pardev::Context::Create());
  PARDEV_ASSIGN_OR_RETURN(
      const auto device,
      context->CreateParallelDevice("custom:0", {"cpu:0", "cpu:1"}));

  // A parallel tensor has one value on each CPU.
  PARDEV_ASSIGN_OR_RETURN(const pardev::Tensor x,
                          device->ScalarsFromSequence<float>({3, 4}));

  // An op goes where its inputs are, and so runs on both at once.
  PARDEV_ASSIGN_OR_RETURN(const pardev::Tensor squares,
                          pardev::ops::Square(*context, x));
  std::cout << "squares: " << squares->Summary() << '\n';

  PARDEV_ASSIGN_OR_RETURN(const pardev::Tensor sum, device->AllReduce(squares));
  std::cout << "sum: " << sum->Summary() << '\n';
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
