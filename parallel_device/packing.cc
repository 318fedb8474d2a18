// ParallelDevice's conversions between plain and parallel tensors.

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "device_thread/errors.h"
#include "parallel_device/host_bytes.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/parallel_tensor.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {
namespace {

// Packs `make(rank, device)` for each replica, on the calling thread.
template <typename Make>
absl::StatusOr<Tensor> PackEach(ParallelDevice& parallel, Make make) {
  Tensors replicas;
  replicas.reserve(parallel.size());
  for (const std::shared_ptr<Device>& device : parallel.replica_devices()) {
    absl::StatusOr<Tensor> replica = internal::CatchExceptions(
        [&] { return make(replicas.size(), *device); });
    if (!replica.ok()) {
      return internal::WithContext(replica.status(),
                                   absl::StrCat("copy to ", device->name()));
    }
    replicas.push_back(*std::move(replica));
  }
  return ParallelTensor::Create(parallel, std::move(replicas));
}

absl::StatusOr<Tensor> Place(const Tensor& tensor, Device& component) {
  PARDEV_RETURN_IF_ERROR(internal::CheckNotNull(tensor));
  if (tensor->device().get() == &component) return tensor;
  if (ParallelTensor::From(tensor) != nullptr) {
    return absl::InvalidArgumentError(
        absl::StrCat("the tensor to pack for ", component.name(),
                     " is already a parallel tensor, of ",
                     tensor->device()->name(), "; unpack it first"));
  }
  if (tensor->dtype() == DType::kResource) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the variable to pack for ", component.name(), " lives on ",
        tensor->device()->name(), "; pack its value, or create it there"));
  }
  return internal::CatchExceptions([&] { return component.CopyIn(tensor); });
}

}  // namespace

absl::StatusOr<Tensor> ParallelDevice::Pack(
    absl::Span<const Tensor> components) {
  if (components.size() != components_.size()) {
    return absl::InvalidArgumentError(absl::StrCat(
        name(), " has ", components_.size(), " components, but got ",
        components.size(), " tensors to pack"));
  }
  Tensors replicas;
  replicas.reserve(size());
  for (size_t i = 0; i < components.size(); ++i) {
    PARDEV_ASSIGN_OR_RETURN(Tensor placed,
                            Place(components[i], *components_[i]));
    if (dynamic_cast<ParallelDevice*>(components_[i].get()) != nullptr) {
      const auto nested = ParallelTensor::From(placed)->replicas();
      replicas.insert(replicas.end(), nested.begin(), nested.end());
    } else {
      replicas.push_back(std::move(placed));
    }
  }
  return ParallelTensor::Create(*this, std::move(replicas));
}

absl::StatusOr<Tensors> ParallelDevice::Unpack(const Tensor& tensor) const {
  PARDEV_RETURN_IF_ERROR(internal::CheckNotNull(tensor));
  if (tensor->device().get() != this) {
    return absl::InvalidArgumentError(
        absl::StrCat(name(), " cannot unpack a tensor that lives on ",
                     tensor->device()->name()));
  }
  const Tensor* next = ParallelTensor::From(tensor)->replicas().data();
  Tensors components;
  components.reserve(components_.size());
  for (const std::shared_ptr<Device>& component : components_) {
    if (auto* nested = dynamic_cast<ParallelDevice*>(component.get())) {
      PARDEV_ASSIGN_OR_RETURN(
          components.emplace_back(),
          ParallelTensor::Create(*nested,
                                 Tensors(next, next + nested->size())));
      next += nested->size();
    } else {
      components.push_back(*next++);
    }
  }
  return components;
}

absl::StatusOr<Tensor> ParallelDevice::Scalars(DType dtype, const void* values,
                                               size_t count) {
  if (std::cmp_not_equal(count, global_size())) {
    return absl::InvalidArgumentError(
        absl::StrCat(name(), " has ", global_size(), " replicas, but got ",
                     count, " scalars"));
  }
  const size_t bytes = ElementSize(dtype);
  const auto* first =
      static_cast<const std::byte*>(values) + (first_rank() * bytes);
  return PackEach(*this, [&](size_t rank, Device& device) {
    return device.CopyFromHost({dtype}, {first + (rank * bytes), bytes});
  });
}

absl::StatusOr<Tensor> ParallelDevice::DeviceIds() {
  std::vector<int32_t> ranks(global_size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ScalarsFromSequence<int32_t>(ranks);
}

absl::StatusOr<Tensor> ParallelDevice::CopyFromHost(
    const TensorSpec& spec, absl::Span<const std::byte> bytes) {
  return PackEach(*this, [&](size_t /*rank*/, Device& device) {
    return device.CopyFromHost(spec, bytes);
  });
}

absl::StatusOr<Tensor> ParallelDevice::CopyIn(const Tensor& tensor) {
  PARDEV_RETURN_IF_ERROR(internal::CheckNotNull(tensor));
  if (tensor->device().get() == this) {
    const auto replicas = ParallelTensor::From(tensor)->replicas();
    return PackEach(*this, [&](size_t rank, Device& device) {
      return device.CopyIn(replicas[rank]);
    });
  }
  if (options_.strict) {
    return absl::UnimplementedError(
        absl::StrCat("a tensor cannot be copied onto the strict device ",
                     name(), "; pack one for each component"));
  }
  // The others copy the first copy, so that all see one state of a variable. A
  // device that repeats takes the copy that it already has.
  Tensor first;
  std::map<const Device*, Tensor> copies;
  return PackEach(*this, [&](size_t rank, Device& device) {
    Tensor& own = copies[&device];
    absl::StatusOr<Tensor> copy =
        device.CopyIn(rank == 0 ? tensor : (own != nullptr ? own : first));
    if (copy.ok()) own = *copy;
    if (rank == 0) first = own;
    return copy;
  });
}

}  // namespace pardev
