#ifndef PARDEV_PYTHON_SRC_CORE_REPLICA_H_
#define PARDEV_PYTHON_SRC_CORE_REPLICA_H_

#include <nanobind/nanobind.h>

#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "python/src/core/arguments.h"
#include "python/src/core/collective.h"
#include "python/src/core/layout.h"
#include "python/src/core/overlap.h"

namespace pardev::python {

// pardev.Replica, which Python code may keep after the replica is gone. Every
// call needs the GIL. A collective that raises, for whatever reason, fails the
// execution, so that the replica's next call cannot pair with its peers' last.
class PyReplica {
 public:
  // The replicas of one run share `overlaps` and `layouts`.
  PyReplica(Replica& replica, const ParallelDevice& device,
            OverlapCheck& overlaps, LayoutAgreement& layouts);

  // Refuses all later calls. Blocks if another thread is still in one.
  void Close();

  int rank() const { return rank_; }
  int local_rank() const { return local_rank_; }
  int size() const { return size_; }
  const Device& device() const { return *device_; }
  bool stop_requested() const;

  nanobind::object Local(nanobind::handle value);
  nanobind::list Execute(std::string_view op, nanobind::handle inputs,
                         const nanobind::kwargs& attributes);

  // `op` names the reduction, if there is one.
  nanobind::object Collect(Collective call, nanobind::handle input,
                           nanobind::handle out, std::string_view op = "sum");
  nanobind::object Receive(int source, nanobind::handle shape,
                           nanobind::handle dtype, nanobind::handle out);
  void Send(nanobind::handle input, int to);
  void Barrier();

 private:
  template <typename Body>
  auto Use(Body body);
  template <typename Body>
  auto UseForCollective(Body body);

  absl::StatusOr<Tensor> Place(const Operand& operand) const;
  Region RegionOf(const Operand& input) const;
  ForeignArray DestinationFor(nanobind::handle out) const;

  // These four are null once closed.
  Replica* replica_;
  const ParallelDevice* parallel_;
  OverlapCheck* overlaps_;
  LayoutAgreement* layouts_;
  std::shared_ptr<Device> device_;
  int rank_;
  int local_rank_;
  int size_;
  bool in_use_ = false;
};

void DefineReplica(nanobind::module_& module);

}  // namespace pardev::python

#endif  // PARDEV_PYTHON_SRC_CORE_REPLICA_H_
