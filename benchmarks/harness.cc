#include "benchmarks/harness.h"

#include <cstdlib>
#include <iostream>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/parallel_device/parallel_device.h"

namespace pardev::benchmark {

void Fail(absl::string_view why) {
  std::cerr << "pardev_bench: " << why << '\n';
  std::_Exit(EXIT_FAILURE);  // Other replicas may still be running.
}

Cpus::Cpus(int count, ParallelDeviceOptions options)
    : context(Check(Context::Create())) {
  std::vector<std::string> names(count);
  for (int i = 0; i < count; ++i) names[i] = absl::StrCat("cpu:", i);
  device = Check(
      context->CreateParallelDevice("custom:0", names, std::move(options)));
}

}  // namespace pardev::benchmark
