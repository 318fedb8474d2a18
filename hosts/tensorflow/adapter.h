#ifndef PARDEV_HOSTS_TENSORFLOW_ADAPTER_H_
#define PARDEV_HOSTS_TENSORFLOW_ADAPTER_H_

#include <cstddef>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "device_thread/fork_guard.h"
#include "hosts/tensorflow/c_api.h"
#include "hosts/tensorflow/component.h"
#include "hosts/tensorflow/op_traits.h"
#include "hosts/tensorflow/parallel_handle.h"
#include "hosts/tensorflow/replica_runner.h"
#include "pardev/parallel_device/parallel_device.h"

namespace pardev::internal::tf {

// What a language binding may add. Either may be null.
struct Hooks {
  // Polled on the calling thread while an op blocks. True makes it CANCELLED.
  bool (*interrupted)() = nullptr;
  UnevenShapeHook on_uneven = nullptr;
};

// Answers TensorFlow's custom device callbacks with a ParallelDevice, whose
// replicas are Components. Thread-safe.
class Adapter {
 public:
  Adapter(TFE_Context* context, std::shared_ptr<ParallelDevice> device,
          Hooks hooks);
  Adapter(const Adapter&) = delete;
  Adapter& operator=(const Adapter&) = delete;
  ~Adapter();

  absl::StatusOr<Handle> CopyOn(TFE_TensorHandle* handle);
  absl::StatusOr<Handle> CopyOff(TFE_TensorHandle* handle, const char* target);

  // Blocks. `count` is the room in `outputs`, and becomes the number of handles
  // there, which the caller owns.
  absl::Status Execute(const TFE_Op* op, int* count,
                       TFE_TensorHandle** outputs);

 private:
  using Inputs = absl::Span<TFE_TensorHandle* const>;

  bool strict() const { return device_->options().strict; }
  bool spans_processes() const {
    return device_->global_size() > device_->size();
  }
  bool Owns(TFE_TensorHandle* handle) const;
  Component& ComponentAt(size_t replica) const {
    return static_cast<Component&>(*device_->replica_devices()[replica]);
  }

  absl::StatusOr<const OpTraits*> TraitsOf(const char* name);
  absl::Status AwaitStreams();
  absl::StatusOr<Tensors> CheckAndRoute(const Request& request,
                                        const OpTraits& traits, Inputs inputs,
                                        bool placed);
  absl::StatusOr<Handles> ExecuteOnce(const Request& request,
                                      const Tensors& inputs);
  absl::StatusOr<Tensors> Route(const Request& request, const OpTraits& traits,
                                Inputs inputs);
  absl::StatusOr<Tensor> Mirror(TFE_TensorHandle* handle);
  absl::StatusOr<Tensors> ToParallel(Inputs inputs);
  absl::Status NotPackedError(TFE_TensorHandle* handle);
  absl::StatusOr<Tensor> Pack(Inputs inputs);
  absl::StatusOr<Tensors> Unpack(Inputs inputs, int count);
  absl::StatusOr<bool> MustRunOnce(const Request& request,
                                   const OpTraits& traits, Inputs inputs);
  absl::StatusOr<Tensors> RunOnce(const Request& request, Inputs inputs);
  absl::StatusOr<Tensors> RunCollective(Request request, Inputs inputs);
  absl::StatusOr<Tensors> Launch(const Request& request, Inputs inputs,
                                 OpBody body);

  const ForkGuard fork_guard_;
  TFE_Context* const context_;
  const std::shared_ptr<ParallelDevice> device_;
  const Hooks hooks_;
  std::vector<std::unique_ptr<ReplicaRunner>> runners_;  // By local rank.
  bool has_remote_ = false;

  std::mutex mutex_;
  std::unordered_map<std::string, OpTraits> traits_;  // Guarded by mutex_.
};

}  // namespace pardev::internal::tf

#endif  // PARDEV_HOSTS_TENSORFLOW_ADAPTER_H_
