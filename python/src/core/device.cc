#include "python/src/core/device.h"

#include <nanobind/nanobind.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "hosts/eager/dense_tensor.h"
#include "hosts/eager/eager_device.h"
#include "parallel_device/mirror.h"
#include "parallel_device/transfer.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/parallel_tensor.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "python/src/core/arguments.h"
#include "python/src/core/collective.h"
#include "python/src/core/errors.h"
#include "python/src/core/interpreter.h"
#include "python/src/core/layout.h"
#include "python/src/core/overlap.h"
#include "python/src/core/session.h"
#include "python/src/core/tensor.h"

namespace pardev::python {
namespace {

using Kind = Collective::Kind;

// Work on up to this many bytes, over all replicas, ends so soon that Ctrl-C
// can wait for it. An op's cost may grow faster than its inputs.
constexpr size_t kBriefCollectiveBytes = size_t{128} << 20;
constexpr size_t kBriefOpBytes = size_t{2} << 20;
constexpr double kBriefOpSteps = 1 << 24;

// `tensors` are parallel tensors.
size_t BytesOf(absl::Span<const Tensor> tensors) {
  size_t bytes = 0;
  for (const Tensor& tensor : tensors) {
    for (const Tensor& part :
         static_cast<const ParallelTensor&>(*tensor).replicas()) {
      if (const auto* dense = internal::DenseTensor::From(part)) {
        bytes += dense->byte_size();
      }
    }
  }
  return bytes;
}

// An empty dimension counts as 1, since a sum over it may have a large result.
double SizeOf(const Shape& shape) {
  double size = 1;
  for (const int64_t length : shape) size *= std::max<int64_t>(length, 1);
  return size;
}

// A bound on one replica's work. Broadcasting, Gather and MatMul may pair each
// element of an input with much of another.
double StepsOf(const Op& op, absl::Span<const Tensor> inputs, int local_rank) {
  double steps = 1;
  const Shape* previous = nullptr;
  for (const Tensor& input : inputs) {
    const auto* dense =
        internal::DenseTensor::From(internal::ComponentOf(input, local_rank));
    if (dense == nullptr) continue;
    const Shape& shape = dense->dense_spec().shape;
    if (previous != nullptr && op.name == "MatMul" && !shape.empty()) {
      steps *= std::max<int64_t>(std::ranges::max(shape), 1);
    } else if (previous == nullptr || *previous != shape ||
               op.name == "Gather") {
      steps *= SizeOf(shape);
    }
    previous = &shape;
  }
  const Attribute* const attribute = op.attributes.Find("shape");
  const Shape* const made = attribute ? attribute->As<Shape>() : nullptr;
  return made ? std::max(steps, SizeOf(*made)) : steps;
}

bool IsBrief(const Op& op, absl::Span<const Tensor> inputs, int replicas) {
  double steps = 0;
  for (int rank = 0; rank < replicas; ++rank)
    steps += StepsOf(op, inputs, rank);
  return BytesOf(inputs) <= kBriefOpBytes && steps <= kBriefOpSteps;
}

bool IsList(nb::handle value) {
  return PyList_Check(value.ptr()) || PyTuple_Check(value.ptr());
}

// NumPy would stack such a list, where the caller means one array per replica.
void CheckIsNotUnpacked(nb::handle input) {
  if (IsList(input) && nb::len(input) > 0 &&
      nb::hasattr(input[0], "__dlpack__")) {
    Raise(absl::InvalidArgumentError(
        "the input is a list of arrays; pack them, one for each component"));
  }
}

std::vector<ForeignArray> ReadDestinations(const ParallelDevice& device,
                                           Kind kind, nb::handle out) {
  std::vector<ForeignArray> destinations;
  const PyTensor* const own = PyTensor::From(out);
  if (own != nullptr && own->tensor->device().get() == &device) {
    for (const Tensor& part : ParallelTensor::From(own->tensor)->replicas()) {
      destinations.push_back(DestinationOf(part));
    }
  } else if (IsList(out)) {
    for (const nb::handle array : nb::tuple(out)) {
      destinations.push_back(ReadDestination(array));
    }
  }
  if (std::cmp_not_equal(destinations.size(), device.size())) {
    Raise(absl::InvalidArgumentError(
        absl::StrCat("out must be a tensor of ", device.name(),
                     ", or a list of ", device.size(), " arrays")));
  }
  OverlapCheck overlaps(device.first_rank(), device.size());
  std::deque<OverlapCheck::Entry> entries;
  for (int rank = 0; rank < device.size(); ++rank) {
    const ForeignArray& array = destinations[rank];
    RaiseIfError(CheckWritable(array, *device.replica_devices()[rank]));
    RaiseIfError(entries.emplace_back(overlaps, rank)
                     .Add(kind, Region(), Region(array)));
  }
  return destinations;
}

std::vector<Shape> ReadSendRows(const ParallelDevice& device,
                                nb::handle lists) {
  const nb::object all = nb::hasattr(lists, "tolist")
                             ? Call(lists.attr("tolist"), {})
                             : nb::borrow(lists);
  if (!IsList(all) || std::cmp_not_equal(nb::len(all), device.size()) ||
      PyLong_Check(all[0].ptr())) {
    Raise(absl::InvalidArgumentError(
        absl::StrCat("send_rows must be a list of ", device.size(),
                     " lists, one for each component")));
  }
  std::vector<Shape> send_rows;
  for (const nb::handle list : all) send_rows.push_back(ReadCounts(list));
  return send_rows;
}

// Returns the input of a collective in place on `arrays`. If they have one
// dense layout, it is their own memory, and they become views of it in memory
// order.
Tensor PackInPlace(ParallelDevice& device, Kind kind,
                   std::vector<ForeignArray>& arrays) {
  LayoutAgreement layouts(device);
  for (int rank = 0; rank < device.size(); ++rank) {
    layouts.Enter(rank, kind, &arrays[rank]);
  }
  if (layouts.UsesMemoryOrder(0)) {
    for (ForeignArray& array : arrays) array = array.InMemoryOrder();
  }
  return ValueOrRaise(WithoutGil([&]() -> absl::StatusOr<Tensor> {
    Tensors parts;
    for (const std::shared_ptr<Device>& replica : device.replica_devices()) {
      PARDEV_ASSIGN_OR_RETURN(Tensor part,
                              arrays[parts.size()].ToTensor(*replica));
      parts.push_back(std::move(part));
    }
    return device.Pack(parts);
  }));
}

// Returns `input`, with a copy of each component that another replica's
// destination could overwrite while it is being read.
Tensor CopyOverlapping(ParallelDevice& device, const Tensor& input,
                       absl::Span<const ForeignArray> destinations) {
  Tensors parts;  // Empty until one has been copied.
  const auto originals = ParallelTensor::From(input)->replicas();
  for (size_t rank = 0; rank < originals.size(); ++rank) {
    const Tensor& part = originals[rank];
    const Region region(part);
    const auto overlaps = [&](const ForeignArray& out) {
      return &out != &destinations[rank] && Region(out).MayOverlap(region);
    };
    if (std::ranges::none_of(destinations, overlaps)) continue;
    if (parts.empty()) parts.assign(originals.begin(), originals.end());
    parts[rank] = ValueOrRaise(WithoutGil([&] {
      return internal::DenseTensor::Of(part).eager_device().Clone(part);
    }));
  }
  if (parts.empty()) return input;
  return ValueOrRaise(ParallelTensor::Create(device, std::move(parts)));
}

// What each replica does for a collective of the device.
struct CollectiveBody {
  absl::StatusOr<Tensors> operator()(Replica& replica) const {
    PARDEV_ASSIGN_OR_RETURN(Tensor result, ResultOf(replica));
    return result == nullptr ? Tensors() : Tensors{std::move(result)};
  }

  absl::StatusOr<Tensor> ResultOf(Replica& replica) const {
    const Tensor& own = internal::ComponentOf(input, replica.local_rank());
    const ForeignArray* const out =
        destinations.empty() ? nullptr : &destinations[replica.local_rank()];
    if (!send_rows.empty()) {
      return Perform(replica,
                     {.kind = Kind::kAllToAllUneven,
                      .send_rows = send_rows[replica.local_rank()]},
                     own, out);
    }
    if (call.kind != Kind::kSendReceive)
      return Perform(replica, call, own, out);
    PARDEV_RETURN_IF_ERROR(
        internal::CheckTransfer(call.source, call.to, replica.size()));
    PARDEV_ASSIGN_OR_RETURN(
        Tensor moved,
        internal::TransferComponent(replica, input, call.source, call.to));
    // No rank writes before every rank has what it needs.
    if (out != nullptr) {
      PARDEV_ASSIGN_OR_RETURN(const TensorSpec spec, moved->spec());
      PARDEV_RETURN_IF_ERROR(CheckFits(*out, spec));
    }
    PARDEV_RETURN_IF_ERROR(replica.Barrier());
    if (moved != own && out == nullptr) return moved;
    return Perform(replica, {Kind::kKeep}, moved, out);
  }

  Collective call;
  Tensor input;
  std::vector<ForeignArray> destinations;
  std::vector<Shape> send_rows;
};

}  // namespace

nb::list PyExecution::Join() {
  if (pending_ != nullptr) pending_->session()->CheckCaller();
  if (std::exchange(joining_, true)) {
    Raise(absl::FailedPreconditionError(
        "this execution has been joined already"));
  }
  // Other threads may cancel until then. A signal cancels too.
  const absl::Cleanup finish = [this] { pending_.reset(); };
  return ToPython(ValueOrRaise(pending_->Join()), pending_->session());
}

void PyExecution::Cancel() const {
  if (pending_ != nullptr) pending_->Cancel();
}

bool PyExecution::IsDone() const {
  if (pending_ == nullptr) return true;
  pending_->session()->CheckCaller();
  return pending_->IsFinished();
}

PyDevice DeviceHandle::Open() const {
  if (closed())
    Raise(absl::FailedPreconditionError("the device has been closed"));
  return PyDevice(session_);
}

void DeviceHandle::Close() {
  if (closed()) return;
  if (!session_->forked()) session_->CheckCaller();
  std::exchange(session_, nullptr)->Close();
}

// The other processes are starting this execution, and must not pair it with
// this one's next.
template <typename Read>
auto PyDevice::ReadOrFailEverywhere(Read read) const {
  try {
    return read();
  } catch (const nb::python_error& error) {
    if (!session_->spans_processes()) throw;
    const auto fail = [cause = StatusOf(error)](ParallelDevice& device,
                                                const CallOptions& options) {
      return device.StartRun([cause](Replica&) { return cause; }, options);
    };
    session_->Start(std::nullopt, fail)->Join().IgnoreError();
    throw;
  }
}

template <typename Body>
Tensors PyDevice::RunOnReplicas(Body body, bool brief, bool fills_out,
                                Timeout timeout) const {
  const CallOptions options = {ReadTimeout(timeout)};
  if (brief && session_->IsIdle()) {
    return ValueOrRaise(session_->CallWhileIdle(
        [&] { return device().RunAndPack(body, options); }));
  }
  const auto start = [body = std::move(body)](ParallelDevice& device,
                                              const CallOptions& options) {
    return device.StartRunAndPack(body, options);
  };
  const Pending::Handle pending = session_->Start(options.timeout, start);
  absl::StatusOr<Tensors> results;
  try {
    results = pending->Join();
  } catch (const nb::python_error&) {
    // A copy that has begun cannot be stopped, and must not go on writing to
    // arrays that the caller has back. A second signal ends this wait too.
    if (fills_out && !session_->spans_processes()) {
      pending->Cancel();
      pending->Join().IgnoreError();
    }
    throw;
  }
  return ValueOrRaise(std::move(results));
}

Tensors PyDevice::Mirror(const Operands& operands) const {
  Tensors tensors;
  for (const Operand& operand : operands) tensors.push_back(operand.tensor);
  if (internal::AllBelongTo(device(), tensors)) return tensors;
  return ValueOrRaise(WithoutGil([&]() -> absl::StatusOr<Tensors> {
    const auto devices = device().replica_devices();
    for (size_t i = 0; i < tensors.size(); ++i) {
      PARDEV_ASSIGN_OR_RETURN(tensors[i],
                              operands[i].Place(*devices[0], devices));
    }
    return internal::MirrorInputs(device(), tensors);
  }));
}

nb::object PyDevice::Pack(nb::handle values) const {
  const Operands operands = ReadOperands(nb::tuple(values), true);
  for (const Operand& operand : operands) {
    if (operand.dtype() == operands[0].dtype()) continue;
    Raise(absl::InvalidArgumentError(
        absl::StrCat("the values to pack must have the same dtype, but got ",
                     DTypeName(operands[0].dtype()), " and ",
                     DTypeName(operand.dtype()), "; cast them to one")));
  }
  const auto pack = [&]() -> absl::StatusOr<Tensor> {
    const auto devices = device().replica_devices();
    Tensors tensors(operands.size());
    // With the wrong number, Pack says so before it looks at them.
    for (size_t i = 0; i < std::min(tensors.size(), devices.size()); ++i) {
      PARDEV_ASSIGN_OR_RETURN(tensors[i],
                              operands[i].Place(*devices[i], devices));
    }
    return device().Pack(tensors);
  };
  return ToPython(ValueOrRaise(WithoutGil(pack)), session_);
}

nb::list PyDevice::Unpack(nb::handle value) const {
  const PyTensor* const own = PyTensor::From(value);
  if (own == nullptr) {
    Raise(absl::InvalidArgumentError(
        absl::StrCat("expected a tensor of ", device().name(), ", but got a ",
                     nb::inst_name(value).c_str())));
  }
  return ToPython(ValueOrRaise(device().Unpack(own->tensor)));
}

std::pair<Op, Tensors> PyDevice::ReadOp(std::string_view op, nb::handle inputs,
                                        const nb::kwargs& attributes) const {
  return ReadOrFailEverywhere([&] {
    OpCall call = ReadOpCall(op, inputs, attributes);
    return std::pair(std::move(call.op), Mirror(call.inputs));
  });
}

Pending::Handle PyDevice::StartOp(Op op, Tensors inputs,
                                  Timeout timeout) const {
  return session_->Start(
      ReadTimeout(timeout),
      [op = std::move(op), inputs = std::move(inputs)](
          ParallelDevice& device, const CallOptions& options) {
        return device.StartExecute(op, inputs, options);
      });
}

nb::list PyDevice::Execute(std::string_view op, nb::handle inputs,
                           Timeout timeout,
                           const nb::kwargs& attributes) const {
  std::pair<Op, Tensors> call = ReadOp(op, inputs, attributes);
  const CallOptions options = {ReadTimeout(timeout)};
  const auto execute = [&] {
    return device().Execute(call.first, call.second, options);
  };
  return ToPython(
      ValueOrRaise(
          IsBrief(call.first, call.second, device().size()) &&
                  session_->IsIdle()
              ? session_->CallWhileIdle(execute)
              : StartOp(std::move(call.first), call.second, timeout)->Join()),
      session_);
}

PyExecution PyDevice::StartExecute(std::string_view op, nb::handle inputs,
                                   Timeout timeout,
                                   const nb::kwargs& attributes) const {
  auto [parsed, tensors] = ReadOp(op, inputs, attributes);
  return PyExecution(StartOp(std::move(parsed), std::move(tensors), timeout));
}

nb::object PyDevice::Collect(Collective call, nb::handle input, nb::handle out,
                             Timeout timeout, std::string_view op,
                             nb::handle send_rows) const {
  CollectiveBody body = ReadOrFailEverywhere([&] {
    call.reduction = ReadReduction(op);
    CollectiveBody result = {std::move(call)};
    const Kind kind = result.call.kind;
    if (!send_rows.is_none())
      result.send_rows = ReadSendRows(device(), send_rows);
    if (!input.is(out) || !IsList(input)) {
      CheckIsNotUnpacked(input);
      result.input = Mirror({ReadOperand(input)})[0];
    }
    if (!out.is_none()) {
      result.destinations = ReadDestinations(device(), kind, out);
      if (result.input == nullptr) {
        result.input = PackInPlace(device(), kind, result.destinations);
      }
      result.input =
          CopyOverlapping(device(), result.input, result.destinations);
    }
    return result;
  });
  const bool brief = BytesOf({&body.input, 1}) <= kBriefCollectiveBytes;
  Tensors results =
      RunOnReplicas(std::move(body), brief, !out.is_none(), timeout);
  return out.is_none() ? ToPython(std::move(results[0]), session_)
                       : nb::borrow(out);
}

void PyDevice::Barrier(Timeout timeout) const {
  const auto barrier = [](Replica& replica) -> absl::StatusOr<Tensors> {
    PARDEV_RETURN_IF_ERROR(replica.Barrier());
    return Tensors();
  };
  RunOnReplicas(barrier, /*brief=*/true, /*fills_out=*/false, timeout);
}

}  // namespace pardev::python
