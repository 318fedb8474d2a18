#include "python/src/core/replica.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include <chrono>
#include <exception>
#include <optional>
#include <string_view>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "device_thread/errors.h"
#include "parallel_device/mirror.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "python/src/core/arguments.h"
#include "python/src/core/collective.h"
#include "python/src/core/errors.h"
#include "python/src/core/interpreter.h"
#include "python/src/core/overlap.h"
#include "python/src/core/tensor.h"

namespace pardev::python {

using nb::literals::operator""_a;
using Kind = Collective::Kind;

PyReplica::PyReplica(Replica& replica, const ParallelDevice& device,
                     OverlapCheck& overlaps)
    : replica_(&replica),
      parallel_(&device),
      overlaps_(&overlaps),
      device_(device.replica_devices()[replica.local_rank()]),
      rank_(replica.rank()),
      local_rank_(replica.local_rank()),
      size_(replica.size()) {}

void PyReplica::Close() {
  if (in_use_) {
    replica_->Fail(absl::FailedPreconditionError(
        "the function returned while another thread was using its replica"));
  }
  while (in_use_) {
    WithoutGil(
        [] { std::this_thread::sleep_for(std::chrono::milliseconds(1)); });
  }
  replica_ = nullptr;
  parallel_ = nullptr;
  overlaps_ = nullptr;
}

bool PyReplica::stop_requested() const {
  return replica_ == nullptr || replica_->stop_token().stop_requested();
}

template <typename Body>
auto PyReplica::Use(Body body) {
  if (replica_ == nullptr) {
    Raise(absl::FailedPreconditionError(
        "a replica works only until the function that received it returns"));
  }
  if (std::exchange(in_use_, true)) {
    Raise(absl::FailedPreconditionError(
        "another thread is using this replica; make its calls one at a time"));
  }
  const absl::Cleanup leave = [this] { in_use_ = false; };
  return body();
}

template <typename Body>
auto PyReplica::UseForCollective(Body body) {
  return Use([&] {
    try {
      return body();
    } catch (const nb::python_error& error) {
      // StatusOf runs Python code, and would swallow the interruption that a
      // failed run sends.
      if (!stop_requested()) replica_->Fail(StatusOf(error));
      throw;
    } catch (const std::exception&) {
      replica_->Fail(internal::CurrentExceptionAsStatus());
      throw;
    }
  });
}

absl::StatusOr<Tensor> PyReplica::Place(const Operand& operand) const {
  PARDEV_ASSIGN_OR_RETURN(
      const Tensor tensor,
      operand.Place(*device_, parallel_->replica_devices()));
  return replica_->Local(tensor);
}

// The memory that peers may read. An array that is not dense is copied first.
Region PyReplica::RegionOf(const Operand& input) const {
  if (input.array) {
    return input.array->IsDense() ? Region(*input.array) : Region();
  }
  return Region(input.tensor->device().get() == parallel_
                    ? internal::ComponentOf(input.tensor, local_rank_)
                    : input.tensor);
}

ForeignArray PyReplica::DestinationFor(nb::handle out) const {
  const PyTensor* const own = PyTensor::From(out);
  ForeignArray destination =
      own != nullptr && own->tensor->device().get() == parallel_
          ? DestinationOf(internal::ComponentOf(own->tensor, local_rank_))
          : ReadDestination(out);
  RaiseIfError(CheckWritable(destination, *device_));
  return destination;
}

nb::object PyReplica::Local(nb::handle value) {
  return Use([&] {
    const Operand operand = ReadOperand(value);
    return ToPython(ValueOrRaise(WithoutGil([&] { return Place(operand); })));
  });
}

nb::list PyReplica::Execute(std::string_view op, nb::handle inputs,
                            const nb::kwargs& attributes) {
  return Use([&] {
    const OpCall call = ReadOpCall(op, inputs, attributes);
    return ToPython(ValueOrRaise(WithoutGil([&]() -> absl::StatusOr<Tensors> {
      Tensors tensors;
      for (const Operand& input : call.inputs) {
        PARDEV_ASSIGN_OR_RETURN(
            tensors.emplace_back(),
            input.Place(*device_, parallel_->replica_devices()));
      }
      return replica_->Execute(call.op, tensors);
    })));
  });
}

nb::object PyReplica::Collect(Collective call, nb::handle input, nb::handle out,
                              std::string_view op) {
  return UseForCollective([&] {
    call.reduction = ReadReduction(op);
    std::optional<ForeignArray> destination;
    if (!out.is_none()) destination = DestinationFor(out);
    // Exporting is much of a small call's cost, so in place it happens once.
    const bool in_place = out.is(input) && PyTensor::From(out) == nullptr;
    const Operand operand =
        in_place ? Operand{.array = destination} : ReadOperand(input);
    if (call.kind != Kind::kSendReceive) {
      RaiseIfError(
          overlaps_->Enter(local_rank_, call.kind, RegionOf(operand),
                           destination ? Region(*destination) : Region()));
    }
    Tensor result = ValueOrRaise(WithoutGil([&]() -> absl::StatusOr<Tensor> {
      PARDEV_ASSIGN_OR_RETURN(const Tensor local, Place(operand));
      return Perform(*replica_, call, local,
                     destination ? &*destination : nullptr);
    }));
    return destination ? nb::borrow(out) : ToPython(std::move(result));
  });
}

nb::object PyReplica::Receive(int source, nb::handle shape, nb::handle dtype,
                              nb::handle out) {
  return UseForCollective([&] {
    Collective call = {.kind = Kind::kReceive, .source = source};
    std::optional<ForeignArray> destination;
    if (!out.is_none()) {
      destination = DestinationFor(out);
      call.received = destination->spec();
    } else if (shape.is_none() || dtype.is_none()) {
      Raise(
          absl::InvalidArgumentError("receive needs shape and dtype, or out"));
    }
    if (!shape.is_none()) call.received.shape = ReadShape(shape);
    if (!dtype.is_none()) call.received.dtype = ReadDType(dtype);
    Tensor result = ValueOrRaise(WithoutGil([&] {
      return Perform(*replica_, call, nullptr,
                     destination ? &*destination : nullptr);
    }));
    return destination ? nb::borrow(out) : ToPython(std::move(result));
  });
}

void PyReplica::Send(nb::handle input, int to) {
  UseForCollective([&] {
    const Operand operand = ReadOperand(input);
    RaiseIfError(WithoutGil([&]() -> absl::Status {
      PARDEV_ASSIGN_OR_RETURN(const Tensor local, Place(operand));
      return replica_->Send(local, to);
    }));
  });
}

void PyReplica::Barrier() {
  Use([&] { RaiseIfError(WithoutGil([&] { return replica_->Barrier(); })); });
}

void DefineReplica(nb::module_& module) {
  using Op = std::string_view;
  const auto out = "out"_a = nb::none();
  const auto reducing = [](Kind kind) {
    return [kind](PyReplica& self, nb::handle x, Op op, nb::handle out) {
      return self.Collect({kind}, x, out, op);
    };
  };
  const auto moving = [](Kind kind) {
    return [kind](PyReplica& self, nb::handle x, nb::handle out) {
      return self.Collect({kind}, x, out);
    };
  };
  nb::class_<PyReplica>(module, "Replica", nb::is_final(),
                        "One device's part in ParallelDevice.run.")
      .def_prop_ro("rank", &PyReplica::rank)
      .def_prop_ro("local_rank", &PyReplica::local_rank)
      .def_prop_ro("size", &PyReplica::size)
      .def_prop_ro(
          "device",
          [](const PyReplica& self) { return ToStr(self.device().name()); })
      .def_prop_ro("stop_requested", &PyReplica::stop_requested)
      .def("__repr__",
           [](const PyReplica& self) {
             return ToStr(absl::StrCat("<pardev.Replica ", self.rank(), " of ",
                                       self.size(), " on ",
                                       self.device().name(), ">"));
           })
      .def("local", &PyReplica::Local, "x"_a)
      .def("execute", &PyReplica::Execute, "op"_a, "inputs"_a = nb::tuple(),
           "attributes"_a)
      .def("all_reduce", reducing(Kind::kAllReduce), "x"_a, "op"_a = "sum",
           nb::kw_only(), out)
      .def("reduce_scatter", reducing(Kind::kReduceScatter), "x"_a,
           "op"_a = "sum", nb::kw_only(), out)
      .def("all_gather", moving(Kind::kAllGather), "x"_a, nb::kw_only(), out)
      .def("all_to_all", moving(Kind::kAllToAll), "x"_a, nb::kw_only(), out)
      .def(
          "reduce",
          [](PyReplica& self, nb::handle x, Op op, int root, nb::handle out) {
            return self.Collect({.kind = Kind::kReduce, .root = root}, x, out,
                                op);
          },
          "x"_a, "op"_a = "sum", "root"_a = 0, nb::kw_only(), out)
      .def(
          "broadcast",
          [](PyReplica& self, nb::handle x, int root, nb::handle out) {
            return self.Collect({.kind = Kind::kBroadcast, .root = root}, x,
                                out);
          },
          "x"_a, "root"_a = 0, nb::kw_only(), out)
      .def(
          "send_receive",
          [](PyReplica& self, nb::handle x, int to, int source,
             nb::handle out) {
            return self.Collect(
                {.kind = Kind::kSendReceive, .to = to, .source = source}, x,
                out);
          },
          "x"_a, nb::kw_only(), "to"_a, "source"_a, out)
      .def("send", &PyReplica::Send, "x"_a, "to"_a)
      .def("receive", &PyReplica::Receive, "source"_a, "shape"_a = nb::none(),
           "dtype"_a = nb::none(), nb::kw_only(), out)
      .def("barrier", &PyReplica::Barrier);
}

}  // namespace pardev::python
