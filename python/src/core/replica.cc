#include "python/src/core/replica.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include <exception>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "device_thread/errors.h"
#include "device_thread/poller.h"
#include "parallel_device/mirror.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "python/src/core/arguments.h"
#include "python/src/core/collective.h"
#include "python/src/core/documented_class.h"
#include "python/src/core/errors.h"
#include "python/src/core/interpreter.h"
#include "python/src/core/layout.h"
#include "python/src/core/overlap.h"
#include "python/src/core/tensor.h"

namespace pardev::python {

using nb::literals::operator""_a;
using Kind = Collective::Kind;

namespace {

bool IsSameArray(const Operand& input, const std::optional<ForeignArray>& out) {
  return input.array && out && input.array->data() == out->data() &&
         input.array->spec() == out->spec() &&
         input.array->strides() == out->strides();
}

}  // namespace

PyReplica::PyReplica(Replica& replica, const ParallelDevice& device,
                     OverlapCheck& overlaps, LayoutAgreement& layouts)
    : replica_(&replica),
      parallel_(&device),
      overlaps_(&overlaps),
      layouts_(&layouts),
      device_(device.replica_devices()[replica.local_rank()]),
      rank_(replica.rank()),
      local_rank_(replica.local_rank()),
      size_(replica.size()) {}

void PyReplica::Close() {
  if (in_use_) {
    replica_->Fail(absl::FailedPreconditionError(
        "the function returned while another thread was using its replica"));
  }
  for (internal::Poller poller(internal::Poller::Spin::kNever); in_use_;) {
    WithoutGil([&] { poller.Pause(); });
  }
  replica_ = nullptr;
  parallel_ = nullptr;
  overlaps_ = nullptr;
  layouts_ = nullptr;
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
    Operand operand =
        in_place ? Operand{.array = destination} : ReadOperand(input);
    const absl::Cleanup leave = [this] { overlaps_->Leave(local_rank_); };
    const bool involves_all = call.kind != Kind::kSendReceive;
    if (involves_all) {
      RaiseIfError(
          overlaps_->Enter(local_rank_, call.kind, RegionOf(operand),
                           destination ? Region(*destination) : Region()));
      layouts_->Enter(
          local_rank_, call.kind,
          IsSameArray(operand, destination) ? &*destination : nullptr);
    }
    Tensor result = ValueOrRaise(WithoutGil([&]() -> absl::StatusOr<Tensor> {
      if (involves_all &&
          layouts_->UsesMemoryOrder(local_rank_, replica_->stop_token())) {
        operand.array = destination = destination->InMemoryOrder();
      }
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
  DocumentedClass<PyReplica>(module, "Replica", nb::is_final())
      .Property("rank", &PyReplica::rank)
      .Property("local_rank", &PyReplica::local_rank)
      .Property("size", &PyReplica::size)
      .Property(
          "device",
          [](const PyReplica& self) { return ToStr(self.device().name()); })
      .Property("stop_requested", &PyReplica::stop_requested)
      .Method("__repr__",
              [](const PyReplica& self) {
                return ToStr(absl::StrCat("<pardev.Replica ", self.rank(),
                                          " of ", self.size(), " on ",
                                          self.device().name(), ">"));
              })
      .Method("local", &PyReplica::Local, "x"_a)
      .Method("execute", &PyReplica::Execute, "op"_a, "inputs"_a = nb::tuple(),
              "attributes"_a)
      .Method("all_reduce", reducing(Kind::kAllReduce), "x"_a, "op"_a = "sum",
              nb::kw_only(), out)
      .Method("reduce_scatter", reducing(Kind::kReduceScatter), "x"_a,
              "op"_a = "sum", nb::kw_only(), out)
      .Method("all_gather", moving(Kind::kAllGather), "x"_a, nb::kw_only(), out)
      .Method("all_to_all", moving(Kind::kAllToAll), "x"_a, nb::kw_only(), out)
      .Method(
          "reduce",
          [](PyReplica& self, nb::handle x, Op op, int root, nb::handle out) {
            return self.Collect({.kind = Kind::kReduce, .root = root}, x, out,
                                op);
          },
          "x"_a, "op"_a = "sum", "root"_a = 0, nb::kw_only(), out)
      .Method(
          "broadcast",
          [](PyReplica& self, nb::handle x, int root, nb::handle out) {
            return self.Collect({.kind = Kind::kBroadcast, .root = root}, x,
                                out);
          },
          "x"_a, "root"_a = 0, nb::kw_only(), out)
      .Method(
          "send_receive",
          [](PyReplica& self, nb::handle x, int to, int source,
             nb::handle out) {
            return self.Collect(
                {.kind = Kind::kSendReceive, .to = to, .source = source}, x,
                out);
          },
          "x"_a, nb::kw_only(), "to"_a, "source"_a, out)
      .Method("send", &PyReplica::Send, "x"_a, "to"_a)
      .Method("receive", &PyReplica::Receive, "source"_a,
              "shape"_a = nb::none(), "dtype"_a = nb::none(), nb::kw_only(),
              out)
      .Method("barrier", &PyReplica::Barrier);
}

}  // namespace pardev::python
