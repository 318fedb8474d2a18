#ifndef PARDEV_PYTHON_SRC_CORE_REPLICA_H_
#define PARDEV_PYTHON_SRC_CORE_REPLICA_H_

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "python/src/core/arguments.h"
#include "python/src/core/collective.h"
#include "python/src/core/layout.h"
#include "python/src/core/overlap.h"
#include "python/src/core/request.h"

namespace pardev::python {

// pardev.Replica, which Python code may keep after the replica is gone. Every
// call needs the GIL. A collective that raises, for whatever reason, fails the
// execution, so that the replica's next call cannot pair with its peers' last.
class PyReplica {
 public:
  // Whether a call returns its result, or a pardev.Request.
  enum class Mode : uint8_t { kBlock, kStart };

  // The replicas of one run share `overlaps` and `layouts`.
  PyReplica(Replica& replica, const ParallelDevice& device,
            OverlapCheck& overlaps, LayoutAgreement& layouts);

  // Once the function has ended with `status`: refuses all later calls, those
  // of its groups too. Blocks until calls that are under way have ended.
  void Close(const absl::Status& status);

  int rank() const { return rank_; }
  int local_rank() const { return local_rank_; }
  int size() const { return size_; }
  const Device& device() const { return *device_; }
  bool stop_requested() const;

  nanobind::object Local(nanobind::handle value);
  nanobind::list Execute(std::string_view op, nanobind::handle inputs,
                         const nanobind::kwargs& attributes);

  // Returns another of these, or None.
  nanobind::object Split(std::optional<int> color, int key);

  // `op` names the reduction, if there is one. `send_rows` makes a kAllToAll
  // uneven.
  nanobind::object Collect(Mode mode, Collective call, nanobind::handle input,
                           nanobind::handle out, std::string_view op = "sum",
                           nanobind::handle send_rows = nanobind::none());
  // For a list or a dict of arrays.
  nanobind::object CollectMany(Mode mode, Collective call,
                               nanobind::handle inputs, nanobind::handle out,
                               std::string_view op = "sum");
  // `call` is kBroadcast, kGather or kAllGather.
  nanobind::object CollectObjects(const Collective& call,
                                  nanobind::handle value);
  nanobind::object Barrier(Mode mode);

  nanobind::object Receive(int source, nanobind::handle shape,
                           nanobind::handle dtype, nanobind::handle out);
  void Send(nanobind::handle input, int to);
  nanobind::object StartReceive(std::optional<int> source,
                                nanobind::handle shape, nanobind::handle dtype,
                                int tag, nanobind::handle out);
  nanobind::object StartSend(nanobind::handle input, int to, int tag);

 private:
  // What a replica shares with its groups.
  struct Scope {
    bool open = true;
    bool in_use = false;
    // Each a pardev.Request. Some have finished.
    std::vector<nanobind::object> requests;
    size_t prune_at = 0;
  };

  template <typename Body>
  auto Use(Body body);
  template <typename Body>
  auto UseForCollective(Body body);

  absl::StatusOr<Tensor> Place(const Operand& operand) const;
  Region RegionOf(const Operand& input) const;
  ForeignArray DestinationFor(nanobind::handle out) const;
  void ReadArrays(nanobind::handle input, nanobind::handle out,
                  Operand& operand,
                  std::optional<ForeignArray>& destination) const;
  TensorSpec ReadReceived(nanobind::handle shape, nanobind::handle dtype,
                          nanobind::handle out,
                          std::optional<ForeignArray>& destination) const;

  nanobind::object CollectOne(const Collective& call, nanobind::handle input,
                              nanobind::handle out);
  nanobind::object CollectBatch(Mode mode, Batch own, nanobind::handle inputs,
                                nanobind::handle outs, Reply reply);
  nanobind::object Keep(std::unique_ptr<PyRequest> request);

  std::shared_ptr<Scope> scope_ = std::make_shared<Scope>();
  // These four are valid while it is open.
  Replica* replica_;
  const ParallelDevice* parallel_;
  OverlapCheck* overlaps_;
  LayoutAgreement* layouts_;  // Null in a group.
  std::shared_ptr<Device> device_;
  int rank_;
  int local_rank_;
  int size_;
};

void DefineReplica(nanobind::module_& module);

}  // namespace pardev::python

#endif  // PARDEV_PYTHON_SRC_CORE_REPLICA_H_
