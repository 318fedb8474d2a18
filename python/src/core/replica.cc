#include "python/src/core/replica.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "device_thread/errors.h"
#include "device_thread/poller.h"
#include "parallel_device/mirror.h"
#include "pardev/collectives/communicator.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "python/src/core/arguments.h"
#include "python/src/core/collective.h"
#include "python/src/core/errors.h"
#include "python/src/core/interpreter.h"
#include "python/src/core/layout.h"
#include "python/src/core/overlap.h"
#include "python/src/core/request.h"
#include "python/src/core/tensor.h"

namespace pardev::python {

using Kind = Collective::Kind;

namespace {

bool IsSameArray(const Operand& input, const std::optional<ForeignArray>& out) {
  return input.array && out && input.array->data() == out->data() &&
         input.array->spec() == out->spec() &&
         input.array->strides() == out->strides();
}

// What a batch needs until it has ended.
struct HeldBatch {
  HeldBatch(Batch own, OverlapCheck& overlaps, int local_rank)
      : batch(std::move(own)), entry(overlaps, local_rank) {}

  Batch batch;
  Operands operands;
  OverlapCheck::Entry entry;  // Last, so that it ends first.
};

PyRequest& RequestIn(nb::handle object) {
  return *nb::inst_ptr<PyRequest>(object);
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

void PyReplica::Close(const absl::Status& status) {
  if (scope_->in_use) {
    replica_->Fail(absl::FailedPreconditionError(
        "the function returned while another thread was using its replica"));
  }
  for (internal::Poller poller(internal::Poller::Spin::kNever);
       scope_->in_use;) {
    WithoutGil([&] { poller.Pause(); });
  }
  scope_->open = false;
  if (scope_->requests.empty()) return;
  // Or its started calls could wait for what it has left undone.
  if (!status.ok()) replica_->Fail(status);
  for (const nb::object& request : std::exchange(scope_->requests, {})) {
    RequestIn(request).Finish();
  }
}

bool PyReplica::stop_requested() const {
  return !scope_->open || replica_->stop_token().stop_requested();
}

template <typename Body>
auto PyReplica::Use(Body body) {
  if (!scope_->open) {
    Raise(absl::FailedPreconditionError(
        "a replica works only until the function that received it returns"));
  }
  if (std::exchange(scope_->in_use, true)) {
    Raise(absl::FailedPreconditionError(
        "another thread is using this replica; make its calls one at a time"));
  }
  const absl::Cleanup leave = [this] { scope_->in_use = false; };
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

void PyReplica::ReadArrays(nb::handle input, nb::handle out, Operand& operand,
                           std::optional<ForeignArray>& destination) const {
  if (!out.is_none()) destination = DestinationFor(out);
  // Exporting is much of a small call's cost, so in place it happens once.
  const bool in_place =
      destination && out.is(input) && PyTensor::From(out) == nullptr;
  operand = in_place ? Operand{.array = destination} : ReadOperand(input);
}

TensorSpec PyReplica::ReadReceived(
    nb::handle shape, nb::handle dtype, nb::handle out,
    std::optional<ForeignArray>& destination) const {
  TensorSpec spec;
  if (!out.is_none()) {
    destination = DestinationFor(out);
    spec = destination->spec();
  } else if (shape.is_none() || dtype.is_none()) {
    Raise(absl::InvalidArgumentError("receive needs shape and dtype, or out"));
  }
  if (!shape.is_none()) spec.shape = ReadShape(shape);
  if (!dtype.is_none()) spec.dtype = ReadDType(dtype);
  if (destination) RaiseIfError(CheckFits(*destination, spec));
  return spec;
}

// A long run must not pile up the requests that nobody waits for.
nb::object PyReplica::Keep(std::unique_ptr<PyRequest> request) {
  std::vector<nb::object>& requests = scope_->requests;
  const nb::object kept =
      nb::cast(request.release(), nb::rv_policy::take_ownership);
  requests.push_back(kept);
  if (requests.size() < scope_->prune_at) return kept;
  std::erase_if(requests, [](const nb::object& old) {
    return Py_REFCNT(old.ptr()) == 1 ? RequestIn(old).IsDone()
                                     : RequestIn(old).finished();
  });
  scope_->prune_at = 2 * requests.size();
  return kept;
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

nb::object PyReplica::Split(std::optional<int> color, int key) {
  return UseForCollective([&]() -> nb::object {
    OverlapCheck& overlaps = overlaps_->Split(local_rank_, color.value_or(-1));
    Replica* const member = ValueOrRaise(
        WithoutGil([&] { return replica_->Split(color.value_or(-1), key); }));
    if (member == nullptr) return nb::none();
    PyReplica group = *this;
    group.replica_ = member;
    group.overlaps_ = &overlaps;
    group.layouts_ = nullptr;
    group.rank_ = member->rank();
    group.size_ = member->size();
    return nb::cast(std::move(group));
  });
}

nb::object PyReplica::Collect(Mode mode, Collective call, nb::handle input,
                              nb::handle out, std::string_view op,
                              nb::handle send_rows) {
  return UseForCollective([&] {
    call.reduction = ReadReduction(op);
    if (!send_rows.is_none()) {
      call.kind = Kind::kAllToAllUneven;
      call.send_rows = ReadCounts(send_rows);
    }
    if (mode == Mode::kBlock) return CollectOne(call, input, out);
    return CollectBatch(
        mode, {std::move(call)}, nb::make_tuple(input), nb::make_tuple(out),
        {.out = out.is_none() ? nb::object() : nb::borrow(out)});
  });
}

nb::object PyReplica::CollectOne(const Collective& call, nb::handle input,
                                 nb::handle out) {
  Operand operand;
  std::optional<ForeignArray> destination;
  ReadArrays(input, out, operand, destination);
  OverlapCheck::Entry entry(*overlaps_, local_rank_);
  const bool involves_all = call.kind != Kind::kSendReceive;
  if (involves_all) {
    RaiseIfError(entry.Add(call.kind, RegionOf(operand),
                           destination ? Region(*destination) : Region()));
  }
  LayoutAgreement* const layouts = involves_all ? layouts_ : nullptr;
  if (layouts != nullptr) {
    layouts->Enter(local_rank_, call.kind,
                   IsSameArray(operand, destination) ? &*destination : nullptr);
  }
  Tensor result = ValueOrRaise(WithoutGil([&]() -> absl::StatusOr<Tensor> {
    if (layouts != nullptr &&
        layouts->UsesMemoryOrder(local_rank_, replica_->stop_token())) {
      operand.array = destination = destination->InMemoryOrder();
    }
    PARDEV_ASSIGN_OR_RETURN(const Tensor local, Place(operand));
    return Perform(*replica_, call, local,
                   destination ? &*destination : nullptr);
  }));
  return destination ? nb::borrow(out) : ToPython(std::move(result));
}

// `inputs` and `outs` are sequences of one length. Either all outs are None, or
// none is.
nb::object PyReplica::CollectBatch(Mode mode, Batch own, nb::handle inputs,
                                   nb::handle outs, Reply reply) {
  const auto held =
      std::make_shared<HeldBatch>(std::move(own), *overlaps_, local_rank_);
  Batch& batch = held->batch;
  for (size_t i = 0; i < nb::len(inputs); ++i) {
    std::optional<ForeignArray> destination;
    Operand& operand = held->operands.emplace_back();
    ReadArrays(inputs[i], outs[i], operand, destination);
    if (destination) batch.outs.push_back(*destination);
    RaiseIfError(
        held->entry.Add(batch.call.kind, RegionOf(operand),
                        destination ? Region(*destination) : Region()));
  }
  if (layouts_ != nullptr)
    layouts_->Enter(local_rank_, batch.call.kind, nullptr);
  const auto place = [&] {
    for (const Operand& operand : held->operands) {
      PARDEV_ASSIGN_OR_RETURN(batch.inputs.emplace_back(), Place(operand));
    }
    return absl::OkStatus();
  };
  if (mode == Mode::kBlock) {
    return reply.For(ValueOrRaise(WithoutGil([&]() -> absl::StatusOr<Tensors> {
      PARDEV_RETURN_IF_ERROR(place());
      return Perform(*replica_, batch);
    })));
  }
  TensorRequest started =
      ValueOrRaise(WithoutGil([&]() -> absl::StatusOr<TensorRequest> {
        PARDEV_RETURN_IF_ERROR(place());
        return replica_->Start([&batch](Replica& self) {
          absl::StatusOr<Tensors> results = Perform(self, batch);
          if (!results.ok()) self.Fail(results.status());
          return results;
        });
      }));
  return Keep(std::make_unique<PyRequest>(*replica_, std::move(started),
                                          std::move(reply), held));
}

nb::object PyReplica::CollectMany(Mode mode, Collective call, nb::handle inputs,
                                  nb::handle out, std::string_view op) {
  return UseForCollective([&] {
    call.reduction = ReadReduction(op);
    Batch batch = {.call = std::move(call), .is_list = true};
    const nb::object flat = CallHelper("flatten", {inputs.ptr(), out.ptr()});
    for (const nb::handle name : flat.attr("names"))
      batch.names.push_back(nb::cast<std::string>(name));
    return CollectBatch(mode, std::move(batch), flat.attr("inputs"),
                        flat.attr("outs"),
                        {.out = out.is_none() ? nb::object() : nb::borrow(out),
                         .rebuild = flat.attr("rebuild")});
  });
}

nb::object PyReplica::CollectObjects(const Collective& call, nb::handle value) {
  return UseForCollective([&] {
    const bool broadcasts = call.kind == Kind::kBroadcast;
    const bool gives = !broadcasts || rank_ == call.root;
    nb::object pickle = CallHelper("dump", {gives ? value.ptr() : Py_None});
    const TensorSpec spec = {DType::kUint8,
                             {static_cast<int64_t>(nb::len(pickle))}};
    const std::vector<int64_t> all_sizes =
        ValueOrRaise(WithoutGil([&]() -> absl::StatusOr<std::vector<int64_t>> {
          PARDEV_ASSIGN_OR_RETURN(Communicator* const peers,
                                  replica_->communicator());
          return peers->AllGatherRows(spec);
        }));
    nb::dict sizes;  // By sender.
    for (int rank = 0; rank < size_; ++rank) {
      if (!broadcasts || rank == call.root)
        sizes[nb::int_(rank)] = all_sizes[rank];
    }
    if (!gives) pickle = CallHelper("make_room", {sizes.ptr()});
    const nb::object bytes =
        CollectOne(call, pickle, broadcasts ? nb::handle(pickle) : nb::none());
    nb::object result = nb::none();
    if (call.kind != Kind::kGather || rank_ == call.root) {
      result = CallHelper("load", {bytes.ptr(), sizes.ptr()});
    }
    // No rank returns if another could not unpickle.
    RaiseIfError(WithoutGil([&] { return replica_->Barrier(); }));
    return broadcasts ? nb::object(result[0]) : result;
  });
}

nb::object PyReplica::Barrier(Mode mode) {
  return Use([&]() -> nb::object {
    if (mode == Mode::kBlock) {
      RaiseIfError(WithoutGil([&] { return replica_->Barrier(); }));
      return nb::none();
    }
    TensorRequest started = WithoutGil([&] {
      return replica_->Start([](Replica& self) -> absl::StatusOr<Tensors> {
        PARDEV_RETURN_IF_ERROR(self.Barrier());
        return Tensors();
      });
    });
    return Keep(
        std::make_unique<PyRequest>(*replica_, std::move(started), Reply()));
  });
}

nb::object PyReplica::Receive(int source, nb::handle shape, nb::handle dtype,
                              nb::handle out) {
  return UseForCollective([&] {
    std::optional<ForeignArray> destination;
    const Collective call = {
        .kind = Kind::kReceive,
        .source = source,
        .received = ReadReceived(shape, dtype, out, destination)};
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

nb::object PyReplica::StartReceive(std::optional<int> source, nb::handle shape,
                                   nb::handle dtype, int tag, nb::handle out) {
  return UseForCollective([&] {
    if (source == kAnySource) {
      Raise(absl::InvalidArgumentError(
          "there is no rank -1; for any sender, pass source=None"));
    }
    const int from = source.value_or(kAnySource);
    std::optional<ForeignArray> destination;
    const TensorSpec spec = ReadReceived(shape, dtype, out, destination);
    Reply reply = {.out = destination ? nb::borrow(out) : nb::object()};
    std::unique_ptr<PyRequest> request;
    if (destination && destination->IsDense() &&
        device_->traits().host_memory) {
      Request started =
          ValueOrRaise(WithoutGil([&]() -> absl::StatusOr<Request> {
            PARDEV_ASSIGN_OR_RETURN(Communicator* const peers,
                                    replica_->communicator());
            return peers->StartReceive(destination->data(), spec, from, tag);
          }));
      request = std::make_unique<PyRequest>(
          *replica_, std::move(started), std::move(reply),
          std::make_shared<ForeignArray>(*destination));
    } else {
      TensorRequest started =
          WithoutGil([&] { return replica_->StartReceive(spec, from, tag); });
      request =
          std::make_unique<PyRequest>(*replica_, std::move(started),
                                      std::move(reply), nullptr, destination);
    }
    request->MarkAsReceive();
    return Keep(std::move(request));
  });
}

nb::object PyReplica::StartSend(nb::handle input, int to, int tag) {
  return UseForCollective([&] {
    const Operand operand = ReadOperand(input);
    TensorRequest started =
        ValueOrRaise(WithoutGil([&]() -> absl::StatusOr<TensorRequest> {
          PARDEV_ASSIGN_OR_RETURN(const Tensor local, Place(operand));
          return replica_->StartSend(local, to, tag);
        }));
    return Keep(
        std::make_unique<PyRequest>(*replica_, std::move(started), Reply()));
  });
}

}  // namespace pardev::python
