#include "tools/perf/report.h"

#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/string_view.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "device_thread/shared_library.h"
#include "nlohmann/json.hpp"
#include "pardev/device_thread/status_macros.h"
#include "tools/perf/collective.h"
#include "tools/perf/meter.h"
#include "tools/perf/options.h"

namespace pardev::perf {
namespace {

using Json = nlohmann::ordered_json;

// In GB/s.
double Bandwidth(const Call& call, double micros) {
  return call.bytes() == 0 ? 0
                           : static_cast<double>(call.bytes()) / micros / 1e3;
}

double BusBandwidth(const Call& call, const Timing& timing) {
  return Bandwidth(call, timing.time) * call.BusFactor();
}

double ShareOfCopy(const Row& row) {
  return row.call.bytes() == 0 ? 0 : row.copy_time / row.out_of_place.time;
}

std::string Now() {
  return absl::FormatTime("%Y-%m-%d %H:%M:%S", absl::Now(),
                          absl::LocalTimeZone());
}

// The number in a device's name.
int IndexOf(const std::string& device) {
  return std::stoi(device.substr(device.rfind(':') + 1));
}

// With as many decimals as fit, up to two.
std::string Fixed(double value, int width) {
  std::string text;
  for (int decimals = 2; decimals >= 0; --decimals) {
    text = absl::StrFormat("%*.*f", width, decimals, value);
    if (std::cmp_less_equal(text.size(), width)) break;
  }
  return text;
}

std::string CaseColumns(const Call& call, int size_width) {
  return absl::StrFormat("%*d  %12d  %8s  %6s  %6d", size_width, call.bytes(),
                         call.count(), TypeName(call.of().dtype),
                         OpName(call.of()), call.of().root);
}

std::string TimingColumns(const Call& call, const Timing& timing) {
  return absl::StrFormat("  %s  %s  %s  %6s", Fixed(timing.time, 7),
                         Fixed(Bandwidth(call, timing.time), 6),
                         Fixed(BusBandwidth(call, timing), 6),
                         timing.wrong ? absl::StrCat(*timing.wrong) : "N/A");
}

Json ToJson(const Call& call, const Timing& timing) {
  return {{"time", timing.time},
          {"alg_bw", Bandwidth(call, timing.time)},
          {"bus_bw", BusBandwidth(call, timing)},
          {"nwrong", timing.wrong ? Json(*timing.wrong) : Json()}};
}

Json ToJson(const Row& row, int iterations, const std::string& backend) {
  const Call& call = row.call;
  return {{"size", call.bytes()},
          {"count", call.count()},
          {"type", TypeName(call.of().dtype)},
          {"redop", OpName(call.of())},
          {"root", absl::StrFormat("%6d", call.of().root)},
          {"out_of_place", ToJson(call, row.out_of_place)},
          {"in_place", ToJson(call, row.in_place)},
          {"actual_iterations", iterations},
          {"experiment_name", ""},
          {"latency_median", row.median},
          {"latency_p99", row.percentile_99},
          {"copy_bw", Bandwidth(call, row.copy_time)},
          {"share_of_copy_bw", ShareOfCopy(row)},
          {"backend", backend},
          {"algorithm", row.algorithm}};
}

Json ToJson(const std::vector<Place>& places) {
  Json list = Json::array();
  for (const Place& place : places) {
    list.push_back({{"rank", list.size()},
                    {"group", 0},
                    {"pid", place.pid},
                    {"hostname", place.host},
                    {"device", IndexOf(place.device)},
                    {"device_hex", ""},
                    {"device_info", place.device}});
  }
  return list;
}

Json ToJson(const Options& options, const Json& devices) {
  const bool by_factor = options.step_factor > 1;
  return {{"nthreads", options.threads},
          {"ngpus", options.gpus},
          {"minimum_bytes", options.min_bytes},
          {"maximum_bytes", options.max_bytes},
          {by_factor ? "step_factor" : "step_bytes",
           by_factor ? options.step_factor : options.step_bytes},
          {"warmup_iters", options.warmups},
          {"iterations", options.iterations},
          {"aggregated_iterations", options.aggregated},
          {"validation", options.checks},
          {"graph", 0},
          {"blocking_collectives", options.blocking != Blocking::kAtEnd},
          {"parallel_init", true},
          {"devices", devices}};
}

void QuoteBooleans(Json& json) {
  if (json.is_boolean()) json = json.dump();
  if (!json.is_structured()) return;
  for (Json& item : json) QuoteBooleans(item);
}

// Of the library that the back end has loaded.
int NcclVersion() {
  const auto library =
      internal::SharedLibrary::Open("libnccl.so.2", "PARDEV_NCCL_LIBRARY");
  int (*get_version)(int*) = nullptr;
  int version = 0;
  if (library.ok() && library->Find("ncclGetVersion", get_version).ok()) {
    get_version(&version);
  }
  return version;
}

}  // namespace

absl::Status Report::Begin(std::vector<Place> places,
                           absl::string_view backend) {
  places_ = std::move(places);
  backend_ = std::string(backend);
  start_time_ = Now();
  if (!options_.json_file.empty()) PARDEV_RETURN_IF_ERROR(OpenJson());

  const bool by_factor = options_.step_factor > 1;
  absl::PrintF(
      "# Collective test starting: %s\n"
      "# nThread %d nGpus %d minBytes %d maxBytes %d step: %d(%s) warmup "
      "iters: %d iters: %d agg iters: %d validation: %d graph: 0\n"
      "#\n# Using devices\n",
      options_.program, options_.threads, options_.gpus, options_.min_bytes,
      options_.max_bytes,
      by_factor ? options_.step_factor : options_.step_bytes,
      by_factor ? "factor" : "bytes", options_.warmups, options_.iterations,
      options_.aggregated, options_.checks);
  for (int rank = 0; const Place& place : places_) {
    absl::PrintF("#  Rank %2d Group  0 Pid %6d on %10s device %2d [%s] %s\n",
                 rank++, place.pid, place.host, IndexOf(place.device), backend_,
                 place.device);
  }
  absl::PrintF(
      "#\n"
      "#                                                              "
      "out-of-place                       in-place\n"
      "#       size         count      type   redop    root     time   algbw   "
      "busbw  #wrong     time   algbw   busbw  #wrong\n"
      "#        (B)    (elements)                               (us)  (GB/s)  "
      "(GB/s)             (us)  (GB/s)  (GB/s)\n");
  std::fflush(stdout);
  return absl::OkStatus();
}

void Report::Add(const Row& row) {
  rows_.push_back(row);
  absl::PrintF("%s%s%s\n", CaseColumns(row.call, 12),
               TimingColumns(row.call, row.out_of_place),
               TimingColumns(row.call, row.in_place));
  std::fflush(stdout);
}

absl::Status Report::End(const absl::Status& failure) {
  if (failure.ok()) PrintFooter();
  if (json_ != nullptr) PARDEV_RETURN_IF_ERROR(WriteJson(failure));
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
    return absl::DataLossError("cannot write to the standard output");
  }
  if (!IsTooSlow()) return absl::OkStatus();
  return absl::OutOfRangeError(
      absl::StrCat("the average bus bandwidth is ", AverageBusBandwidth(),
                   " GB/s, under 90% of NCCL_TESTS_MIN_BW, which is ",
                   *options_.expected_bandwidth));
}

absl::Status Report::OpenJson() {
  json_path_ = options_.json_file;
  for (int copy = 0;; ++copy) {
    json_.reset(std::fopen(json_path_.c_str(), "wx"));
    if (json_ != nullptr) break;
    if (errno != EEXIST) {
      return absl::ErrnoToStatus(errno, "cannot create " + json_path_);
    }
    json_path_ = absl::StrCat(options_.json_file, ".", copy);
  }
  absl::PrintF("# Writing JSON output to %s\n", json_path_);
  // What stays if the program is killed.
  return WriteJson(absl::AbortedError("the run has not ended"));
}

absl::Status Report::WriteJson(const absl::Status& failure) {
  Json results = Json::array();
  for (const Row& row : rows_) {
    results.push_back(ToJson(row, options_.iterations, backend_));
  }
  Json errors = Json::array();
  if (!failure.ok()) errors.push_back(failure.ToString());
  const Json devices = ToJson(places_);
  Json document = {
      {"version", options_.json_version},
      {"start_time", start_time_},
      {"args", options_.arguments},
      {"nccl_version", backend_ == "nccl" ? NcclVersion() : 0},
      {"config", ToJson(options_, devices)},
      {"devices", devices},
      {"results", results},
      {"out_of_bounds", {{"count", Wrong()}, {"okay", Wrong() == 0}}},
      {"average_bus_bandwidth",
       {{"bandwidth", AverageBusBandwidth()},
        {"okay", options_.expected_bandwidth ? Json(!IsTooSlow())
                                             : Json("unchecked")}}},
      {"errors", errors},
      {"end_time", Now()}};
  if (options_.json_version == 3) QuoteBooleans(document);
  const std::string text =
      document.dump(2, ' ', false, Json::error_handler_t::replace);
  if (std::fseek(json_.get(), 0, SEEK_SET) != 0 ||
      ftruncate(fileno(json_.get()), 0) != 0 ||
      absl::FPrintF(json_.get(), "%s\n", text) < 0 ||
      std::fflush(json_.get()) != 0) {
    return absl::ErrnoToStatus(errno, "cannot write " + json_path_);
  }
  return absl::OkStatus();
}

void Report::PrintFooter() const {
  const char* const verdict = IsTooSlow() ? " FAILED" : " OK";
  absl::PrintF(
      "# Out of bounds values : %d %s\n"
      "# Avg bus bandwidth    : %g%s\n"
      "#\n"
      "#      bytes      elements     dtype      op    root   median      p99  "
      "   copy  of copy  back end/algorithm\n"
      "#                                                        (us)     (us)  "
      " (GB/s)\n",
      Wrong(), Wrong() == 0 ? "OK" : "FAILED", AverageBusBandwidth(),
      options_.expected_bandwidth ? verdict : "");
  for (const Row& row : rows_) {
    absl::PrintF("# %s  %s  %s  %s  %6.0f%%  %s/%s\n",
                 CaseColumns(row.call, 10), Fixed(row.median, 7),
                 Fixed(row.percentile_99, 7),
                 Fixed(Bandwidth(row.call, row.copy_time), 7),
                 100 * ShareOfCopy(row), backend_, row.algorithm);
  }
  absl::PrintF("#\n# Collective test concluded: %s\n", options_.program);
}

int64_t Report::Wrong() const {
  int64_t wrong = 0;
  for (const Row& row : rows_) wrong += row.wrong();
  return wrong;
}

double Report::AverageBusBandwidth() const {
  double mean = 0;
  for (const Row& row : rows_) {
    mean += (BusBandwidth(row.call, row.out_of_place) +
             BusBandwidth(row.call, row.in_place)) /
            static_cast<double>(2 * rows_.size());
  }
  return mean;
}

bool Report::IsTooSlow() const {
  return AverageBusBandwidth() < 0.9 * options_.expected_bandwidth.value_or(0);
}

}  // namespace pardev::perf
