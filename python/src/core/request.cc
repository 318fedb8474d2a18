#include "python/src/core/request.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <variant>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "device_thread/errors.h"
#include "pardev/device_thread/status_macros.h"
#include "python/src/core/arguments.h"
#include "python/src/core/documented_class.h"
#include "python/src/core/errors.h"
#include "python/src/core/interpreter.h"
#include "python/src/core/tensor.h"

namespace pardev::python {

nb::object Reply::For(Tensors results) const {
  if (out.is_valid()) return out;
  if (rebuild.is_valid())
    return Call(rebuild, {ToPython(std::move(results)).ptr()});
  return results.empty() ? nb::none() : ToPython(std::move(results[0]));
}

PyRequest::PyRequest(Replica& replica, Started started, Reply reply,
                     std::shared_ptr<const void> memory,
                     std::optional<ForeignArray> late_out)
    : replica_(replica),
      memory_(std::move(memory)),
      late_out_(std::move(late_out)),
      started_(std::make_shared<Started>(std::move(started))),
      reply_(std::move(reply)) {}

bool PyRequest::WaitFor(absl::Duration duration) const {
  const std::shared_ptr<const Started> started = started_;
  return started == nullptr || WithoutGil([&] {
           return std::visit(
               [&](const auto& one) { return one.WaitFor(duration); },
               *started);
         });
}

absl::StatusOr<Tensors> PyRequest::Conclude(Started& started) const {
  if (const auto* const raw = std::get_if<Request>(&started)) {
    PARDEV_RETURN_IF_ERROR(raw->Wait());
    return Tensors();
  }
  PARDEV_ASSIGN_OR_RETURN(Tensors results,
                          std::get<TensorRequest>(started).Wait());
  if (!late_out_) return results;
  PARDEV_RETURN_IF_ERROR(late_out_->Assign(results[0]));
  return Tensors();
}

void PyRequest::Finish() {
  const std::shared_ptr<Started> started = started_;
  if (started == nullptr) return;
  WithoutGil([&] {
    std::call_once(concluded_, [&] {
      outcome_ = internal::CatchExceptions([&] { return Conclude(*started); });
      if (!outcome_.ok()) replica_.Fail(outcome_.status());
    });
  });
  if (receives_ && outcome_.ok()) {
    source_ =
        std::visit([](const auto& one) { return one.source(); }, *started);
  }
  started_ = nullptr;
  // Letting go of an array may run Python code, and so another Finish.
  const auto memory = std::move(memory_);
  const auto late_out = std::exchange(late_out_, std::nullopt);
}

nb::object PyRequest::Wait(std::optional<double> timeout) {
  const std::optional<absl::Duration> limit = ReadTimeout(timeout);
  if (limit && !WaitFor(std::max(*limit, absl::ZeroDuration()))) {
    PyErr_SetString(PyExc_TimeoutError,
                    "the call has not finished, and goes on");
    throw nb::python_error();
  }
  Finish();
  if (!result_.is_valid()) result_ = reply_.For(ValueOrRaise(outcome_));
  return result_;
}

bool PyRequest::IsDone() {
  if (!WaitFor(absl::ZeroDuration())) return false;
  Finish();
  return true;
}

void PyRequest::Cancel() const {
  const std::shared_ptr<const Started> started = started_;
  if (started == nullptr) return;
  WithoutGil(
      [&] { std::visit([](const auto& one) { one.Cancel(); }, *started); });
}

void DefineRequest(nb::module_& module) {
  DocumentedClass<PyRequest>(module, "Request", nb::is_final())
      .Method("wait", &PyRequest::Wait, nb::arg("timeout") = nb::none())
      .Method("done", &PyRequest::IsDone)
      .Method("cancel", &PyRequest::Cancel)
      .Property("source", &PyRequest::source);
}

}  // namespace pardev::python
