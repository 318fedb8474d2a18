// pardev_perf: times and checks a collective, as nccl-tests does.

#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/process_group.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/hosts/eager/gpu.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "tools/perf/collective.h"
#include "tools/perf/meter.h"
#include "tools/perf/options.h"
#include "tools/perf/report.h"
#include "tools/tell_peers.h"

namespace pardev::perf {
namespace {

// The processes of a host take its GPUs in turn.
absl::StatusOr<int> FirstGpu(int count, bool alone) {
  const char* const text = std::getenv("NCCL_TESTS_DEVICE");
  int first = alone ? 0 : ProcessGroup::IndexOnHost() * count;
  if (text == nullptr || absl::SimpleAtoi(text, &first)) return first;
  return absl::InvalidArgumentError(
      absl::StrCat("NCCL_TESTS_DEVICE is \"", text, "\", not a GPU's number"));
}

absl::StatusOr<std::vector<std::string>> DeviceNames(const Options& options) {
  if (!options.devices.empty()) return options.devices;
  const int count = options.threads * options.gpus;
  const bool has_gpus = GpuCount() > 0;
  if (!has_gpus) std::cerr << "pardev_perf: found no GPU, so timing CPUs\n";
  std::vector<std::string> names(count);
  PARDEV_ASSIGN_OR_RETURN(int index, has_gpus ? FirstGpu(count, options.alone) : 0);
  for (std::string& name : names) {
    name = absl::StrCat(has_gpus ? "gpu:" : "cpu:", index++);
  }
  return names;
}

absl::StatusOr<std::vector<Place>> GatherPlaces(Replica& replica) {
  char host[HOST_NAME_MAX + 1] = {};
  gethostname(host, HOST_NAME_MAX);
  const std::string line =
      absl::StrCat(getpid(), "\t", host, "\t", replica.device().name(), "\n");
  const std::vector<uint8_t> bytes(line.begin(), line.end());
  PARDEV_ASSIGN_OR_RETURN(Tensor lines,
                          MakeTensor<uint8_t>(replica.device(), bytes));
  PARDEV_ASSIGN_OR_RETURN(lines, replica.AllGather(lines));
  PARDEV_ASSIGN_OR_RETURN(const auto text, ToVector<uint8_t>(lines));
  std::vector<Place> places;
  for (const absl::string_view one : absl::StrSplit(
           std::string(text.begin(), text.end()), '\n', absl::SkipEmpty())) {
    std::vector<std::string> fields = absl::StrSplit(one, '\t');
    int pid = 0;
    if (fields.size() != 3 || !absl::SimpleAtoi(fields[0], &pid)) {
      return absl::DataLossError("an all-gather garbled the list of ranks");
    }
    places.push_back({pid, fields[1], fields[2]});
  }
  return places;
}

// One case, of the largest size, for each type, reduction and root.
absl::StatusOr<std::vector<Case>> SeriesOf(const Options& options, int ranks) {
  std::vector<std::optional<Reduction>> reductions = {std::nullopt};
  if (Reduces(options.collective)) {
    reductions.assign(options.reductions.begin(), options.reductions.end());
  }
  int first_root = -1;
  int last_root = -1;
  if (HasRoot(options.collective)) {
    first_root = options.root.value_or(0);
    last_root = options.root.value_or(ranks - 1);
  }
  if (last_root >= ranks) {
    return absl::InvalidArgumentError(absl::StrCat(
        "-r,--root is ", last_root, ", but the ranks are 0 to ", ranks - 1));
  }
  std::vector<Case> series;
  for (const DType dtype : options.dtypes) {
    for (const std::optional<Reduction> reduction : reductions) {
      for (int root = first_root; root <= last_root; ++root) {
        series.push_back(
            {options.collective, dtype, reduction, root, options.max_bytes});
      }
    }
  }
  return series;
}

// Past max_bytes after the last size.
size_t NextSize(const Options& options, size_t bytes) {
  if (options.step_factor <= 1) {
    return bytes + std::max<size_t>(options.step_bytes, 1);
  }
  if (bytes > options.max_bytes / options.step_factor) {
    return options.max_bytes + 1;
  }
  return std::max<size_t>(bytes * options.step_factor, 1);
}

// Refuses what the kernel would grant, and then kill the process for.
absl::Status CheckHostMemory(const Options& options,
                             const std::vector<Place>& places, int rank,
                             bool on_gpus) {
  const size_t ranks =
      std::ranges::count(places, places[rank].host, &Place::host);
  // One to fill, and on CPUs two to time and two to check.
  const size_t buffers = on_gpus ? 1 : (options.checks > 0 ? 5 : 3);
  const size_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const size_t limit = memory / buffers / ranks;
  if (options.max_bytes <= limit) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("-e,--maxbytes is ", options.max_bytes,
                   ", but this host's memory allows at most ", limit));
}

// Returns how many elements were wrong. Only rank 0 has a `report`.
absl::StatusOr<int64_t> RunRank(const Options& options, Replica& replica,
                                Device& memory, Report* report) {
  PARDEV_ASSIGN_OR_RETURN(const std::vector<Case> series,
                          SeriesOf(options, replica.size()));
  PARDEV_ASSIGN_OR_RETURN(std::vector<Place> places, GatherPlaces(replica));
  PARDEV_RETURN_IF_ERROR(CheckHostMemory(options, places, replica.rank(),
                                         !memory.traits().host_memory));
  PARDEV_ASSIGN_OR_RETURN(Communicator* const communicator,
                          replica.communicator());
  if (report != nullptr) {
    PARDEV_RETURN_IF_ERROR(
        report->Begin(std::move(places), communicator->backend()));
  }
  Meter meter(options, replica, *communicator, memory);
  int64_t wrong = 0;
  for (int cycle = 0; cycle < options.cycles; ++cycle) {
    for (Case of : series) {
      PARDEV_RETURN_IF_ERROR(meter.Prepare(of));
      for (of.requested_bytes = options.min_bytes;
           of.requested_bytes <= options.max_bytes;
           of.requested_bytes = NextSize(options, of.requested_bytes)) {
        PARDEV_ASSIGN_OR_RETURN(const Row row, meter.Measure(of));
        if (report != nullptr) report->Add(row);
        wrong += row.wrong();
      }
    }
  }
  return wrong;
}

absl::Status Main(int argc, const char* const* argv) {
  absl::StatusOr<std::optional<Options>> parsed = ParseOptions(argc, argv);
  if (!parsed.ok()) return tools::TellPeers(parsed.status(), argc, argv);
  std::optional<Options>& options = *parsed;
  if (!options) return absl::OkStatus();
  if (!options->alone) {
    PARDEV_ASSIGN_OR_RETURN(options->device_options.processes,
                            ProcessGroup::World());
  }
  PARDEV_ASSIGN_OR_RETURN(const auto context, Context::Create());
  PARDEV_ASSIGN_OR_RETURN(const auto cpu, context->FindDevice("cpu:0"));
  const absl::StatusOr<std::vector<std::string>> names = DeviceNames(*options);
  if (!names.ok()) return tools::TellPeers(names.status(), argc, argv);
  PARDEV_ASSIGN_OR_RETURN(const auto device,
                          context->CreateParallelDevice(
                              "custom:0", *names, options->device_options));
  if (device->first_rank() == 0) {
    for (const std::string& warning : device->warnings()) {
      std::cerr << "pardev_perf: " << warning << '\n';
    }
  }
  const bool on_gpus = device->backend() == BackendKind::kCuda ||
                       device->backend() == BackendKind::kNccl;
  Report report(*options);
  std::vector<int64_t> wrong(device->size());
  absl::Status status = device->Run([&](Replica& replica) -> absl::Status {
    Device& own = replica.device();
    PARDEV_ASSIGN_OR_RETURN(
        wrong[replica.local_rank()],
        RunRank(*options, replica,
                on_gpus || own.traits().host_memory ? own : *cpu,
                replica.rank() == 0 ? &report : nullptr));
    return absl::OkStatus();
  });
  if (device->first_rank() == 0) status.Update(report.End(status));
  if (const int64_t count = std::ranges::max(wrong); count > 0) {
    status.Update(absl::DataLossError(
        absl::StrCat(count, " elements of the results were wrong")));
  }
  return status;
}

}  // namespace
}  // namespace pardev::perf

int main(int argc, char** argv) {
  const absl::Status status = pardev::perf::Main(argc, argv);
  if (status.ok()) return EXIT_SUCCESS;
  std::cerr << "pardev_perf: " << status.message() << '\n';
  return EXIT_FAILURE;
}
