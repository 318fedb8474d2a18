#include "io/transfer.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <initializer_list>
#include <mutex>
#include <optional>
#include <random>
#include <stop_token>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "device_thread/errors.h"
#include "device_thread/first_error.h"
#include "io/buffers.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/io/file_system.h"

namespace pardev {

absl::Status IoOptions::Check() const {
  if (stop.stop_requested()) return absl::CancelledError("cancelled");
  if (absl::Now() < deadline) return absl::OkStatus();
  return absl::DeadlineExceededError("not done by its deadline");
}

namespace internal {
namespace {

constexpr absl::Duration kFirstPause = absl::Milliseconds(50);
constexpr absl::Duration kLongestPause = absl::Seconds(10);

void Pause(absl::Duration duration, const IoOptions& io) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(
      lock, io.stop,
      absl::ToChronoNanoseconds(std::min(duration, io.deadline - absl::Now())),
      [] { return false; });
}

}  // namespace

std::string FirstVariable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = secure_getenv(name);
    std::string text(absl::StripAsciiWhitespace(value != nullptr ? value : ""));
    if (!text.empty()) return text;
  }
  return "";
}

absl::StatusOr<TransferSettings> TransferSettings::FromEnvironment() {
  TransferSettings settings;
  for (const auto& [name, value] :
       {std::pair("PARDEV_IO_CONNECTIONS", &settings.connections),
        std::pair("PARDEV_IO_ATTEMPTS", &settings.attempts),
        std::pair("PARDEV_IO_STALL_MS", &settings.stall_ms)}) {
    const std::string text = FirstVariable({name});
    if (!text.empty() && (!absl::SimpleAtoi(text, value) || *value < 1)) {
      return absl::InvalidArgumentError(absl::StrCat(
          name, " is \"", text, "\", which is not a positive integer"));
    }
  }
  return settings;
}

absl::Status ParallelFor(
    size_t count, int threads, const IoOptions& io,
    absl::FunctionRef<absl::Status(size_t, const IoOptions&)> work) {
  std::stop_source stop;
  const std::stop_callback forward(io.stop, [&] { stop.request_stop(); });
  const IoOptions own = {io.deadline, stop.get_token()};
  std::atomic<size_t> next = 0;
  FirstError error;
  const auto serve = [&] {
    for (size_t i = next++; i < count && !error.failed(); i = next++) {
      absl::Status status = own.Check();
      if (status.ok()) status = CatchExceptions([&] { return work(i, own); });
      if (!error.Record(status).ok()) stop.request_stop();
    }
  };
  std::vector<std::jthread> helpers;
  try {
    while (helpers.size() + 1 < std::min<size_t>(count, threads)) {
      helpers.emplace_back([&] {
        pthread_setname_np(pthread_self(), "pardev:io");
        serve();
      });
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // Fewer threads will do.
  }
  serve();
  helpers.clear();
  return error.status();
}

absl::Status Retry(int attempts, const IoOptions& io,
                   absl::FunctionRef<absl::Status()> attempt) {
  absl::Duration pause = kFirstPause;
  for (int made = 1;; ++made) {
    absl::Status status = attempt();
    if (!absl::IsUnavailable(status)) return status;
    if (made >= attempts) {
      return absl::UnavailableError(absl::StrCat(status.message(), " (attempt ",
                                                 made, " of ", made, ")"));
    }
    // At random, lest all the processes of a job come back at once.
    std::random_device random;
    Pause(pause * std::uniform_real_distribution(0.5, 1.0)(random), io);
    pause = std::min(2 * pause, kLongestPause);
    if (const absl::Status late = io.Check(); !late.ok()) {
      return {late.code(),
              absl::StrCat(late.message(), ", after: ", status.message())};
    }
  }
}

absl::Status StaleWriteError(const std::string& expected) {
  return absl::AbortedError(absl::StrCat(
      "not written, since something else has ",
      expected.empty() ? "created" : "replaced or removed",
      " it after this program last saw it; is another job running?"));
}

absl::Status CheckVersion(const std::optional<std::string>& expected,
                          const std::string& present) {
  return !expected || *expected == present ? absl::OkStatus()
                                           : StaleWriteError(*expected);
}

absl::Status ChangedWhileReadError() {
  return absl::AbortedError("it changed while it was being read; try again");
}

absl::Status CheckRange(const FileInfo& info, uint64_t offset,
                        ReadBuffers buffers) {
  const uint64_t count = TotalSize(buffers);
  if (offset <= info.size && count <= info.size - offset) {
    return absl::OkStatus();
  }
  return absl::OutOfRangeError(absl::StrCat(
      "cannot read ", count, " bytes from ", offset, ": it has ", info.size));
}

}  // namespace internal
}  // namespace pardev
