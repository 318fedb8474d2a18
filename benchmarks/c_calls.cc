// What a call through libpardev.so costs beyond the same call in C++. One rank
// or one device, so that no waiting hides the difference.

#include <cstdint>
#include <cstdio>
#include <vector>

#include "benchmarks/harness.h"
#include "benchmarks/method.h"
#include "pardev/c/pardev.h"
#include "pardev/collectives/communicator.h"
#include "pardev/parallel_device/host_values.h"

namespace pardev::benchmark {
namespace {

constexpr int kRounds = 101;
constexpr int kCalls = 500;

void Ok(pardev_error* error) {
  if (error != nullptr) Fail(pardev_error_message(error));
}

// Prints the medians over interleaved rounds, in nanoseconds.
template <typename InCpp, typename InC>
void Compare(const char* name, InCpp in_cpp, InC in_c) {
  std::vector<double> cpp, c, extra;
  for (int round = 0; round < kRounds; ++round) {
    cpp.push_back(1000 * MedianMicros(kCalls, in_cpp));
    c.push_back(1000 * MedianMicros(kCalls, in_c));
    extra.push_back(c.back() - cpp.back());
  }
  std::printf("%-20s %8.1f %8.1f %8.1f\n", name, Median(cpp), Median(c),
              Median(extra));
}

void CompareCollectives() {
  const auto ranks = Check(CreateSharedMemoryCommunicators(1));
  pardev_communicator* rank = nullptr;
  Ok(pardev_communicators_create(nullptr, 1, &rank));
  const float input[] = {1, 2};
  float output[2];
  const int64_t shape[] = {2};
  const TensorSpec spec = {DType::kFloat32, {2}};
  const pardev_spec c_spec = {PARDEV_FLOAT32, 1, shape};
  Compare(
      "barrier", [&] { Check(ranks[0]->Barrier()); },
      [&] { Ok(pardev_barrier(rank)); });
  Compare(
      "all_reduce", [&] { Check(ranks[0]->AllReduce(input, output, spec)); },
      [&] { Ok(pardev_all_reduce(rank, input, output, &c_spec, PARDEV_SUM)); });
  pardev_communicator_destroy(rank);
}

void CompareDevices() {
  const Cpus cpus(1);
  const Op add("Add");
  const Tensor x = Check(MakeScalar(*cpus.device, 1.0F));
  const Tensor inputs[] = {x, x};

  pardev_context* context = nullptr;
  pardev_device *cpu = nullptr, *device = nullptr;
  pardev_op* c_add = nullptr;
  pardev_tensor *c_x = nullptr, *output = nullptr;
  const pardev_spec scalar = {PARDEV_FLOAT32};
  const float one = 1;
  Ok(pardev_context_create(nullptr, &context));
  Ok(pardev_context_find_device(context, "cpu:0", &cpu));
  Ok(pardev_parallel_create(&cpu, 1, nullptr, &device));
  Ok(pardev_op_create("Add", &c_add));
  Ok(pardev_tensor_from_host(device, &scalar, &one, sizeof(one), &c_x));
  pardev_tensor* const c_inputs[] = {c_x, c_x};

  Compare(
      "execute", [&] { Check(cpus.device->Execute(add, inputs)); },
      [&] {
        size_t count = 1;
        Ok(pardev_execute(device, c_add, c_inputs, 2, nullptr, &output,
                          &count));
        pardev_tensor_destroy(output);
      });
  Compare(
      "parallel_all_reduce", [&] { Check(cpus.device->AllReduce(x)); },
      [&] {
        Ok(pardev_parallel_all_reduce(device, c_x, PARDEV_SUM, nullptr,
                                      &output));
        pardev_tensor_destroy(output);
      });
  const pardev_closure nothing = [](void*, pardev_replica*,
                                    pardev_outputs*) -> pardev_error* {
    return nullptr;
  };
  Compare(
      "run",
      [&] {
        Check(cpus.device->RunAndPack([](Replica&) { return Tensors(); }));
      },
      [&] {
        Ok(pardev_run(device, nothing, nullptr, nullptr, nullptr, nullptr));
      });

  pardev_tensor_destroy(c_x);
  pardev_op_destroy(c_add);
  pardev_device_destroy(device);
  pardev_device_destroy(cpu);
  pardev_context_destroy(context);
}

}  // namespace
}  // namespace pardev::benchmark

int main() {
  std::printf("%-20s %8s %8s %8s\n", "nanoseconds", "C++", "C", "extra");
  pardev::benchmark::CompareCollectives();
  pardev::benchmark::CompareDevices();
}
