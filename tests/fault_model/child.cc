#include "tests/fault_model/child.h"

#include <sched.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <new>
#include <string>
#include <thread>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/parallel_device.h"
#include "tests/fault_model/kernels.h"
#include "tests/fault_model/program.h"
#include "tests/support/process_state.h"

namespace pardev::fault_model {
namespace {

constexpr int kChildStatus = 7;

int AllowedCpus(pid_t process) {
  cpu_set_t mask[8] = {};
  sched_getaffinity(process, sizeof(mask), mask);
  return CPU_COUNT_S(sizeof(mask), mask);
}

absl::StatusOr<Tensor> Ones(ParallelDevice& device, int64_t side) {
  return device.ExecuteOne(
      {"Fill", {{"shape", Shape{side, side}}, {"value", 1}}}, {});
}

absl::Status Work(ParallelDevice& device) try {
  PARDEV_RETURN_IF_ERROR(device.Run(CheckKernels));
  PARDEV_ASSIGN_OR_RETURN(const Tensor x, Ones(device, 400));
  PARDEV_RETURN_IF_ERROR(ops::MatMul(device, x, x).status());
  return device.Run(CheckFloatSum);
} catch (const std::bad_alloc&) {
  return absl::ResourceExhaustedError("");  // As from any C++ library.
}

void Require(bool condition, const char* what,
             const absl::Status& status = {}) {
  if (condition) return;
  std::cerr << what << ": " << status << '\n';
  std::_Exit(EXIT_FAILURE);
}

}  // namespace

bool ChildEndsCleanly(uint64_t seed) {
  const std::string number = absl::StrCat(seed);
  const char* const arguments[] = {"fault_model", "--child", "--seed",
                                   number.c_str(), nullptr};
  const char* const variables[] = {"OMP_PROC_BIND=true", "OMP_NUM_THREADS=3",
                                   "OMP_PLACES=cores", nullptr};
  pid_t child = 0;
  int status = 0;
  return posix_spawn(&child, "/proc/self/exe", nullptr, nullptr,
                     const_cast<char**>(arguments),
                     const_cast<char**>(variables)) == 0 &&
         TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child &&
         WIFEXITED(status) && WEXITSTATUS(status) == kChildStatus;
}

void RunChild(uint64_t seed) {
  Random random(seed);
  LimitToAvx2(random.OneIn(2));
  PrepareKernels();
  const std::unique_ptr<Context> context = Context::Create().value();
  const std::shared_ptr<ParallelDevice> device =
      context->CreateParallelDevice("custom:0", {"cpu:0", "cpu:1"}).value();
  if (!testing::kSanitized) {
    const testing::LimitAddressSpace limit(
        random.Below(random.OneIn(2) ? 8 << 20 : 200 << 10));
    const absl::Status status = Work(*device);
    Require(status.ok() || absl::IsResourceExhausted(status), "short of memory",
            status);
  }
  const absl::Status status = Work(*device);
  Require(status.ok(), "with memory again", status);
  Require(AllowedCpus(0) == AllowedCpus(getppid()), "the affinity has changed");

  const Tensor x = Ones(*device, 1000).value();
  const Execution product = device->StartExecute({"MatMul"}, {x, x});
  const Execution loop = device->StartRun([](Replica& replica) -> absl::Status {
    while (true) {
      PARDEV_RETURN_IF_ERROR(CheckKernels(replica));
      PARDEV_RETURN_IF_ERROR(CheckFloatSum(replica));
    }
  });
  std::this_thread::sleep_for(std::chrono::microseconds(random.Below(50000)));
  std::exit(kChildStatus);
}

}  // namespace pardev::fault_model
