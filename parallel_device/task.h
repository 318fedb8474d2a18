// The work of one execution, and its results.

#ifndef PARDEV_PARALLEL_DEVICE_TASK_H_
#define PARDEV_PARALLEL_DEVICE_TASK_H_

#include <memory>
#include <optional>
#include <stop_token>
#include <utility>

#include "absl/container/fixed_array.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {

class ParallelDevice;

namespace internal {

class ExecutionState;

// Holds all that belongs to the user. Whoever joins the execution destroys it,
// so no device thread ever runs the destructor of a closure or of the device.
class Task {
 public:
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  virtual ~Task() = default;

  // What errors and traces call it.
  virtual absl::string_view name() const = 0;

  // Whether it is a single op. A started closure keeps to the replicas'
  // threads.
  virtual bool is_op() const { return false; }

  ParallelDevice& device() const { return *device_; }

  // Whether it leaves out the device's other processes. See local_op.h.
  bool is_local() const { return is_local_; }
  void set_local(bool is_local) { is_local_ = is_local; }

  // Does one replica's part, on that replica's thread. May throw.
  absl::Status RunReplica(Replica& replica);

  // Cancels `state` when the caller's token, or that of the execution in which
  // the caller runs, asks to stop.
  void CancelOn(const std::stop_token& caller, const std::stop_token& parent,
                const std::shared_ptr<ExecutionState>& state);

  // Once every replica has succeeded. Fails unless their results fit together.
  absl::Status PackResults();
  // Packs them, unless that has been done.
  absl::StatusOr<Tensors> TakeResults();

 protected:
  explicit Task(std::shared_ptr<ParallelDevice> device);

 private:
  struct Canceller {
    void operator()() const;

    std::shared_ptr<ExecutionState> state;
  };

  struct alignas(64) Results {
    Tensors tensors;
  };

  virtual absl::StatusOr<Tensors> Run(Replica& replica) = 0;

  std::shared_ptr<ParallelDevice> device_;
  bool is_local_ = false;
  std::optional<std::stop_callback<Canceller>> on_caller_stop_;
  std::optional<std::stop_callback<Canceller>> on_parent_stop_;
  absl::FixedArray<Results, 8> results_;
  Tensors packed_;
};

// A task that calls `body`. `name` must outlive it.
template <typename Body>
class BodyTask final : public Task {
 public:
  BodyTask(std::shared_ptr<ParallelDevice> device, absl::string_view name,
           Body body)
      : Task(std::move(device)), name_(name), body_(std::move(body)) {}

  absl::string_view name() const override { return name_; }

 private:
  absl::StatusOr<Tensors> Run(Replica& replica) override {
    return body_(replica);
  }

  absl::string_view name_;
  Body body_;
};

}  // namespace internal
}  // namespace pardev

#endif  // PARDEV_PARALLEL_DEVICE_TASK_H_
