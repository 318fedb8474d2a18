#include "hosts/tensorflow/shortcuts.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "hosts/tensorflow/c_api.h"
#include "hosts/tensorflow/proto_message.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/parallel_tensor.h"

namespace pardev::internal::tf {
namespace {

absl::StatusOr<Tensor> ShapeOf(const ParallelTensor& input,
                               const TFE_OpAttrs* attributes) {
  const CallStatus call;
  const Owned<Buffer> bytes(api.TF_NewBuffer());
  api.TFE_OpAttrsSerialize(attributes, bytes.get(), call.get());
  PARDEV_RETURN_IF_ERROR(call.status());
  const uint64_t type = ProtoMessage(bytes->view())
                            .MapValue(kNameAttrListAttributes, "out_type")
                            .Integer(kAttrValueType);
  if (type != static_cast<uint64_t>(Type::kInt32)) return nullptr;
  Tensors shapes;
  for (const Tensor& replica : input.replicas()) {
    PARDEV_ASSIGN_OR_RETURN(const Shape shape, replica->shape());
    if (!std::ranges::all_of(shape, [](int64_t n) { return n < INT32_MAX; })) {
      return nullptr;
    }
    PARDEV_ASSIGN_OR_RETURN(
        Allocation output,
        replica->device()->Allocate(
            {DType::kInt32, {static_cast<int64_t>(shape.size())}}));
    std::ranges::copy(shape, static_cast<int32_t*>(output.data));
    shapes.push_back(std::move(output.tensor));
  }
  return ParallelTensor::Create(input.parallel_device(), std::move(shapes));
}

// Whether `list` is a vector of int32 that equals `expected`.
absl::StatusOr<bool> Holds(const Tensor& list, const Shape& expected) {
  PARDEV_ASSIGN_OR_RETURN(const Shape shape, list->shape());
  if (list->dtype() != DType::kInt32 || shape.size() != 1 ||
      std::cmp_not_equal(shape[0], expected.size())) {
    return false;
  }
  if (expected.empty()) return true;
  const auto* values = static_cast<const int32_t*>(list->data());
  return values != nullptr &&
         std::equal(expected.begin(), expected.end(), values);
}

}  // namespace

absl::StatusOr<Tensor> TryShortcut(OpTraits::Role role,
                                   const TFE_OpAttrs* attributes,
                                   absl::Span<const Tensor> inputs) {
  const bool is_shape = role == OpTraits::Role::kShape;
  if (inputs.size() != (is_shape ? 1 : 2) || !IsFloat(inputs[0]->dtype())) {
    return nullptr;
  }
  const ParallelTensor& input = *ParallelTensor::From(inputs[0]);
  for (const Tensor& replica : input.replicas()) {
    if (!replica->device()->traits().host_memory) return nullptr;
  }
  if (is_shape) return ShapeOf(input, attributes);

  const auto lists = ParallelTensor::From(inputs[1])->replicas();
  for (size_t i = 0; i < lists.size(); ++i) {
    Shape neutral;  // For a sum, no axes.
    if (role == OpTraits::Role::kReshape) {
      PARDEV_ASSIGN_OR_RETURN(neutral, input.replicas()[i]->shape());
    }
    PARDEV_ASSIGN_OR_RETURN(const bool is_identity, Holds(lists[i], neutral));
    if (!is_identity) return nullptr;
  }
  return inputs[0];
}

}  // namespace pardev::internal::tf
