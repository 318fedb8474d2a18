#ifndef PARDEV_PYTHON_SRC_CORE_REQUEST_H_
#define PARDEV_PYTHON_SRC_CORE_REQUEST_H_

#include <nanobind/nanobind.h>

#include <memory>
#include <mutex>
#include <optional>
#include <variant>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "pardev/collectives/request.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/parallel_device/tensor_request.h"
#include "python/src/core/arguments.h"

namespace pardev::python {

// What a replica's call returns to Python.
struct Reply {
  // Needs the GIL.
  nanobind::object For(Tensors results) const;

  nanobind::object out;      // If set, that is all.
  nanobind::object rebuild;  // Makes a list's results a list or a dict.
};

// pardev.Request: a call of a replica that has been started. The replica keeps
// it until it has finished. Every call needs the GIL, and any thread may make
// one.
class PyRequest {
 public:
  using Started = std::variant<TensorRequest, Request>;

  // `memory` is kept until the call has finished. A result goes to `late_out`
  // then, if that is set.
  PyRequest(Replica& replica, Started started, Reply reply,
            std::shared_ptr<const void> memory = nullptr,
            std::optional<ForeignArray> late_out = std::nullopt);

  nanobind::object Wait(std::optional<double> timeout);
  bool IsDone();
  void Cancel() const;
  std::optional<int> source() const { return source_; }

  // Blocks until the call has finished, and fails the execution if it failed.
  // Afterwards this needs no replica.
  void Finish();
  bool finished() const { return started_ == nullptr; }

  void MarkAsReceive() { receives_ = true; }

 private:
  bool WaitFor(absl::Duration duration) const;
  absl::StatusOr<Tensors> Conclude(Started& started) const;

  Replica& replica_;
  std::shared_ptr<const void> memory_;
  std::optional<ForeignArray> late_out_;
  std::shared_ptr<Started> started_;  // A waiter holds it too.
  Reply reply_;
  bool receives_ = false;
  std::once_flag concluded_;
  absl::StatusOr<Tensors> outcome_;
  std::optional<int> source_;
  nanobind::object result_;
};

void DefineRequest(nanobind::module_& module);

}  // namespace pardev::python

#endif  // PARDEV_PYTHON_SRC_CORE_REQUEST_H_
