#include "hosts/tensorflow/parallel_handle.h"

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "device_thread/errors.h"
#include "hosts/tensorflow/c_api.h"
#include "hosts/tensorflow/component.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/parallel_tensor.h"

namespace pardev::internal::tf {
namespace {

// What a custom handle points to.
class Payload {
 public:
  Payload(Tensor tensor, UnevenShapeHook on_uneven)
      : tensor_(std::move(tensor)), on_uneven_(on_uneven) {}

  const Tensor& tensor() const { return tensor_; }

  // Null, with the error in `status`, if there is no shape.
  const Shape* shape(TSL_Status* status) {
    std::call_once(once_, [this] {
      shape_ = CatchExceptions([this] { return FindShape(); });
    });
    return Report(shape_->status(), status) ? &**shape_ : nullptr;
  }

 private:
  absl::StatusOr<Shape> FindShape() const {
    PARDEV_ASSIGN_OR_RETURN(Shape shape, tensor_->shape());
    if (on_uneven_ == nullptr || std::ranges::count(shape, -1) == 0) {
      return shape;
    }
    return on_uneven_(*ParallelTensor::From(tensor_), std::move(shape));
  }

  const Tensor tensor_;
  const UnevenShapeHook on_uneven_;
  std::once_flag once_;
  std::optional<absl::StatusOr<Shape>> shape_;
};

int Rank(void* payload, TSL_Status* status) {
  const Shape* shape = static_cast<Payload*>(payload)->shape(status);
  return shape == nullptr ? -1 : static_cast<int>(shape->size());
}

int64_t Dimension(void* payload, int index, TSL_Status* status) {
  const Shape* shape = static_cast<Payload*>(payload)->shape(status);
  if (shape == nullptr) return -1;
  if (index >= 0 && std::cmp_less(index, shape->size())) return (*shape)[index];
  Report(absl::InvalidArgumentError(absl::StrCat(
             "a tensor of rank ", shape->size(), " has no dimension ", index)),
         status);
  return -1;
}

Buffer* Summarize(void* payload, TSL_Status* status) {
  const absl::StatusOr<std::string> text =
      CatchExceptions([&]() -> absl::StatusOr<std::string> {
        return static_cast<Payload*>(payload)->tensor()->Summary();
      });
  if (!Report(text.status(), status)) return nullptr;
  return api.TF_NewBufferFromString(text->data(), text->size());
}

constexpr HandleCallbacks kHandleCallbacks = {
    .rank = Rank,
    .dimension = Dimension,
    .destroy = [](void* payload) { delete static_cast<Payload*>(payload); },
    .summarize = Summarize};

}  // namespace

absl::StatusOr<Handle> ToHandle(TFE_Context* context, Tensor tensor,
                                UnevenShapeHook on_uneven) {
  const ParallelTensor* parallel = ParallelTensor::From(tensor);
  if (parallel == nullptr) return Share(ComponentTensor::Of(tensor).handle());
  // ParallelTensor cannot tell one opaque type from another.
  const Type type = ComponentTensor::Of(parallel->replicas()[0]).type();
  for (const Tensor& replica : parallel->replicas().subspan(1)) {
    if (ComponentTensor::Of(replica).type() != type) {
      return absl::InternalError(
          "the components of a parallel tensor must have the same dtype");
    }
  }
  const CallStatus call;
  const char* device = parallel->device()->name().c_str();
  Handle handle(api.TFE_NewCustomDeviceTensorHandle(
      context, device, type, new Payload(std::move(tensor), on_uneven),
      kHandleCallbacks, call.get()));
  PARDEV_RETURN_IF_ERROR(call.status());
  return handle;
}

const Tensor& FromHandle(TFE_TensorHandle* handle) {
  return static_cast<Payload*>(
             api.TFE_TensorHandleDevicePointer(handle, CallStatus().get()))
      ->tensor();
}

absl::StatusOr<Tensor> CommonValue(const Tensor& tensor) {
  const absl::Span<const Tensor> replicas =
      ParallelTensor::From(tensor)->replicas();
  const ComponentTensor& first = ComponentTensor::Of(replicas[0]);
  const auto refuse = [&](const std::string& reason) {
    return absl::UnimplementedError(
        absl::StrCat("a tensor of ", tensor->device()->name(),
                     " cannot be read as one value: ", reason));
  };
  if (replicas.size() > 1 &&
      (first.type() == Type::kResource || first.type() == Type::kVariant)) {
    return refuse(
        "it is a variable, a dataset or the like, of which each replica has "
        "its own; use it in the device's scope, or unpack it");
  }
  for (const Tensor& replica : replicas.subspan(1)) {
    PARDEV_ASSIGN_OR_RETURN(const bool equal,
                            first.Equals(ComponentTensor::Of(replica)));
    if (!equal) {
      return refuse(absl::StrCat(
          "its components differ (", first.Summary(), " on ",
          first.device()->name(), " and ", replica->Summary(), " on ",
          replica->device()->name(),
          "); unpack it, or make them equal with all_reduce or broadcast"));
    }
  }
  return replicas[0];
}

}  // namespace pardev::internal::tf
