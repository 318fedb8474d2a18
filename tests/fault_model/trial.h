#ifndef PARDEV_TESTS_FAULT_MODEL_TRIAL_H_
#define PARDEV_TESTS_FAULT_MODEL_TRIAL_H_

#include <atomic>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pardev/parallel_device/parallel_device.h"
#include "tests/fault_model/program.h"

namespace pardev::fault_model {

// One run of a program, checked against its reference. The first violation is
// printed and ends the process.
class Trial {
 public:
  // `inner` has two replicas, and serves StepKind::kInnerLaunch.
  Trial(ParallelDevice& device, ParallelDevice& inner, Program program,
        std::string label);

  // The three ways to run it. In the last, any fault becomes a failed op.
  void Run();
  void Start();
  void RunOpByOp();

  // After Start. Drop destroys the execution without joining it.
  void Cancel();
  void Join();
  void Drop();

  // Says that a CancelAll may have reached it.
  void AllowCancellation() { may_be_cancelled_ = true; }

  // Once finished: whether it failed, as its fault or a cancellation required.
  bool failed() const { return failed_; }
  bool cancelled() const { return cancelled_; }
  bool stopped_process() const { return stopped_process_; }
  FaultKind fault() const { return program_.fault; }

 private:
  CallOptions Options() const;
  absl::StatusOr<Tensors> RunReplica(Replica& replica);
  absl::StatusOr<Tensor> RunStep(Replica& replica, const Step& step,
                                 const Tensor& x);
  absl::StatusOr<Tensor> RunStepOnDevice(const Step& step, const Tensor& x);
  absl::Status Strike(Replica& replica);
  absl::Status Record(absl::Status status);

  void CheckOutcome(const absl::StatusOr<Tensors>& result);
  void CheckCause(const absl::Status& status) const;
  void CheckAllOrNone() const;
  void CheckValues(const Tensor& tensor, const State& expected) const;
  void Require(bool condition, const std::string& what,
               const absl::Status& status = absl::OkStatus()) const;

  ParallelDevice& device_;
  ParallelDevice& inner_;
  Program program_;
  const std::string label_;
  Tensor input_;
  std::stop_source stop_;
  bool may_be_cancelled_ = false;
  bool failed_ = false;
  bool cancelled_ = false;
  bool stopped_process_ = false;
  // Whether any replica has met an error other than CANCELLED.
  std::atomic<bool> saw_real_error_ = false;
  std::vector<std::atomic<int>> successes_;  // Of each step.
  std::optional<Execution> execution_;
};

}  // namespace pardev::fault_model

#endif  // PARDEV_TESTS_FAULT_MODEL_TRIAL_H_
