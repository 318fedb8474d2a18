// A parallel device and its executions, with waits that release the GIL and
// notice Ctrl-C. Every call needs the GIL, which also guards the state.

#ifndef PARDEV_PYTHON_SRC_CORE_SESSION_H_
#define PARDEV_PYTHON_SRC_CORE_SESSION_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "device_thread/fork_guard.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/parallel_device/execution.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::python {

class Session;

// An execution that has been started.
class Pending {
 public:
  // Cancels, and never waits: work that goes on is cleaned up by a later call.
  struct Abandon {
    void operator()(Pending* pending) const;
  };
  using Handle = std::unique_ptr<Pending, Abandon>;

  const std::shared_ptr<Session>& session() const { return session_; }

  void Cancel() const { execution_.Cancel(); }
  bool IsFinished() const;

  // Blocks until finished, or else returns false once `give_up` is true.
  // Throws what a signal's handler raises, as Join does.
  bool Await(absl::FunctionRef<bool()> give_up) const;

  // Blocks until finished.
  absl::StatusOr<Tensors> Join();

 private:
  friend class Session;

  Pending(std::shared_ptr<Session> session, Execution execution,
          uint64_t number);
  ~Pending();

  static void DeleteAbandoned();

  std::shared_ptr<Session> session_;
  Execution execution_;
  uint64_t number_;
};

// Owns the device. Its threads need the GIL to end, so whatever keeps the
// device alive must keep this alive too.
class Session : public std::enable_shared_from_this<Session> {
 public:
  using Starter = std::function<Execution(ParallelDevice&, const CallOptions&)>;

  static std::shared_ptr<Session> Create(
      std::shared_ptr<Context> context,
      const std::vector<std::string>& components,
      const ParallelDeviceOptions& options);

  Session(std::shared_ptr<Context> context,
          std::shared_ptr<ParallelDevice> device);
  ~Session();

  ParallelDevice& device() const { return *device_; }
  bool spans_processes() const {
    return device_->global_size() != device_->size();
  }

  bool forked() const { return fork_guard_.forked(); }

  // Marks the calling thread as one of this device's own.
  void MarkOwnThread() const;

  // FAILED_PRECONDITION on such a thread, and in the child of a fork().
  void CheckCaller() const;

  // Whether a blocking call would begin at once, and wait for nothing outside
  // this process. Such a call is faster than Start, but cannot be interrupted.
  bool IsIdle();

  // Makes such a call, without the GIL, straight after IsIdle has said yes.
  absl::StatusOr<Tensors> CallWhileIdle(
      absl::FunctionRef<absl::StatusOr<Tensors>()> call);

  // Calls `start` without the GIL, on any thread.
  Pending::Handle Start(std::optional<absl::Duration> timeout, Starter start);

  void Synchronize();

  // Frees the memory that the CPU components keep for reuse.
  void EmptyCache() const;

  // Cancels all work. If that ends it within a second, synchronizes.
  void Close();

  // Does not block.
  void CancelAll();
  // How often that has been called.
  uint64_t cancellations() const { return cancellations_; }

 private:
  friend class Pending;

  bool OwnsThisThread() const;
  void ForgetFinished();

  const internal::ForkGuard fork_guard_;
  std::shared_ptr<Context> context_;
  std::shared_ptr<ParallelDevice> device_;
  std::atomic<int> idle_calls_ = 0;
  uint64_t started_ = 0;
  uint64_t cancellations_ = 0;
  // The executions that may be unfinished, by number. Null while one starts.
  std::map<uint64_t, const Pending*> pending_;
};

}  // namespace pardev::python

#endif  // PARDEV_PYTHON_SRC_CORE_SESSION_H_
