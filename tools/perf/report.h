#ifndef PARDEV_TOOLS_PERF_REPORT_H_
#define PARDEV_TOOLS_PERF_REPORT_H_

#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "tools/perf/meter.h"
#include "tools/perf/options.h"

namespace pardev::perf {

// Where a rank runs.
struct Place {
  int pid;
  std::string host;
  std::string device;
};

// Prints nccl-tests' table on stdout as the rows come, and its JSON at the end.
// Scripts count that table's columns from either end, so what pardev adds goes
// into a second one, of comment lines.
class Report {
 public:
  // Keeps a reference to `options`.
  explicit Report(const Options& options) : options_(options) {}

  // Fails if the JSON file cannot be made.
  absl::Status Begin(std::vector<Place> places, absl::string_view backend);
  void Add(const Row& row);
  // After `failure`, only writes the JSON, with the rows so far. Fails if the
  // bandwidth is too low, or if some output could not be written.
  absl::Status End(const absl::Status& failure);

 private:
  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  absl::Status OpenJson();
  absl::Status WriteJson(const absl::Status& failure);
  void PrintFooter() const;
  int64_t Wrong() const;
  double AverageBusBandwidth() const;
  bool IsTooSlow() const;

  const Options& options_;
  std::vector<Place> places_;
  std::string backend_;
  std::string start_time_;
  std::vector<Row> rows_;
  std::string json_path_;
  std::unique_ptr<std::FILE, Close> json_;
};

}  // namespace pardev::perf

#endif  // PARDEV_TOOLS_PERF_REPORT_H_
