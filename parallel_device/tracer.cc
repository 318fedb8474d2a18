#include "parallel_device/tracer.h"

#include <cerrno>
#include <chrono>
#include <cstddef>
#include <ios>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "collectives/call.h"
#include "collectives/rank_table.h"
#include "device_thread/errors.h"
#include "device_thread/notifier.h"
#include "nlohmann/json.hpp"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {
namespace {

constexpr size_t kBatchBytes = 64 << 10;
constexpr absl::string_view kEnding = "\n]}\n";

std::string Quoted(absl::string_view text) {
  return nlohmann::json(std::string(text))
      .dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string Microseconds(Clock::duration duration) {
  const auto nanoseconds = std::chrono::nanoseconds(duration).count();
  return absl::StrCat(nanoseconds / 1000, ".",
                      absl::Dec(nanoseconds % 1000, absl::kZeroPad3));
}

std::string Outcome(Clock::duration wait, const absl::Status& status) {
  std::string members = absl::StrCat(R"("wait_us":)", Microseconds(wait));
  if (!status.ok()) {
    absl::StrAppend(&members, R"(,"error":)", Quoted(status.ToString()));
  }
  return members;
}

}  // namespace

Tracer::Tracer(const std::string& path, size_t ranks)
    : path_(path), tracks_(ranks), file_(path, std::ios::binary) {}

absl::StatusOr<std::unique_ptr<Tracer>> Tracer::Create(
    const std::string& path, const std::vector<std::string>& names,
    int first_rank) {
  std::unique_ptr<Tracer> tracer(new Tracer(path, names.size()));
  if (!tracer->file_) {
    return absl::ErrnoToStatus(
        errno, absl::StrCat("cannot create the trace file ", path));
  }
  std::string start = R"({"traceEvents":[)";
  for (size_t rank = 0; rank < names.size(); ++rank) {
    absl::StrAppend(
        &start, rank == 0 ? "\n" : ",\n",
        R"({"ph":"M","name":"thread_name","pid":1,"tid":)", rank + 1,
        R"(,"args":{"name":)",
        Quoted(RankLabel(first_rank + static_cast<int>(rank), names[rank])),
        "}}");
  }
  tracer->Write(start);
  PARDEV_RETURN_IF_ERROR(tracer->Flush());
  return tracer;
}

Tracer::~Tracer() { Flush().IgnoreError(); }

// A replica's peers depend on it to return, so recording must not throw.
template <typename Record>
void Tracer::Guard(Record record) {
  const absl::Status status = CatchExceptions([&] {
    record();
    return absl::OkStatus();
  });
  if (status.ok()) return;
  const std::scoped_lock lock(file_mutex_);
  error_.Update(status);
}

void Tracer::OnOp(int rank, absl::string_view name, Clock::time_point launched,
                  Clock::time_point start, const absl::Status& status) {
  Guard([&] {
    Add(rank,
        {"op", name, start, Clock::now(), Outcome(start - launched, status)});
  });
}

void Tracer::OnCall(int rank, const Signature& signature,
                    Clock::time_point start, Clock::time_point met,
                    const absl::Status& status) {
  Guard([&] {
    Add(rank, {"collective", CallKindName(signature.kind), start, Clock::now(),
               absl::StrCat(Outcome(met - start, status), R"(,"call":)",
                            Quoted(signature.ToString()))});
    Add(rank, {"wait", "wait", start, met, ""});
  });
}

void Tracer::Add(int rank, const Span& span) {
  Track& track = tracks_[rank];
  const std::scoped_lock lock(track.mutex);
  absl::StrAppend(&track.events, ",\n", R"({"ph":"X","cat":")", span.category,
                  R"(","name":)", Quoted(span.name), R"(,"pid":1,"tid":)",
                  rank + 1, R"(,"ts":)", Microseconds(span.start - origin_),
                  R"(,"dur":)", Microseconds(span.end - span.start),
                  R"(,"args":{)", span.arguments, "}}");
  if (track.events.size() >= kBatchBytes) Write(track.events);
}

// Each batch overwrites the ending that the last one left.
void Tracer::Write(std::string& events) {
  const std::scoped_lock lock(file_mutex_);
  if (error_.ok()) {
    file_ << events << kEnding << std::flush;
    file_.seekp(-static_cast<std::streamoff>(kEnding.size()), std::ios::cur);
    if (!file_) {
      error_ = absl::ErrnoToStatus(
          errno != 0 ? errno : EIO,
          absl::StrCat("cannot write the trace file ", path_));
    }
  }
  events.clear();
}

absl::Status Tracer::Flush() {
  for (Track& track : tracks_) {
    const std::scoped_lock lock(track.mutex);
    if (!track.events.empty()) Write(track.events);
  }
  const std::scoped_lock lock(file_mutex_);
  return error_;
}

}  // namespace pardev::internal
