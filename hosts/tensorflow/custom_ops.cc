#include "hosts/tensorflow/custom_ops.h"

#include <functional>
#include <initializer_list>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"
#include "device_thread/errors.h"
#include "hosts/tensorflow/c_api.h"
#include "hosts/tensorflow/collective.h"
#include "hosts/tensorflow/component.h"
#include "hosts/tensorflow/proto_message.h"
#include "hosts/tensorflow/replica_runner.h"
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

absl::Status RunKernel(const Collective& collective,
                       TF_OpKernelContext* context, Replica& replica) {
  auto& component = static_cast<Component&>(replica.device());
  const SynchronousScope scope(component.context());
  const CallStatus call;
  const int count = api.TF_NumOutputs(context);
  Tensors inputs;
  for (int i = 0; i < count; ++i) {
    TF_Tensor* input = nullptr;
    api.TF_GetInput(context, i, &input, call.get());
    PARDEV_RETURN_IF_ERROR(call.status());
    const Owned<TF_Tensor> owned(input);
    Handle handle(api.TFE_NewTensorHandle(input, call.get()));
    PARDEV_RETURN_IF_ERROR(call.status());
    inputs.push_back(component.Wrap(std::move(handle)));
  }
  PARDEV_ASSIGN_OR_RETURN(const Tensors outputs,
                          collective.Run(replica, inputs));
  for (int i = 0; i < count; ++i) {
    PARDEV_ASSIGN_OR_RETURN(const Owned<TF_Tensor> output,
                            ComponentTensor::Of(outputs[i]).Resolve());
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
  for (const char* argument : {"inputs", "replica", "outputs"}) {
    api.TF_KernelBuilder_HostMemory(builder, argument);
  }
  const CallStatus call;
  api.TF_RegisterKernelBuilder(kCollectiveOp, builder, call.get());
  return call.status();
}

absl::Status DefineAll() {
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
