#ifndef PARDEV_PARALLEL_DEVICE_EXECUTION_H_
#define PARDEV_PARALLEL_DEVICE_EXECUTION_H_

#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {
namespace internal {
class ExecutionState;
class Task;
}  // namespace internal

// Work that has been started on a parallel device. Owns its inputs, its results
// and its first error. Move-only. Cancel, Canceller and WaitFor may be called
// from several threads at once, but not during Join, a move or destruction.
class [[nodiscard]] Execution {
 public:
  Execution(Execution&& other) noexcept;
  // Cancels and joins what this held, as the destructor does.
  Execution& operator=(Execution&& other) noexcept;

  // Cancels and joins, unless Join has been called.
  ~Execution();

  // Blocks until every replica has returned, and gives one parallel tensor per
  // output, or the first error with its device's name. CANCELLED never hides
  // another error. A second Join is FAILED_PRECONDITION. Of an op, it may do
  // the first replica's work, as Execute does.
  absl::StatusOr<Tensors> Join();

  // Blocks for at most `duration`. True if Join would not block.
  bool WaitFor(absl::Duration duration) const;

  // Makes the execution fail with CANCELLED, unless it has finished: replicas
  // that have not begun are skipped, and the rest are asked to stop. Other
  // executions are unaffected. Does not block.
  void Cancel() const;

  // Returns a function that does what Cancel does. It may be called from any
  // thread at any time: during Join, or after everything else is gone.
  std::function<void()> Canceller() const;

 private:
  friend class ParallelDevice;

  explicit Execution(absl::Status refusal);
  Execution(std::unique_ptr<internal::Task> task,
            std::shared_ptr<internal::ExecutionState> state);

  std::unique_ptr<internal::Task> task_;
  std::shared_ptr<internal::ExecutionState> state_;
  absl::Status refusal_;  // What Join returns when there is no launch.
};

}  // namespace pardev

#endif  // PARDEV_PARALLEL_DEVICE_EXECUTION_H_
