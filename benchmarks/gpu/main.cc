// Times float32 sums on GPUs against what they cannot beat. Prints lines of
// "name bytes microseconds", and fails on a wrong result.

#include <nccl.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iostream>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "benchmarks/harness.h"
#include "benchmarks/method.h"
#include "collectives/nccl/library.h"
#include "gpu/buffer.h"
#include "gpu/device.h"
#include "gpu/stream.h"
#include "gpu/transfer.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/process_group.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"

namespace pardev::benchmark {
namespace {

namespace cuda = internal::cuda;
using Action = absl::FunctionRef<void()>;

// Where a time ends.
enum class Until : uint8_t { kEnqueued, kFinished };

// One replica's buffers, and how it times work on them.
class Rank {
 public:
  Rank(Replica& replica, int gpu, size_t bytes)
      : replica_(replica),
        communicator_(*Check(replica.communicator())),
        stream_(*Check(cuda::CurrentStream(gpu))),
        spec_{DType::kFloat32, {static_cast<int64_t>(bytes / sizeof(float))}},
        input_(Check(cuda::Buffer::Allocate(stream_, bytes))),
        output_(Check(cuda::Buffer::Allocate(stream_, bytes))) {
    Check(
        cuda::Upload(stream_, input(), Ramp(replica.rank() + 1).data(), bytes));
  }

  cuda::Stream& stream() const { return stream_; }
  void* input() const { return input_.get(); }
  void* output() const { return output_.get(); }
  size_t count() const { return spec_.shape[0]; }

  void AllReduce() { Check(communicator_.AllReduce(input(), output(), spec_)); }

  // Checks the first, then reports the median batch of each, timed in turns.
  void Compare(std::initializer_list<std::pair<const char*, Action>> actions,
               int iterations, Until until) {
    CheckSum(actions.begin()->second);
    for (const auto& [name, action] : actions) Batch(action, 1);
    std::map<std::string, std::vector<double>> times;
    for (int i = 0; i < kBatches; ++i) {
      for (const auto& [name, action] : actions) {
        times[name].push_back(Batch(action, iterations, until));
      }
    }
    if (replica_.rank() != 0) return;
    for (const auto& [name, micros] : times) {
      Report(name.c_str(), input_.size(), Median(micros));
    }
  }

  void CheckSum(Action sum) {
    Check(cuda::Fill(stream_, output(), 0, output_.size()));
    Batch(sum, 1);
    std::vector<float> values(count());
    Check(cuda::Download(stream_, values.data(), output_));
    const int ranks = replica_.size();
    if (values != Ramp(ranks * (ranks + 1) / 2)) Fail("wrong sum");
  }

 private:
  // Small integers, so that every sum is exact.
  std::vector<float> Ramp(int slope) const {
    std::vector<float> values(count());
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = static_cast<float>(((i % 251) + 1) * slope);
    }
    return values;
  }

  // Microseconds for each call.
  double Batch(Action call, int iterations, Until until = Until::kFinished) {
    Check(stream_.Synchronize());
    Check(communicator_.Barrier());
    Check(stream_.Synchronize());
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < iterations; ++i) call();
    // Synchronize may sleep, and so end late.
    while (until == Until::kFinished && !stream_.IsIdle()) {
    }
    const double micros = Micros(Clock::now() - start);
    Check(stream_.Synchronize());
    return micros / iterations;
  }

  Replica& replica_;
  Communicator& communicator_;
  cuda::Stream& stream_;
  const TensorSpec spec_;
  const cuda::Buffer input_;
  const cuda::Buffer output_;
};

void RunOn(const std::vector<int>& gpus, const ParallelDeviceOptions& options,
           size_t bytes, absl::FunctionRef<void(Replica&, Rank&)> body) {
  std::vector<std::string> names;
  names.reserve(gpus.size());
  for (const int gpu : gpus) names.push_back(absl::StrCat("gpu:", gpu));
  const std::unique_ptr<Context> context = Check(Context::Create());
  const std::shared_ptr<ParallelDevice> device =
      Check(context->CreateParallelDevice("custom:0", names, options));
  Check(device->Run([&](Replica& replica) {
    Check(cuda::MakeCurrent(gpus[replica.local_rank()]));
    Rank rank(replica, gpus[replica.local_rank()], bytes);
    body(replica, rank);
    return absl::OkStatus();
  }));
}

// A sum on two ranks must read two buffers and write two, as two copies do.
void BenchmarkRepeatedGpu(size_t bytes, int iterations) {
  RunOn({0, 0}, {.backend = BackendKind::kCuda}, bytes,
        [&](Replica& replica, Rank& rank) {
          const auto two_copies = [&] {
            for (int i = 0; i < 2 && replica.rank() == 0; ++i) {
              Check(cuda::Copy(rank.stream(), rank.output(), rank.input(),
                               bytes));
            }
          };
          rank.Compare({{"pardev_all_reduce", [&] { rank.AllReduce(); }},
                        {"two_copies", two_copies}},
                       iterations, Until::kFinished);
        });
}

// The host's time for a call, on all GPUs of all the job's processes. The peer
// is a blocking communicator, the fastest way to call NCCL.
void BenchmarkNccl(size_t bytes, int iterations) {
  const internal::nccl::Library nccl = Check(internal::nccl::LoadLibrary());
  ncclUniqueId id;
  Check(nccl.Check(nccl.get_unique_id(&id), "making an id"));
  ParallelDeviceOptions options = {.backend = BackendKind::kNccl};
  options.processes = Check(ProcessGroup::World());
  Check(Check(CreateCommunicators(options.processes))[0]->Broadcast(
      &id, &id, {DType::kUint8, {sizeof(id)}}, 0));
  std::vector<int> gpus(cuda::DeviceCount());
  for (size_t i = 0; i < gpus.size(); ++i) gpus[i] = static_cast<int>(i);
  RunOn(gpus, options, bytes, [&](Replica& replica, Rank& rank) {
    rank.CheckSum([&] { rank.AllReduce(); });  // Ours connects first, alone.
    Check(replica.Barrier());
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t raw = nullptr;
    Check(nccl.Check(
        nccl.init_rank(&raw, replica.size(), id, replica.rank(), &config),
        "connecting"));
    const auto raw_sum = [&] {
      Check(nccl.Check(
          nccl.all_reduce(rank.input(), rank.output(), rank.count(),
                          ncclFloat32, ncclSum, raw, rank.stream().get()),
          "summing"));
    };
    rank.CheckSum(raw_sum);
    // These two show where the difference goes.
    const auto after_barrier = [&] {
      Check(replica.Barrier());
      raw_sum();
    };
    const auto with_signal = [&] {
      raw_sum();
      Check(rank.stream().SignalEnd());
    };
    rank.Compare({{"pardev_all_reduce", [&] { rank.AllReduce(); }},
                  {"nccl_all_reduce", raw_sum},
                  {"nccl_after_barrier", after_barrier},
                  {"nccl_with_signal", with_signal}},
                 iterations, Until::kEnqueued);
    Check(replica.Barrier());
    Check(rank.stream().Synchronize());
    Check(nccl.Check(nccl.finalize(raw), "flushing"));
    Check(nccl.Check(nccl.destroy(raw), "disconnecting"));
  });
}

}  // namespace
}  // namespace pardev::benchmark

int main(int argc, char** argv) {
  namespace benchmark = pardev::benchmark;
  const std::string command = argc > 1 ? argv[1] : "";
  const absl::Status usable = pardev::internal::cuda::CheckDevice(0);
  if (argc == 2 && command == "count") {
    if (!usable.ok()) std::cerr << usable.message() << '\n';
    std::cout << pardev::internal::cuda::DeviceCount() << '\n';
    return 0;
  }
  size_t bytes = 0;
  int iterations = 0;
  if (argc != 4 || (command != "repeated" && command != "nccl") ||
      !absl::SimpleAtoi(argv[2], &bytes) || bytes == 0 || bytes % 4 != 0 ||
      !absl::SimpleAtoi(argv[3], &iterations) || iterations < 1) {
    std::cerr << "Usage: pardev_gpu_bench repeated|nccl BYTES ITERATIONS\n"
                 "       pardev_gpu_bench count\n"
                 "BYTES is a multiple of 4.\n";
    return 2;
  }
  benchmark::Check(usable);
  if (command == "repeated") benchmark::BenchmarkRepeatedGpu(bytes, iterations);
  if (command == "nccl") benchmark::BenchmarkNccl(bytes, iterations);
}
