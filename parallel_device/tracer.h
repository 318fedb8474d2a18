#ifndef PARDEV_PARALLEL_DEVICE_TRACER_H_
#define PARDEV_PARALLEL_DEVICE_TRACER_H_

#include <cstddef>
#include <fstream>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "collectives/call.h"
#include "collectives/endpoint.h"
#include "device_thread/notifier.h"

namespace pardev::internal {

// Writes Chrome trace JSON, with one track per rank. Events go to the file in
// batches, so memory is bounded, and the file is valid JSON between batches.
// Thread-safe.
class Tracer final : public CallObserver {
 public:
  // Replaces the file. One name per local rank.
  static absl::StatusOr<std::unique_ptr<Tracer>> Create(
      const std::string& path, const std::vector<std::string>& names,
      int first_rank);

  // Flushes.
  ~Tracer() override;

  // An op that was launched at `launched`, began at `start` and ends now.
  void OnOp(int rank, absl::string_view name, Clock::time_point launched,
            Clock::time_point start, const absl::Status& status);

  void OnCall(int rank, const Signature& signature, Clock::time_point start,
              Clock::time_point met, const absl::Status& status) override;

  // Writes all events so far. Fails if any write has failed.
  absl::Status Flush();

 private:
  struct alignas(kCacheAlignment) Track {
    std::mutex mutex;
    std::string events;
  };

  struct Span {
    absl::string_view category;
    absl::string_view name;
    Clock::time_point start;
    Clock::time_point end;
    std::string arguments;  // The members of a JSON object.
  };

  Tracer(const std::string& path, size_t ranks);

  template <typename Record>
  void Guard(Record record);
  void Add(int rank, const Span& span);
  void Write(std::string& events);

  const std::string path_;
  const Clock::time_point origin_ = Clock::now();
  std::vector<Track> tracks_;
  std::mutex file_mutex_;  // Taken after a track's. Guards the next two.
  std::ofstream file_;
  absl::Status error_;
};

}  // namespace pardev::internal

#endif  // PARDEV_PARALLEL_DEVICE_TRACER_H_
