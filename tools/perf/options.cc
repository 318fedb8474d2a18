#include "tools/perf/options.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/charconv.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "absl/time/time.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "tools/perf/collective.h"

namespace pardev::perf {
namespace {

template <typename T>
using Names = std::vector<std::pair<std::string, T>>;

const Names<Collective> kCollectives = {
    {"all_reduce", Collective::kAllReduce},
    {"reduce", Collective::kReduce},
    {"reduce_scatter", Collective::kReduceScatter},
    {"broadcast", Collective::kBroadcast},
    {"all_gather", Collective::kAllGather},
    {"gather", Collective::kGather},
    {"scatter", Collective::kScatter},
    {"alltoall", Collective::kAllToAll},
    {"all_to_all", Collective::kAllToAll},
    {"sendrecv", Collective::kSendReceive},
    {"send_receive", Collective::kSendReceive},
    {"barrier", Collective::kBarrier}};

const Names<DType> kTypes = {
    {"int8", DType::kInt8},      {"uint8", DType::kUint8},
    {"int32", DType::kInt32},    {"uint32", DType::kUint32},
    {"int64", DType::kInt64},    {"uint64", DType::kUint64},
    {"half", DType::kFloat16},   {"float", DType::kFloat32},
    {"double", DType::kFloat64}, {"bfloat16", DType::kBFloat16}};

const Names<Reduction> kOps = {{"sum", Reduction::kSum},
                               {"prod", Reduction::kProd},
                               {"max", Reduction::kMax},
                               {"min", Reduction::kMin},
                               {"avg", Reduction::kMean}};

const Names<BackendKind> kBackends = {
    {"shared_memory", BackendKind::kSharedMemory},
    {"cuda", BackendKind::kCuda},
    {"nccl", BackendKind::kNccl},
    {"mpi", BackendKind::kMpi}};

// The flags of nccl-tests that may only be 0, which turns them off.
constexpr const char* kUnsupported[] = {"-G,--cudagraph",
                                        "-C,--report_cputime",
                                        "-R,--local_register",
                                        "-S,--report_timestamps",
                                        "-I,--per_iter_timing",
                                        "-K,--per_iter_skip",
                                        "-M,--memory,--memory_report",
                                        "-U,--tuning",
                                        "-D,--device_implementation",
                                        "-V,--device_cta_count",
                                        "-x,--cta_policy",
                                        "-y,--stream_null",
                                        "-u,--unalign"};

template <typename T>
std::string List(const Names<T>& names) {
  std::string list;
  for (const auto& [name, value] : names) {
    absl::StrAppend(&list, list.empty() ? "" : ", ", name);
  }
  return list;
}

template <typename T>
std::string NameOf(const Names<T>& names, T value) {
  return std::ranges::find(names, value, &Names<T>::value_type::second)->first;
}

[[noreturn]] void Refuse(const std::string& flag, const std::string& text,
                         const std::string& why) {
  throw CLI::ValidationError(flag, absl::StrCat("\"", text, "\" ", why));
}

template <typename T>
T ParseName(const std::string& flag, const std::string& text,
            const Names<T>& names) {
  for (const auto& [name, value] : names) {
    if (name == text) return value;
  }
  Refuse(flag, text, absl::StrCat("is not supported; use ", List(names)));
}

template <typename T>
std::vector<T> ParseNameOrAll(const std::string& flag, const std::string& text,
                              const Names<T>& names) {
  if (text != "all") return {ParseName(flag, text, names)};
  std::vector<T> all;
  for (const auto& [name, value] : names) all.push_back(value);
  return all;
}

int ParseInteger(const std::string& flag, const std::string& text, int least,
                 int most = std::numeric_limits<int>::max()) {
  int value = 0;
  if (!absl::SimpleAtoi(text, &value) || value < least || value > most) {
    Refuse(flag, text,
           absl::StrCat("is not an integer from ", least, " to ", most));
  }
  return value;
}

// "8", "1.5k", "128MB": only the first letter after the number counts.
size_t ParseSize(const std::string& flag, const std::string& text) {
  double bytes = -1;
  const char* const end = text.data() + text.size();
  const absl::string_view suffix = absl::StripLeadingAsciiWhitespace(
      absl::from_chars(text.data(), end, bytes).ptr);
  if (!suffix.empty()) {
    const size_t unit =
        absl::string_view("KMG").find(absl::ascii_toupper(suffix[0]));
    bytes = unit == absl::string_view::npos ? -1 : bytes * (1024 << 10 * unit);
  }
  if (!(bytes >= 0 && bytes <= static_cast<double>(kMaxElements))) {
    Refuse(flag, text, "is not a size such as 8, 64K, 1.5M or 2G");
  }
  return static_cast<size_t>(bytes);
}

std::vector<std::string> ParseDevices(const std::string& flag,
                                      const std::string& text) {
  std::vector<std::string> devices;
  for (const absl::string_view name : absl::StrSplit(text, ',')) {
    devices.emplace_back(absl::StripAsciiWhitespace(name));
    if (devices.back().empty()) Refuse(flag, text, "has an empty name");
  }
  return devices;
}

// Declares flags whose values are parsed by the functions above.
class Flags {
 public:
  explicit Flags(CLI::App& app) : app_(app) {}

  template <typename T, typename Parse>
  CLI::Option* Add(const std::string& names, T& value, Parse parse,
                   const std::string& help) {
    return app_.add_option_function<std::string>(
        names,
        [names, &value, parse](const std::string& text) {
          value = parse(names, text);
        },
        help);
  }

  template <typename T>
  CLI::Option* AddInteger(const std::string& names, T& value, int least,
                          const std::string& help,
                          int most = std::numeric_limits<int>::max()) {
    const auto parse = [=](const std::string& flag, const std::string& text) {
      return static_cast<T>(ParseInteger(flag, text, least, most));
    };
    return Add(names, value, parse, help)
        ->type_name("N")
        ->default_str(absl::StrCat(static_cast<int>(value)));
  }

  template <typename T>
  void AddNames(const std::string& flags, std::vector<T>& values,
                const Names<T>& names, T fallback) {
    values = {fallback};
    const auto parse = [&](const std::string& flag, const std::string& text) {
      return ParseNameOrAll(flag, text, names);
    };
    Add(flags, values, parse, absl::StrCat(List(names), " or all"))
        ->default_str(NameOf(names, fallback));
  }

 private:
  CLI::App& app_;
};

void DeclareDevices(CLI::App& app, Options& options) {
  Flags flags(app);
  ParallelDeviceOptions& device = options.device_options;
  flags.Add("--devices", options.devices, ParseDevices,
            "This process's devices, such as cpu:0,cpu:1. Default: -t times -g "
            "GPUs, or as many CPUs on a machine without GPUs");
  flags.AddInteger("-t,--nthreads", options.threads, 1, "Threads per process",
                   kMaxDevices);
  flags.AddInteger("-g,--ngpus", options.gpus, 1, "Devices per thread",
                   kMaxDevices);
  flags.Add(
      "--backend", device.backend,
      [](const std::string& flag, const std::string& text) {
        return ParseName(flag, text, kBackends);
      },
      absl::StrCat(List(kBackends), ". Default: the best for the devices"));
  app.add_flag("--alone", options.alone,
               "Ignore the launcher, and run as one process");
  app.add_flag("--deterministic", device.deterministic,
               "Combine values in rank order");
  app.add_flag("--native_reductions", device.native_reductions,
               "Use the engine's own arithmetic everywhere");
  flags.Add(
      "-T,--timeout", device.timeout,
      [](const std::string& flag, const std::string& text) {
        const int seconds = ParseInteger(flag, text, 0);
        return seconds == 0 ? ParallelDeviceOptions().timeout
                            : absl::Seconds(seconds);
      },
      "Seconds that a call may wait; 0 for the library's default");
}

void DeclareCases(CLI::App& app, Options& options) {
  Flags flags(app);
  flags.Add("-b,--minbytes", options.min_bytes, ParseSize, "The first size")
      ->default_str("32M");
  flags.Add("-e,--maxbytes", options.max_bytes, ParseSize, "The largest size")
      ->default_str("32M");
  flags
      .Add("-i,--stepbytes", options.step_bytes, ParseSize, "Adds to the size")
      ->default_str("1M");
  flags.AddInteger("-f,--stepfactor", options.step_factor, 0,
                   "Multiplies the size instead, if above 1");
  flags.AddNames("-o,--op", options.reductions, kOps, Reduction::kSum);
  flags.AddNames("-d,--datatype", options.dtypes, kTypes, DType::kFloat32);
  const auto parse_root = [](const std::string& flag, const std::string& text) {
    return text == "all" || text == "-1"
               ? std::nullopt
               : std::optional(ParseInteger(flag, text, 0));
  };
  flags
      .Add("-r,--root", options.root, parse_root,
           "A rank, or all or -1 for each")
      ->default_str("0");
}

void DeclareMethod(CLI::App& app, Options& options) {
  Flags flags(app);
  flags.AddInteger("-n,--iters", options.iterations, 1, "Timed iterations");
  flags.AddInteger("-w,--warmup_iters", options.warmups, 0, "Untimed ones");
  flags.AddInteger("-m,--agg_iters", options.aggregated, 1,
                   "Calls in each iteration");
  flags.AddInteger("-c,--check", options.checks, 0, "Checked calls");
  flags.AddInteger("-N,--run_cycles", options.cycles, 1, "Repeats the table");
  flags.AddInteger("-a,--average", options.average, 0,
                   "Over the ranks: 0 rank 0, 1 mean, 2 min, 3 max", 3);
  flags.AddInteger("-z,--blocking", options.blocking, 0,
                   "0 wait at the end, 1 wait and barrier after each call, 2 "
                   "wait after each call, 3 wait and untimed barrier after "
                   "each iteration",
                   3);
  app.add_option("-J,--output_file", options.json_file,
                 "Also write JSON here; a number is added if the file exists");
  const auto parse_version = [](const std::string& flag,
                                const std::string& text) {
    return ParseName<int>(flag, text, {{"1", 1}, {"3", 3}});
  };
  flags
      .Add("--json_version", options.json_version, parse_version,
           "1, or 3 for booleans as strings, as nccl-tests writes them")
      ->default_str("1")
      ->envname("PARDEV_PERF_JSON_VERSION");
  // Ranks always start in parallel.
  app.add_option("-p,--parallel_init")->group("");
  for (const char* names : kUnsupported) {
    const auto refuse = [names](const std::string& text) {
      if (text != "0") Refuse(names, text, "cannot be honoured; leave it out");
    };
    app.add_option_function<std::string>(names, refuse)->group("");
  }
}

absl::Status Reconcile(const CLI::App& app, Options& options) {
  const int count = options.threads * options.gpus;
  if (!options.devices.empty()) {
    if (app.count("-t") + app.count("-g") == 0) {
      options.threads = static_cast<int>(options.devices.size());
    } else if (std::cmp_not_equal(count, options.devices.size())) {
      return absl::InvalidArgumentError(
          absl::StrCat("-t and -g ask for ", count, " devices, but --devices ",
                       "names ", options.devices.size()));
    }
  }
  if (options.collective == Collective::kBarrier) {
    options.min_bytes = options.max_bytes = 0;
  }
  if (options.min_bytes > options.max_bytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("-b,--minbytes is ", options.min_bytes,
                     ", above -e,--maxbytes, which is ", options.max_bytes));
  }
  if (options.min_bytes < options.max_bytes && options.step_factor <= 1 &&
      options.step_bytes == 0) {
    return absl::InvalidArgumentError("-i,--stepbytes must be above 0");
  }
  return absl::OkStatus();
}

absl::Status ReadEnvironment(Options& options) {
  for (const char* name : {"NCCL_TESTS_SPLIT", "NCCL_TESTS_SPLIT_MASK"}) {
    const char* const text = std::getenv(name);
    uint64_t mask = 0;
    if (text == nullptr || *text == '\0' ||
        (absl::SimpleHexAtoi(text, &mask) && mask == 0)) {
      continue;
    }
    return absl::InvalidArgumentError(absl::StrCat(
        name, " cannot be honoured; unset it, and start a job for each group"));
  }
  const char* const text = std::getenv("NCCL_TESTS_MIN_BW");
  if (text == nullptr || *text == '\0' ||
      absl::SimpleAtod(text, &options.expected_bandwidth.emplace())) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "NCCL_TESTS_MIN_BW is \"", text, "\", not a number of GB/s"));
}

}  // namespace

absl::StatusOr<std::optional<Options>> ParseOptions(int argc,
                                                    const char* const* argv) {
  Options options;
  options.arguments.assign(argv, argv + argc);
  const std::string called = std::filesystem::path(argv[0]).filename();
  CLI::App app("Times and checks a collective, as nccl-tests does.", called);
  app.option_defaults()->take_last();

  std::string collective(absl::StripSuffix(called, "_perf"));
  if (std::ranges::count(kCollectives, collective,
                         &Names<Collective>::value_type::first) == 0) {
    app.add_option("COLLECTIVE", collective, List(kCollectives))->required();
  }
  DeclareDevices(app, options);
  DeclareCases(app, options);
  DeclareMethod(app, options);
  try {
    app.parse(argc, argv);
    options.collective = ParseName("COLLECTIVE", collective, kCollectives);
  } catch (const CLI::CallForHelp&) {
    std::cout << app.help();
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    return absl::InvalidArgumentError(
        absl::StrCat(error.what(), "; see --help"));
  }
  options.program = NameOf(kCollectives, options.collective) + "_perf";
  PARDEV_RETURN_IF_ERROR(Reconcile(app, options));
  PARDEV_RETURN_IF_ERROR(ReadEnvironment(options));
  return options;
}

std::string TypeName(DType dtype) { return NameOf(kTypes, dtype); }

std::string OpName(const Case& of) {
  if (of.reduction) return NameOf(kOps, *of.reduction);
  return of.collective == Collective::kSendReceive ? "sum" : "none";
}

}  // namespace pardev::perf
