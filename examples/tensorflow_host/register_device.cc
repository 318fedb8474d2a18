// Registers two of TensorFlow's CPUs as one device, through its C API, and runs
// an op and an all-reduce there.

#include <cstdlib>
#include <cstring>
#include <iostream>
#include <memory>
#include <vector>

#include "pardev/hosts/tensorflow/tensorflow_device.h"
#include "tensorflow/c/c_api_experimental.h"
#include "tensorflow/c/eager/c_api.h"
#include "tensorflow/c/eager/c_api_experimental.h"

namespace {

constexpr char kDevice[] = "/job:localhost/replica:0/task:0/device:CUSTOM:0";

using Handle = std::shared_ptr<TFE_TensorHandle>;

// The status argument of a call, which ends the program if that call fails.
class OrExit {
 public:
  ~OrExit() {
    if (TF_GetCode(status_) != TF_OK) {
      std::cerr << TF_Message(status_) << '\n';
      std::exit(1);
    }
    TF_DeleteStatus(status_);
  }

  TF_Status* get() const { return status_; }

 private:
  TF_Status* status_ = TF_NewStatus();
};

std::shared_ptr<TFE_Context> CreateContextWithTwoCpus() {
  TF_Buffer* config = TF_CreateConfig(/*enable_xla_compilation=*/0,
                                      /*gpu_memory_allow_growth=*/1,
                                      /*num_cpu_devices=*/2);
  TFE_ContextOptions* options = TFE_NewContextOptions();
  TFE_ContextOptionsSetConfig(options, config->data, config->length,
                              OrExit().get());
  TFE_Context* context = TFE_NewContext(options, OrExit().get());
  TFE_DeleteContextOptions(options);
  TF_DeleteBuffer(config);
  return {context, TFE_DeleteContext};
}

Handle MakeScalar(float value) {
  TF_Tensor* tensor = TF_AllocateTensor(TF_FLOAT, nullptr, 0, sizeof(value));
  std::memcpy(TF_TensorData(tensor), &value, sizeof(value));
  TFE_TensorHandle* handle = TFE_NewTensorHandle(tensor, OrExit().get());
  TF_DeleteTensor(tensor);
  return {handle, TFE_DeleteTensorHandle};
}

float ReadScalar(const Handle& handle) {
  TF_Tensor* tensor = TFE_TensorHandleResolve(handle.get(), OrExit().get());
  const float value = *static_cast<const float*>(TF_TensorData(tensor));
  TF_DeleteTensor(tensor);
  return value;
}

// Runs an op on the parallel device. `kind` is a collective's attribute.
std::vector<Handle> Run(TFE_Context* context, const char* name,
                        const std::vector<Handle>& inputs, int output_count,
                        const char* kind = nullptr) {
  TFE_Op* op = TFE_NewOp(context, name, OrExit().get());
  TFE_OpSetDevice(op, kDevice, OrExit().get());
  if (kind != nullptr) TFE_OpSetAttrString(op, "kind", kind, std::strlen(kind));
  for (const Handle& input : inputs) {
    TFE_OpAddInput(op, input.get(), OrExit().get());
  }
  std::vector<TFE_TensorHandle*> results(output_count);
  TFE_Execute(op, results.data(), &output_count, OrExit().get());
  TFE_DeleteOp(op);
  std::vector<Handle> outputs;
  outputs.reserve(results.size());
  for (TFE_TensorHandle* result : results) {
    outputs.emplace_back(result, TFE_DeleteTensorHandle);
  }
  return outputs;
}

}  // namespace

int main() {
  const std::shared_ptr<TFE_Context> owner = CreateContextWithTwoCpus();
  TFE_Context* context = owner.get();
  const auto device =
      pardev::RegisterTensorFlowDevice(context, TFE_CUSTOM_DEVICE_VERSION,
                                       {"CPU:0", "CPU:1"}, {.name = kDevice});
  if (!device.ok()) {
    std::cerr << device.status() << '\n';
    return 1;
  }

  const auto x = Run(context, "PardevPack", {MakeScalar(3), MakeScalar(4)}, 1);
  const auto squares = Run(context, "Square", x, 1);
  const auto parts = Run(context, "PardevUnpack", squares, 2);
  std::cout << "squares: " << ReadScalar(parts[0]) << " and "
            << ReadScalar(parts[1]) << '\n';

  // Equal components read as one value.
  const auto sum = Run(context, "PardevCollective", squares, 1, "all_reduce");
  std::cout << "sum: " << ReadScalar(sum[0]) << '\n';
}
