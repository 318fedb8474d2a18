// The part of TensorFlow's C API that the adapter uses, found at run time. So
// pardev builds without TensorFlow, and never loads a second copy of it.

#ifndef PARDEV_HOSTS_TENSORFLOW_C_API_H_
#define PARDEV_HOSTS_TENSORFLOW_C_API_H_

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

struct TFE_CancellationManager;
struct TFE_Context;
struct TFE_Executor;
struct TFE_Op;
struct TFE_OpAttrs;
struct TFE_TensorHandle;
struct TF_AsyncOpKernelDoneCallback;
struct TF_KernelBuilder;
struct TF_OpDefinitionBuilder;
struct TF_OpKernelConstruction;
struct TF_OpKernelContext;
struct TF_ShapeInferenceContext;
struct TF_Tensor;
struct TSL_Status;

namespace pardev::internal::tf {

// The TFE_CUSTOM_DEVICE_VERSION whose layout the two tables below have.
inline constexpr int kStructVersion = 4;

// TF_DataType. Other values pass through.
enum class Type : int {
  kFloat32 = 1,
  kFloat64 = 2,
  kInt32 = 3,
  kUint8 = 4,
  kInt16 = 5,
  kInt8 = 6,
  kString = 7,
  kComplex64 = 8,
  kInt64 = 9,
  kBool = 10,
  kBFloat16 = 14,
  kUint16 = 17,
  kComplex128 = 18,
  kFloat16 = 19,
  kResource = 20,
  kVariant = 21,
  kUint32 = 22,
  kUint64 = 23,
  kFloat8E5M2 = 24,
  kFloat8E4M3Fn = 25,
  kFloat8E4M3Fnuz = 26,
  kFloat8E4M3B11Fnuz = 27,
  kFloat8E5M2Fnuz = 28,
};

// TF_Buffer.
struct Buffer {
  absl::string_view view() const {
    return {static_cast<const char*>(data), length};
  }

  const void* data;
  size_t length;
  void (*deallocate)(void*, size_t);
};

// TF_StringView.
struct StringView {
  const char* data;
  size_t length;
};

// TFE_CustomDevice. The last argument of each is the device's own pointer.
struct DeviceCallbacks {
  int version = kStructVersion;
  TFE_TensorHandle* (*copy_on)(TFE_Context*, TFE_TensorHandle*, TSL_Status*,
                               void*);
  TFE_TensorHandle* (*copy_off)(TFE_Context*, TFE_TensorHandle*, const char*,
                                TSL_Status*, void*);
  void (*execute)(const TFE_Op*, int*, TFE_TensorHandle**, TSL_Status*, void*);
  void (*destroy)(void*);
  void (*unused_pack)() = nullptr;
  void (*unused_shall_pin)() = nullptr;
};

// TFE_CustomDeviceTensorHandleMethods.
struct HandleCallbacks {
  int version = kStructVersion;
  int (*rank)(void*, TSL_Status*);
  int64_t (*dimension)(void*, int, TSL_Status*);
  void (*destroy)(void*);
  Buffer* (*summarize)(void*, TSL_Status*);
};

// X(result, name, parameters...) for each function.
// clang-format off
#define PARDEV_TENSORFLOW_FUNCTIONS(X)                                         \
  X(const char*, TF_Version, void)                                             \
  X(TSL_Status*, TF_NewStatus, void)                                           \
  X(void, TF_DeleteStatus, TSL_Status*)                                        \
  X(void, TF_SetStatus, TSL_Status*, int, const char*)                         \
  X(int, TF_GetCode, const TSL_Status*)                                        \
  X(const char*, TF_Message, const TSL_Status*)                                \
  X(Buffer*, TF_NewBuffer, void)                                               \
  X(Buffer*, TF_NewBufferFromString, const void*, size_t)                      \
  X(void, TF_DeleteBuffer, Buffer*)                                            \
  X(TF_Tensor*, TF_NewTensor, Type, const int64_t*, int, void*, size_t,        \
    void (*)(void*, size_t, void*), void*)                                     \
  X(void, TF_DeleteTensor, TF_Tensor*)                                         \
  X(Type, TF_TensorType, const TF_Tensor*)                                     \
  X(int, TF_NumDims, const TF_Tensor*)                                         \
  X(int64_t, TF_Dim, const TF_Tensor*, int)                                    \
  X(void*, TF_TensorData, const TF_Tensor*)                                    \
  X(size_t, TF_TensorByteSize, const TF_Tensor*)                               \
  X(int64_t, TF_TensorElementCount, const TF_Tensor*)                          \
  X(const char*, TF_StringGetDataPointer, const void*)                         \
  X(size_t, TF_StringGetSize, const void*)                                     \
  X(TFE_TensorHandle*, TFE_NewTensorHandle, const TF_Tensor*, TSL_Status*)     \
  X(TFE_TensorHandle*, TFE_NewTensorHandleFromDeviceMemory, TFE_Context*,      \
    const char*, Type, const int64_t*, int, void*, size_t,                     \
    void (*)(void*, size_t, void*), void*, TSL_Status*)                        \
  X(TFE_TensorHandle*, TFE_NewCustomDeviceTensorHandle, TFE_Context*,          \
    const char*, Type, void*, HandleCallbacks, TSL_Status*)                    \
  X(void, TFE_DeleteTensorHandle, TFE_TensorHandle*)                           \
  X(Type, TFE_TensorHandleDataType, TFE_TensorHandle*)                         \
  X(int, TFE_TensorHandleNumDims, TFE_TensorHandle*, TSL_Status*)              \
  X(int64_t, TFE_TensorHandleDim, TFE_TensorHandle*, int, TSL_Status*)         \
  X(const char*, TFE_TensorHandleDeviceName, TFE_TensorHandle*, TSL_Status*)   \
  X(const char*, TFE_TensorHandleBackingDeviceName, TFE_TensorHandle*,         \
    TSL_Status*)                                                               \
  X(void*, TFE_TensorHandleDevicePointer, TFE_TensorHandle*, TSL_Status*)      \
  X(TF_Tensor*, TFE_TensorHandleResolve, TFE_TensorHandle*, TSL_Status*)       \
  X(TFE_TensorHandle*, TFE_TensorHandleCopySharingTensor, TFE_TensorHandle*,   \
    TSL_Status*)                                                               \
  X(TFE_TensorHandle*, TFE_TensorHandleCopyToDevice, TFE_TensorHandle*,        \
    TFE_Context*, const char*, TSL_Status*)                                    \
  X(TFE_Op*, TFE_NewOp, TFE_Context*, const char*, TSL_Status*)                \
  X(void, TFE_DeleteOp, TFE_Op*)                                               \
  X(void, TFE_OpReset, TFE_Op*, const char*, const char*, TSL_Status*)         \
  X(const char*, TFE_OpGetName, const TFE_Op*, TSL_Status*)                    \
  X(const char*, TFE_OpGetDevice, const TFE_Op*, TSL_Status*)                  \
  X(int, TFE_OpGetFlatInputCount, const TFE_Op*, TSL_Status*)                  \
  X(TFE_TensorHandle*, TFE_OpGetFlatInput, const TFE_Op*, int, TSL_Status*)    \
  X(void, TFE_OpAddInput, TFE_Op*, TFE_TensorHandle*, TSL_Status*)             \
  X(const TFE_OpAttrs*, TFE_OpGetAttrs, const TFE_Op*)                         \
  X(void, TFE_OpAddAttrs, TFE_Op*, const TFE_OpAttrs*)                         \
  X(void, TFE_OpAttrsSerialize, const TFE_OpAttrs*, Buffer*, TSL_Status*)      \
  X(void, TFE_OpSetAttrString, TFE_Op*, const char*, const void*, size_t)      \
  X(void, TFE_OpSetAttrType, TFE_Op*, const char*, Type)                       \
  X(void, TFE_OpSetAttrShape, TFE_Op*, const char*, const int64_t*, int,       \
    TSL_Status*)                                                               \
  X(void, TFE_OpSetCancellationManager, TFE_Op*, TFE_CancellationManager*,     \
    TSL_Status*)                                                               \
  X(void, TFE_Execute, TFE_Op*, TFE_TensorHandle**, int*, TSL_Status*)         \
  X(TFE_CancellationManager*, TFE_NewCancellationManager, void)                \
  X(void, TFE_DeleteCancellationManager, TFE_CancellationManager*)             \
  X(void, TFE_CancellationManagerStartCancel, TFE_CancellationManager*)        \
  X(TFE_Executor*, TFE_NewExecutor, bool, bool, int)                           \
  X(void, TFE_DeleteExecutor, TFE_Executor*)                                   \
  X(bool, TFE_ExecutorIsAsync, TFE_Executor*)                                  \
  X(void, TFE_ExecutorWaitForAllPendingNodes, TFE_Executor*, TSL_Status*)      \
  X(TFE_Executor*, TFE_ContextGetExecutorForThread, TFE_Context*)              \
  X(void, TFE_ContextSetExecutorForThread, TFE_Context*, TFE_Executor*)        \
  X(unsigned char, TFE_ContextHasFunction, TFE_Context*, const char*)          \
  X(void, TFE_ContextGetFunctionDef, TFE_Context*, const char*, Buffer*,       \
    TSL_Status*)                                                               \
  X(void, TFE_HostAddressSpace, TFE_Context*, Buffer*)                         \
  X(void, TFE_RegisterCustomDevice, TFE_Context*, DeviceCallbacks,             \
    const char*, void*, TSL_Status*)                                           \
  X(TF_OpDefinitionBuilder*, TF_NewOpDefinitionBuilder, const char*)           \
  X(void, TF_OpDefinitionBuilderAddAttr, TF_OpDefinitionBuilder*, const char*) \
  X(void, TF_OpDefinitionBuilderAddInput, TF_OpDefinitionBuilder*,             \
    const char*)                                                               \
  X(void, TF_OpDefinitionBuilderAddOutput, TF_OpDefinitionBuilder*,            \
    const char*)                                                               \
  X(void, TF_OpDefinitionBuilderSetIsStateful, TF_OpDefinitionBuilder*, bool)  \
  X(void, TF_OpDefinitionBuilderSetShapeInferenceFunction,                     \
    TF_OpDefinitionBuilder*, void (*)(TF_ShapeInferenceContext*, TSL_Status*)) \
  X(void, TF_ShapeInferenceContextSetUnknownShape, TF_ShapeInferenceContext*,  \
    TSL_Status*)                                                               \
  X(void, TF_RegisterOpDefinition, TF_OpDefinitionBuilder*, TSL_Status*)       \
  X(TF_KernelBuilder*, TF_NewKernelBuilder, const char*, const char*,          \
    void* (*)(TF_OpKernelConstruction*), void (*)(void*, TF_OpKernelContext*), \
    void (*)(void*))                                                           \
  X(TF_KernelBuilder*, TF_NewAsyncKernelBuilder, const char*, const char*,     \
    void* (*)(TF_OpKernelConstruction*),                                       \
    void (*)(void*, TF_OpKernelContext*, TF_AsyncOpKernelDoneCallback*),       \
    void (*)(void*))                                                           \
  X(void, TF_KernelBuilder_HostMemory, TF_KernelBuilder*, const char*)         \
  X(void, TF_RegisterKernelBuilder, const char*, TF_KernelBuilder*,            \
    TSL_Status*)                                                               \
  X(Buffer*, TF_OpKernelConstruction_GetNodeDef, TF_OpKernelConstruction*,     \
    TSL_Status*)                                                               \
  X(void, TF_OpKernelConstruction_Failure, TF_OpKernelConstruction*,           \
    TSL_Status*)                                                               \
  X(int, TF_NumOutputs, TF_OpKernelContext*)                                   \
  X(StringView, TF_GetDeviceName, TF_OpKernelContext*)                         \
  X(TF_Tensor*, TF_AllocateOutput, TF_OpKernelContext*, int, Type,             \
    const int64_t*, int, size_t, TSL_Status*)                                  \
  X(void, TF_GetInput, TF_OpKernelContext*, int, TF_Tensor**, TSL_Status*)     \
  X(void, TF_SetOutput, TF_OpKernelContext*, int, const TF_Tensor*,            \
    TSL_Status*)                                                               \
  X(void, TF_GetSerializedResourceHandleProto, TF_OpKernelContext*, int,       \
    Buffer*, TSL_Status*)                                                      \
  X(void, TF_OpKernelContext_Failure, TF_OpKernelContext*, TSL_Status*)        \
  X(void, TF_RunAsyncOpKernelDoneCallback, TF_AsyncOpKernelDoneCallback*)
// clang-format on

struct Api {
#define PARDEV_DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
  // NOLINTNEXTLINE(readability-identifier-naming): TensorFlow's own names.
  PARDEV_TENSORFLOW_FUNCTIONS(PARDEV_DECLARE)
#undef PARDEV_DECLARE
};

// Filled in once BindApi has succeeded, and constant from then on.
extern Api api;

// FAILED_PRECONDITION if the process has not loaded a TensorFlow that has all
// of those functions. Thread-safe, and may be tried again.
absl::Status BindApi();

struct Deleter {
  void operator()(TSL_Status* status) const { api.TF_DeleteStatus(status); }
  void operator()(Buffer* buffer) const { api.TF_DeleteBuffer(buffer); }
  void operator()(TF_Tensor* tensor) const { api.TF_DeleteTensor(tensor); }
  void operator()(TFE_Op* op) const { api.TFE_DeleteOp(op); }
  void operator()(TFE_Executor* owned) const { api.TFE_DeleteExecutor(owned); }
  void operator()(TFE_TensorHandle* handle) const {
    api.TFE_DeleteTensorHandle(handle);
  }
  void operator()(TFE_CancellationManager* manager) const {
    api.TFE_DeleteCancellationManager(manager);
  }
};

template <typename T>
using Owned = std::unique_ptr<T, Deleter>;
using Handle = Owned<TFE_TensorHandle>;

// The deallocator of a tensor whose memory belongs to `owner`, a T.
template <typename T>
void DeleteOwner(void* /*data*/, size_t /*bytes*/, void* owner) {
  Deleter()(static_cast<T*>(owner));
}

// The status argument of a C call.
class CallStatus {
 public:
  TSL_Status* get() const { return status_.get(); }
  bool ok() const { return api.TF_GetCode(get()) == 0; }
  absl::Status status() const;

 private:
  Owned<TSL_Status> status_{api.TF_NewStatus()};
};

// Hands `status` to TensorFlow, and returns whether it is OK.
bool Report(const absl::Status& status, TSL_Status* destination);

}  // namespace pardev::internal::tf

#endif  // PARDEV_HOSTS_TENSORFLOW_C_API_H_
