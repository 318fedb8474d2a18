#include "hosts/tensorflow/adapter.h"

#include <algorithm>
#include <cstddef>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "device_thread/errors.h"
#include "device_thread/interruptible_wait.h"
#include "hosts/tensorflow/c_api.h"
#include "hosts/tensorflow/collective.h"
#include "hosts/tensorflow/component.h"
#include "hosts/tensorflow/device_registry.h"
#include "hosts/tensorflow/op_traits.h"
#include "hosts/tensorflow/parallel_handle.h"
#include "hosts/tensorflow/proto_message.h"
#include "hosts/tensorflow/replica_runner.h"
#include "hosts/tensorflow/shortcuts.h"
#include "parallel_device/local_op.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/parallel_tensor.h"

namespace pardev::internal::tf {
namespace {

using Role = OpTraits::Role;

constexpr size_t kMaxSummaryLength = 120;

// Empty if the op that was to make `handle` has failed.
absl::string_view DeviceOf(TFE_TensorHandle* handle) {
  const char* name = api.TFE_TensorHandleDeviceName(handle, CallStatus().get());
  return name == nullptr ? "" : name;
}

bool IsResource(TFE_TensorHandle* handle) {
  return api.TFE_TensorHandleDataType(handle) == Type::kResource;
}

}  // namespace

Adapter::Adapter(TFE_Context* context, std::shared_ptr<ParallelDevice> device,
                 Hooks hooks)
    : context_(context), device_(std::move(device)), hooks_(hooks) {
  for (const std::shared_ptr<Device>& replica : device_->replica_devices()) {
    auto component = std::static_pointer_cast<Component>(replica);
    has_remote_ |= component->remote();
    runners_.push_back(std::make_unique<ReplicaRunner>(std::move(component)));
  }
}

Adapter::~Adapter() {
  if (!fork_guard_.forked()) DeviceRegistry::Get().Remove(context_, device_);
}

bool Adapter::Owns(TFE_TensorHandle* handle) const {
  return DeviceOf(handle) == device_->name();
}

absl::StatusOr<Handle> Adapter::CopyOn(TFE_TensorHandle* handle) {
  if (Owns(handle)) return Share(handle);
  if (strict() || IsResource(handle)) {
    return absl::UnimplementedError(absl::StrCat(
        strict() ? "a tensor cannot be copied onto the strict device "
                 : "a resource cannot be copied onto ",
        device_->name(), "; pack one for each component"));
  }
  PARDEV_ASSIGN_OR_RETURN(Tensor mirrored, Mirror(handle));
  return ToHandle(context_, std::move(mirrored), hooks_.on_uneven);
}

absl::StatusOr<Handle> Adapter::CopyOff(TFE_TensorHandle* handle,
                                        const char* target) {
  if (device_->name() == target) return Share(handle);
  const Tensor& tensor = FromHandle(handle);
  if (strict() && device_->size() > 1) return tensor->spec().status();
  PARDEV_ASSIGN_OR_RETURN(const Tensor value, CommonValue(tensor));
  TFE_TensorHandle* const first = ComponentTensor::Of(value).handle();
  if (IsResource(first)) return Share(first);
  // Under soft placement `target` may name no device. TensorFlow then picks
  // one, and moves the value there itself.
  Handle moved(api.TFE_TensorHandleCopyToDevice(first, context_, target,
                                                CallStatus().get()));
  return moved != nullptr ? std::move(moved) : Share(first);
}

absl::Status Adapter::Execute(const TFE_Op* op, int* count,
                              TFE_TensorHandle** outputs) {
  PARDEV_RETURN_IF_ERROR(fork_guard_.Check());
  const CallStatus call;
  const char* const name = api.TFE_OpGetName(op, call.get());
  absl::InlinedVector<TFE_TensorHandle*, 8> inputs(
      api.TFE_OpGetFlatInputCount(op, call.get()));
  for (size_t i = 0; i < inputs.size(); ++i) {
    inputs[i] = api.TFE_OpGetFlatInput(op, static_cast<int>(i), call.get());
  }
  PARDEV_ASSIGN_OR_RETURN(const OpTraits* traits, TraitsOf(name));
  const bool placed = *api.TFE_OpGetDevice(op, call.get()) != '\0';
  bool launched = false;
  const Request request = {name,
                           api.TFE_OpGetAttrs(op),
                           *count,
                           traits->may_block,
                           traits->has_collective,
                           &launched};
  absl::StatusOr<Tensors> routed =
      CheckAndRoute(request, *traits, inputs, placed);
  if (!routed.ok() && !launched && request.has_collective &&
      spans_processes()) {
    // The others must fail too, or their call would pair with our next one.
    Launch(request, {}, [&](Replica& /*replica*/, auto /*inputs*/) {
      return routed;
    }).IgnoreError();
  }
  PARDEV_ASSIGN_OR_RETURN(Tensors results, std::move(routed));
  if (std::cmp_greater(results.size(), *count)) {
    return absl::InvalidArgumentError(
        absl::StrCat(name, " has ", results.size(),
                     " outputs, but there is room for ", *count));
  }
  Handles handles;
  for (Tensor& result : results) {
    PARDEV_ASSIGN_OR_RETURN(
        handles.emplace_back(),
        ToHandle(context_, std::move(result), hooks_.on_uneven));
  }
  *count = static_cast<int>(handles.size());
  for (Handle& handle : handles) *outputs++ = handle.release();
  return absl::OkStatus();
}

absl::StatusOr<Tensors> Adapter::CheckAndRoute(const Request& request,
                                               const OpTraits& traits,
                                               Inputs inputs, bool placed) {
  if (strict() && !placed) {
    return absl::InternalError(absl::StrCat(
        request.name, " has an input on the strict device ", device_->name(),
        ", so it must be placed on the parallel device explicitly; run it in "
        "the device's scope, or unpack its inputs"));
  }
  // A replica's request to a worker would overtake those still being streamed.
  const SynchronousScope scope(context_, has_remote_);
  PARDEV_RETURN_IF_ERROR(scope.AwaitEarlierOps());
  return Route(request, traits, inputs);
}

absl::StatusOr<const OpTraits*> Adapter::TraitsOf(const char* name) {
  const std::scoped_lock lock(mutex_);
  auto found = traits_.find(name);
  if (found == traits_.end()) {
    PARDEV_ASSIGN_OR_RETURN(OpTraits traits, DescribeOp(context_, name));
    if (traits.may_block) PARDEV_RETURN_IF_ERROR(AwaitStreams());
    found = traits_.emplace(name, std::move(traits)).first;
  }
  return &found->second;
}

// TensorFlow streams a new function to its workers, and nothing waits for that.
// So this streams a tensor after it, and waits for the tensor.
absl::Status Adapter::AwaitStreams() {
  for (size_t i = 0; i < runners_.size(); ++i) {
    if (!ComponentAt(i).remote()) continue;
    PARDEV_ASSIGN_OR_RETURN(const Tensor marker,
                            MakeScalar(ComponentAt(i), 0.0F));
    PARDEV_RETURN_IF_ERROR(marker->shape().status());
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensors> Adapter::Route(const Request& request,
                                       const OpTraits& traits, Inputs inputs) {
  const auto only = [](absl::StatusOr<Tensor> one) -> absl::StatusOr<Tensors> {
    if (!one.ok()) return one.status();
    return Tensors{*std::move(one)};
  };
  switch (traits.role) {
    case Role::kPack:
      return only(Pack(inputs));
    case Role::kUnpack:
      return Unpack(inputs, request.max_outputs);
    case Role::kDeviceIds:
      return only(device_->DeviceIds());
    case Role::kCollective:
      return RunCollective(request, inputs);
    case Role::kReplica:
      return Launch(request, {}, [&](Replica& replica, auto /*inputs*/) {
        return only(runners_[replica.local_rank()]->MakeToken());
      });
    case Role::kConstant:
      if (inputs.size() == 1 && !Owns(inputs[0])) {
        return only(Mirror(inputs[0]));
      }
      break;
    case Role::kShape:
    case Role::kReshape:
    case Role::kSum: {
      if (!std::ranges::all_of(inputs, [&](auto* x) { return Owns(x); })) break;
      PARDEV_ASSIGN_OR_RETURN(const Tensors tensors, ToParallel(inputs));
      absl::StatusOr<Tensor> output =
          TryShortcut(traits.role, request.attributes, tensors);
      if (!output.ok() || *output != nullptr) return only(std::move(output));
      break;
    }
    default:
      break;
  }
  PARDEV_ASSIGN_OR_RETURN(const bool once,
                          MustRunOnce(request, traits, inputs));
  if (once) return RunOnce(request, inputs);
  return Launch(request, inputs, [&](Replica& replica, auto components) {
    return runners_[replica.local_rank()]->Execute(request, components,
                                                   replica);
  });
}

absl::StatusOr<Tensor> Adapter::Mirror(TFE_TensorHandle* handle) {
  Tensors replicas(device_->size());
  for (size_t i = 0; i < replicas.size(); ++i) {
    PARDEV_ASSIGN_OR_RETURN(replicas[i], ComponentAt(i).Adopt(handle));
  }
  return ParallelTensor::Create(*device_, std::move(replicas));
}

absl::StatusOr<Tensors> Adapter::ToParallel(Inputs inputs) {
  Tensors tensors;
  for (TFE_TensorHandle* const input : inputs) {
    if (Owns(input)) {
      tensors.push_back(FromHandle(input));
    } else if (strict()) {
      return NotPackedError(input);
    } else {
      PARDEV_ASSIGN_OR_RETURN(tensors.emplace_back(), Mirror(input));
    }
  }
  return tensors;
}

// In the words of TensorFlow's own device, which programs may match.
absl::Status Adapter::NotPackedError(TFE_TensorHandle* handle) {
  const Tensor tensor = ComponentAt(0).Wrap(Share(handle));
  PARDEV_ASSIGN_OR_RETURN(const Shape shape, tensor->shape());
  std::string summary = tensor->Summary();
  if (const size_t end = std::min(summary.find("..."), kMaxSummaryLength);
      end < summary.size()) {
    summary.replace(end, std::string::npos, "[...]");
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "the strict device ", device_->name(), " got TensorHandle(", summary,
      ", shape=", ShapeString(shape), ", dtype=", DTypeName(tensor->dtype()),
      "), which lives on ", DeviceOf(handle),
      ". First pack non-parallel tensors for each device"));
}

absl::StatusOr<Tensor> Adapter::Pack(Inputs inputs) {
  Tensors tensors(inputs.size());
  if (inputs.size() != device_->components().size()) {
    if (std::cmp_not_equal(inputs.size(), device_->size())) {
      return device_->Pack(tensors);  // For its error.
    }
    // One per replica: TensorFlow gives no op inputs on two custom devices.
    for (size_t i = 0; i < inputs.size(); ++i) {
      PARDEV_ASSIGN_OR_RETURN(tensors[i], ComponentAt(i).Adopt(inputs[i]));
    }
    return ParallelTensor::Create(*device_, std::move(tensors));
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    auto* plain = dynamic_cast<Component*>(device_->components()[i].get());
    if (DeviceRegistry::Get().Find(context_,
                                   std::string(DeviceOf(inputs[i])))) {
      tensors[i] = FromHandle(inputs[i]);
    } else if (plain != nullptr) {
      PARDEV_ASSIGN_OR_RETURN(tensors[i], plain->Adopt(inputs[i]));
    } else {
      tensors[i] = ComponentAt(0).Wrap(Share(inputs[i]));
    }
  }
  return device_->Pack(tensors);
}

absl::StatusOr<Tensors> Adapter::Unpack(Inputs inputs, int count) {
  const size_t components = device_->components().size();
  if (inputs.size() != 1 || std::cmp_not_equal(count, components)) {
    return absl::InvalidArgumentError(
        absl::StrCat(device_->name(), " unpacks one tensor into ", components,
                     ", not ", inputs.size(), " into ", count));
  }
  if (!Owns(inputs[0])) {
    return absl::InvalidArgumentError(
        absl::StrCat(device_->name(), " cannot unpack a tensor that lives on ",
                     DeviceOf(inputs[0])));
  }
  return device_->Unpack(FromHandle(inputs[0]));
}

// What exists once, a file or an ordinary variable, must be written once.
absl::StatusOr<bool> Adapter::MustRunOnce(const Request& request,
                                          const OpTraits& traits,
                                          Inputs inputs) {
  if (traits.role == Role::kWritesFiles) {
    if (inputs.empty()) return !strict();
    if (strict()) PARDEV_RETURN_IF_ERROR(ToParallel(inputs).status());
    return !Owns(inputs[0]) || CommonValue(FromHandle(inputs[0])).ok();
  }
  if (strict()) return false;
  bool has_own_resource = false;
  TFE_TensorHandle* written = nullptr;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!IsResource(inputs[i])) continue;
    if (Owns(inputs[i])) {
      has_own_resource = true;
    } else if (!traits.OnlyReads(i)) {
      written = inputs[i];
    }
  }
  if (written == nullptr || device_->size() == 1) return false;
  if (!has_own_resource) return true;
  return absl::InvalidArgumentError(absl::StrCat(
      request.name, " runs on every replica of ", device_->name(),
      ", and each might write a variable or another resource that exists once, "
      "on ",
      DeviceOf(written),
      "; create that in the device's scope, or else write it outside the "
      "function, as a summary must be"));
}

absl::StatusOr<Tensors> Adapter::RunOnce(const Request& request,
                                         Inputs inputs) {
  Tensors values;
  for (TFE_TensorHandle* const input : inputs) {
    absl::StatusOr<Tensor> value = Owns(input)
                                       ? CommonValue(FromHandle(input))
                                       : ComponentAt(0).Wrap(Share(input));
    if (!value.ok()) {
      return WithContext(
          value.status(),
          absl::StrCat(request.name,
                       " runs once, since it writes a file or a resource that "
                       "was not created in the device's scope"));
    }
    values.push_back(*std::move(value));
  }
  PARDEV_ASSIGN_OR_RETURN(Handles handles, ExecuteOnce(request, values));
  Tensors outputs;
  for (Handle& handle : handles) {
    if (IsResource(handle.get())) {
      outputs.push_back(ComponentAt(0).Wrap(std::move(handle)));
    } else {
      PARDEV_ASSIGN_OR_RETURN(outputs.emplace_back(), Mirror(handle.get()));
    }
  }
  return outputs;
}

absl::StatusOr<Handles> Adapter::ExecuteOnce(const Request& request,
                                             const Tensors& inputs) {
  if (!request.may_block) {
    const CallStatus call;
    const Owned<TFE_Op> op(api.TFE_NewOp(context_, request.name, call.get()));
    PARDEV_RETURN_IF_ERROR(call.status());
    api.TFE_OpAddAttrs(op.get(), request.attributes);
    return ExecuteOp(op.get(), inputs, request.max_outputs);
  }
  // On the first replica, where the timeout and cancellation reach it.
  Handles handles;
  const auto run = [&](Replica& replica,
                       auto /*inputs*/) -> absl::StatusOr<Tensors> {
    if (replica.local_rank() != 0) return Tensors();
    PARDEV_ASSIGN_OR_RETURN(const Tensors outputs,
                            runners_[0]->Execute(request, inputs, replica));
    for (const Tensor& output : outputs) {
      handles.push_back(Share(ComponentTensor::Of(output).handle()));
    }
    return Tensors();
  };
  PARDEV_RETURN_IF_ERROR(Launch(request, {}, run).status());
  return handles;
}

absl::StatusOr<Tensors> Adapter::RunCollective(Request request, Inputs inputs) {
  const CallStatus call;
  const Owned<Buffer> attributes(api.TF_NewBuffer());
  api.TFE_OpAttrsSerialize(request.attributes, attributes.get(), call.get());
  PARDEV_RETURN_IF_ERROR(call.status());
  PARDEV_ASSIGN_OR_RETURN(const Collective collective,
                          Collective::Parse(ProtoMessage(attributes->view()),
                                            kNameAttrListAttributes));
  // Only a kernel needs the replica's token.
  if (!inputs.empty() && IsResource(inputs.back())) inputs.remove_suffix(1);
  request.may_block =
      spans_processes() || device_->backend() != BackendKind::kSharedMemory;
  return Launch(request, inputs, [&](Replica& replica, auto components) {
    const SynchronousScope scope(context_, has_remote_);
    return collective.Run(replica, components);
  });
}

absl::StatusOr<Tensors> Adapter::Launch(const Request& request, Inputs inputs,
                                        OpBody body) {
  PARDEV_ASSIGN_OR_RETURN(const Tensors tensors, ToParallel(inputs));
  *request.launched = true;
  Op op = MakeOp(request.name, body);
  if (spans_processes()) {
    if (!request.has_collective) MakeLocal(op);
    // The processes compare names, and each numbers its functions for itself.
    const size_t end = op.name.find_last_not_of("0123456789");
    if (end != std::string::npos && op.name[end] == '_') op.name.resize(end);
  }
  if (!request.may_block || hooks_.interrupted == nullptr) {
    return device_->Execute(op, tensors);
  }
  Execution execution = device_->StartExecute(std::move(op), tensors);
  const auto wait_for = [&](absl::Duration slice) {
    return execution.WaitFor(slice);
  };
  if (WaitInterruptibly(wait_for, hooks_.interrupted)) return execution.Join();
  // The execution's destructor cancels it, and waits.
  return absl::CancelledError(absl::StrCat(request.name, " was interrupted"));
}

}  // namespace pardev::internal::tf
