#include "hosts/tensorflow/custom_ops.h"

#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"
#include "device_thread/errors.h"
#include "hosts/tensorflow/c_api.h"
#include "hosts/tensorflow/collective.h"
#include "hosts/tensorflow/component.h"
#include "hosts/tensorflow/gpu_handover.h"
#include "hosts/tensorflow/proto_message.h"
#include "hosts/tensorflow/replica_runner.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal::tf {
namespace {

using Specs = std::initializer_list<const char*>;

absl::Status DefineOp(const char* name, Specs inputs, const char* output,
                      Specs attributes) {
  TF_OpDefinitionBuilder* const op = api.TF_NewOpDefinitionBuilder(name);
  for (const char* spec : inputs) api.TF_OpDefinitionBuilderAddInput(op, spec);
  api.TF_OpDefinitionBuilderAddOutput(op, output);
  for (const char* spec : attributes) {
    api.TF_OpDefinitionBuilderAddAttr(op, spec);
  }
  api.TF_OpDefinitionBuilderSetIsStateful(op, true);
  api.TF_OpDefinitionBuilderSetShapeInferenceFunction(
      op, api.TF_ShapeInferenceContextSetUnknownShape);
  const CallStatus call;
  api.TF_RegisterOpDefinition(op, call.get());
  return call.status();
}

void* CreateKernel(TF_OpKernelConstruction* construction) {
  const CallStatus call;
  const absl::StatusOr<Collective*> kernel =
      CatchExceptions([&]() -> absl::StatusOr<Collective*> {
        const Owned<Buffer> node(
            api.TF_OpKernelConstruction_GetNodeDef(construction, call.get()));
        PARDEV_RETURN_IF_ERROR(call.status());
        PARDEV_ASSIGN_OR_RETURN(
            const Collective collective,
            Collective::Parse(ProtoMessage(node->view()), kNodeDefAttributes));
        return new Collective(collective);
      });
  if (Report(kernel.status(), call.get())) return *kernel;
  api.TF_OpKernelConstruction_Failure(construction, call.get());
  return nullptr;
}

absl::StatusOr<Owned<TF_Tensor>> InputOf(TF_OpKernelContext* context,
                                         int index) {
  const CallStatus call;
  TF_Tensor* input = nullptr;
  api.TF_GetInput(context, index, &input, call.get());
  PARDEV_RETURN_IF_ERROR(call.status());
  return Owned<TF_Tensor>(input);
}

// A handle that shares `tensor`, which is in the memory of `device`.
absl::StatusOr<Handle> AsHandle(Owned<TF_Tensor> tensor, TFE_Context* context,
                                const std::string& device) {
  TF_Tensor* const owner = tensor.release();
  Shape shape;
  for (int i = 0; i < api.TF_NumDims(owner); ++i)
    shape.push_back(api.TF_Dim(owner, i));
  const CallStatus call;
  Handle handle(api.TFE_NewTensorHandleFromDeviceMemory(
      context, device.c_str(), api.TF_TensorType(owner), shape.data(),
      static_cast<int>(shape.size()), api.TF_TensorData(owner),
      api.TF_TensorByteSize(owner), DeleteOwner<TF_Tensor>, owner, call.get()));
  PARDEV_RETURN_IF_ERROR(call.status());
  return handle;
}

// The value of `result` in the memory of `device`, as a kernel's output.
absl::StatusOr<Owned<TF_Tensor>> AsOutput(const ComponentTensor& result,
                                          const std::string& device) {
  if (absl::StrContains(device, "/device:CPU:")) return result.Resolve();
  PARDEV_ASSIGN_OR_RETURN(const TensorSpec spec, result.spec());
  PARDEV_ASSIGN_OR_RETURN(const size_t bytes, spec.ByteSize());
  PARDEV_ASSIGN_OR_RETURN(Handle handle, result.In(device));
  PARDEV_ASSIGN_OR_RETURN(void* const data, AddressOf(handle.get()));
  return Owned<TF_Tensor>(api.TF_NewTensor(
      result.type(), spec.shape.data(), static_cast<int>(spec.shape.size()),
      data, bytes, DeleteOwner<TFE_TensorHandle>, handle.release()));
}

absl::Status RunKernel(const Collective& collective,
                       TF_OpKernelContext* context, Replica& replica) {
  auto& component = static_cast<Component&>(replica.device());
  const SynchronousScope scope(component.context());
  const StringView name = api.TF_GetDeviceName(context);
  const std::string device(name.data, name.length);
  const int count = api.TF_NumOutputs(context);
  Tensors inputs;
  for (int i = 0; i < count; ++i) {
    PARDEV_ASSIGN_OR_RETURN(Owned<TF_Tensor> input, InputOf(context, i));
    PARDEV_ASSIGN_OR_RETURN(
        Handle handle, AsHandle(std::move(input), component.context(), device));
    inputs.push_back(component.Wrap(std::move(handle)));
  }
  PARDEV_ASSIGN_OR_RETURN(const Tensors outputs,
                          collective.Run(replica, inputs));
  const CallStatus call;
  for (int i = 0; i < count; ++i) {
    const ComponentTensor& result = ComponentTensor::Of(outputs[i]);
    // A root keeps its input, which TF_NewTensor would copy, on the host, if it
    // were unaligned.
    const bool kept =
        result.handle() == ComponentTensor::Of(inputs[i]).handle();
    PARDEV_ASSIGN_OR_RETURN(const Owned<TF_Tensor> output,
                            kept ? InputOf(context, i) : AsOutput(result, device));
    api.TF_SetOutput(context, i, output.get(), call.get());
    PARDEV_RETURN_IF_ERROR(call.status());
  }
  return absl::OkStatus();
}

// Before 2.22, a kernel's "done" callback points to a std::function that may
// be gone once the kernel has started.
bool DoneMayDangle() {
  static const bool kMayDangle = [] {
    const std::vector<absl::string_view> version =
        absl::StrSplit(api.TF_Version(), '.');
    int minor = 0;
    return version.size() > 1 && absl::SimpleAtoi(version[1], &minor) &&
           minor < 22;
  }();
  return kMayDangle;
}

// Returns what ends the kernel, to be called once, from any thread.
std::function<void()> TakeOver(TF_AsyncOpKernelDoneCallback* done) {
  if (!DoneMayDangle()) {
    return [done] { api.TF_RunAsyncOpKernelDoneCallback(done); };
  }
  std::function<void()> taken =
      std::exchange(*reinterpret_cast<std::function<void()>*>(done), [] {});
  api.TF_RunAsyncOpKernelDoneCallback(done);  // Frees it, if it is on the heap.
  return taken;
}

void ReportToKernel(const absl::Status& status, TF_OpKernelContext* context) {
  if (const CallStatus call; !Report(status, call.get())) {
    api.TF_OpKernelContext_Failure(context, call.get());
  }
}

void StartKernel(void* kernel, TF_OpKernelContext* context,
                 TF_AsyncOpKernelDoneCallback* callback) {
  const std::function<void()> done = TakeOver(callback);
  const auto run = [=](Replica& replica) {
    const absl::Status status = CatchExceptions([&] {
      return RunKernel(*static_cast<Collective*>(kernel), context, replica);
    });
    if (!status.ok()) replica.Fail(status);
    ReportToKernel(status, context);
    done();
  };
  const absl::Status started = CatchExceptions([&] {
    const CallStatus call;
    const Owned<Buffer> token(api.TF_NewBuffer());
    api.TF_GetSerializedResourceHandleProto(context, api.TF_NumOutputs(context),
                                            token.get(), call.get());
    PARDEV_RETURN_IF_ERROR(call.status());
    return ReplicaRunner::Schedule(
        ProtoMessage(token->view()).String(kResourceHandleName), run);
  });
  if (started.ok()) return;
  ReportToKernel(started, context);
  done();
}

absl::Status DefineKernel(const char* device_type) {
  TF_KernelBuilder* const builder = api.TF_NewAsyncKernelBuilder(
      kCollectiveOp, device_type, CreateKernel, StartKernel,
      [](void* kernel) { delete static_cast<Collective*>(kernel); });
  api.TF_KernelBuilder_HostMemory(builder, "replica");
  const CallStatus call;
  api.TF_RegisterKernelBuilder(kCollectiveOp, builder, call.get());
  return call.status();
}

absl::Status AllocateBytes(TF_OpKernelContext* context) {
  PARDEV_ASSIGN_OR_RETURN(const Owned<TF_Tensor> input, InputOf(context, 0));
  const auto* size =
      static_cast<const int64_t*>(api.TF_TensorData(input.get()));
  if (api.TF_TensorElementCount(input.get()) != 1 || *size < 0) {
    return absl::InvalidArgumentError("the size must be one number of bytes");
  }
  const CallStatus call;
  const Owned<TF_Tensor> output(api.TF_AllocateOutput(
      context, 0, Type::kUint8, size, 1, *size, call.get()));
  return call.status();
}

absl::Status DefineAllocate() {
  PARDEV_RETURN_IF_ERROR(
      DefineOp(kAllocateOp, {"size: int64"}, "bytes: uint8", {}));
  TF_KernelBuilder* const builder = api.TF_NewKernelBuilder(
      kAllocateOp, "GPU", nullptr,
      [](void* /*kernel*/, TF_OpKernelContext* context) {
        ReportToKernel(CatchExceptions([&] { return AllocateBytes(context); }),
                       context);
      },
      nullptr);
  api.TF_KernelBuilder_HostMemory(builder, "size");
  const CallStatus call;
  api.TF_RegisterKernelBuilder(kAllocateOp, builder, call.get());
  return call.status();
}

absl::Status DefineAll() {
  PARDEV_RETURN_IF_ERROR(DefineAllocate());
  PARDEV_RETURN_IF_ERROR(DefineOp("PardevPack", {"components: N * T"},
                                  "packed: T", {"N: int", "T: type"}));
  PARDEV_RETURN_IF_ERROR(DefineOp("PardevUnpack", {"packed: T"},
                                  "components: N * T", {"N: int", "T: type"}));
  PARDEV_RETURN_IF_ERROR(DefineOp("PardevDeviceIds", {}, "ids: int32", {}));
  PARDEV_RETURN_IF_ERROR(
      DefineOp("PardevReplica", {}, "replica: resource", {}));
  PARDEV_RETURN_IF_ERROR(
      DefineOp(kCollectiveOp, {"inputs: T", "replica: resource"}, "outputs: T",
               {"T: list(type)", "kind: string", "reduction: string = 'sum'",
                "root: int = 0", "group: string = ''"}));
  PARDEV_RETURN_IF_ERROR(DefineKernel("CPU"));
  return DefineKernel("GPU");
}

}  // namespace

absl::Status RegisterCustomOps() {
  static const auto* const outcome = new absl::Status(DefineAll());
  return *outcome;
}

}  // namespace pardev::internal::tf
