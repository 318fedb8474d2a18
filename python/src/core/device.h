#ifndef PARDEV_PYTHON_SRC_CORE_DEVICE_H_
#define PARDEV_PYTHON_SRC_CORE_DEVICE_H_

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/tensor.h"
#include "python/src/core/arguments.h"
#include "python/src/core/collective.h"
#include "python/src/core/session.h"

namespace pardev::python {

// In seconds. Unset means the device's own.
using Timeout = std::optional<double>;

// pardev.Execution.
class PyExecution {
 public:
  explicit PyExecution(Pending::Handle pending)
      : pending_(std::move(pending)) {}

  nanobind::list Join();
  void Cancel() const;
  bool IsDone() const;

 private:
  Pending::Handle pending_;  // Null once joined.
  bool joining_ = false;
};

// The calls of pardev.ParallelDevice.
class PyDevice {
 public:
  explicit PyDevice(std::shared_ptr<Session> session)
      : session_(std::move(session)) {}

  Session& session() const { return *session_; }
  ParallelDevice& device() const { return session_->device(); }

  nanobind::object Pack(nanobind::handle values) const;
  nanobind::list Unpack(nanobind::handle value) const;

  nanobind::list Execute(std::string_view op, nanobind::handle inputs,
                         Timeout timeout,
                         const nanobind::kwargs& attributes) const;
  PyExecution StartExecute(std::string_view op, nanobind::handle inputs,
                           Timeout timeout,
                           const nanobind::kwargs& attributes) const;

  // `op` names the reduction, if there is one. kSendReceive is one transfer,
  // from `source` to `to`. `send_rows` has a list per component, or is None.
  nanobind::object Collect(Collective call, nanobind::handle input,
                           nanobind::handle out, Timeout timeout,
                           std::string_view op = "sum",
                           nanobind::handle send_rows = nanobind::none()) const;
  void Barrier(Timeout timeout) const;

 private:
  template <typename Read>
  auto ReadOrFailEverywhere(Read read) const;
  template <typename Body>
  Tensors RunOnReplicas(Body body, bool brief, bool fills_out,
                        Timeout timeout) const;

  Tensors Mirror(const Operands& operands) const;
  std::pair<Op, Tensors> ReadOp(std::string_view op, nanobind::handle inputs,
                                const nanobind::kwargs& attributes) const;
  Pending::Handle StartOp(Op op, Tensors inputs, Timeout timeout) const;

  std::shared_ptr<Session> session_;
};

// pardev.ParallelDevice. Each call holds the session for itself, since another
// thread may close the device meanwhile.
class DeviceHandle {
 public:
  explicit DeviceHandle(std::shared_ptr<Session> session)
      : session_(std::move(session)) {}

  // Raises FAILED_PRECONDITION once closed.
  PyDevice Open() const;

  void Close();
  bool closed() const { return session_ == nullptr; }

 private:
  std::shared_ptr<Session> session_;
};

}  // namespace pardev::python

#endif  // PARDEV_PYTHON_SRC_CORE_DEVICE_H_
