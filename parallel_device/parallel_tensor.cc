#include "pardev/parallel_device/parallel_tensor.h"

#include <cstddef>
#include <cstring>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "parallel_device/host_bytes.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {
namespace {

absl::Status UnequalError(const ParallelTensor& tensor, const Tensor& other,
                          const std::string& difference) {
  return absl::FailedPreconditionError(absl::StrCat(
      "a tensor of ", tensor.device()->name(),
      " cannot be read as one value: its components on ",
      tensor.replicas()[0]->device()->name(), " and ", other->device()->name(),
      " differ (", difference, "); unpack it, or all-reduce it first"));
}

// `tensor` has the size of `bytes`.
absl::StatusOr<bool> HasBytes(const TensorHandle& tensor,
                              absl::Span<const std::byte> bytes) {
  if (tensor.device()->traits().host_memory) {
    return std::memcmp(tensor.data(), bytes.data(), bytes.size()) == 0;
  }
  PARDEV_ASSIGN_OR_RETURN(const internal::HostBytes copy,
                          internal::HostBytes::CopyOf(tensor));
  return std::memcmp(copy.bytes().data(), bytes.data(), bytes.size()) == 0;
}

}  // namespace

const ParallelTensor* ParallelTensor::From(const Tensor& tensor) {
  return dynamic_cast<const ParallelTensor*>(tensor.get());
}

absl::StatusOr<Tensor> ParallelTensor::Create(ParallelDevice& device,
                                              Tensors replicas) {
  if (std::cmp_not_equal(replicas.size(), device.size())) {
    return absl::InvalidArgumentError(
        absl::StrCat(device.name(), " has ", device.size(),
                     " replicas, but got ", replicas.size(), " tensors"));
  }
  for (const Tensor& replica : replicas) {
    PARDEV_RETURN_IF_ERROR(internal::CheckNotNull(replica));
    if (replica->dtype() != replicas[0]->dtype()) {
      return absl::InternalError(absl::StrCat(
          "the components of a parallel tensor must have the same dtype, but "
          "got ",
          DTypeName(replicas[0]->dtype()), " on ",
          replicas[0]->device()->name(), " and ", DTypeName(replica->dtype()),
          " on ", replica->device()->name(), "; cast them to one"));
    }
  }
  return std::make_shared<const ParallelTensor>(
      Passkey(), device.shared_from_this(), std::move(replicas));
}

ParallelTensor::ParallelTensor(Passkey /*passkey*/,
                               std::shared_ptr<Device> device, Tensors replicas)
    : TensorHandle(std::move(device), replicas[0]->dtype()),
      replicas_(std::move(replicas)) {}

ParallelDevice& ParallelTensor::parallel_device() const {
  return static_cast<ParallelDevice&>(*device());
}

absl::StatusOr<Shape> ParallelTensor::shape() const {
  PARDEV_ASSIGN_OR_RETURN(const Shape first, replicas_[0]->shape());
  Shape common = first;
  for (const Tensor& replica : replicas().subspan(1)) {
    PARDEV_ASSIGN_OR_RETURN(const Shape other, replica->shape());
    if (other.size() != first.size()) {
      return absl::UnimplementedError(absl::StrCat(
          "a parallel tensor has no shape when its components do not all have "
          "the same rank: ",
          ShapeString(first), " on ", replicas_[0]->device()->name(), " and ",
          ShapeString(other), " on ", replica->device()->name(),
          "; unpack it"));
    }
    for (size_t i = 0; i < other.size(); ++i) {
      if (other[i] != first[i]) common[i] = -1;
    }
  }
  return common;
}

absl::StatusOr<TensorSpec> ParallelTensor::spec() const {
  if (parallel_device().options().strict && replicas_.size() > 1) {
    return absl::UnimplementedError(
        absl::StrCat("a tensor cannot be copied off the strict device ",
                     device()->name(), "; unpack it"));
  }
  PARDEV_ASSIGN_OR_RETURN(TensorSpec first, replicas_[0]->spec());
  for (const Tensor& replica : replicas().subspan(1)) {
    PARDEV_ASSIGN_OR_RETURN(const TensorSpec other, replica->spec());
    if (other != first) {
      return UnequalError(
          *this, replica,
          absl::StrCat(first.ToString(), " and ", other.ToString()));
    }
  }
  return first;
}

absl::Status ParallelTensor::CopyToHost(
    absl::Span<std::byte> destination) const {
  PARDEV_RETURN_IF_ERROR(spec().status());
  PARDEV_RETURN_IF_ERROR(replicas_[0]->CopyToHost(destination));
  if (destination.empty()) return absl::OkStatus();
  for (const Tensor& replica : replicas().subspan(1)) {
    PARDEV_ASSIGN_OR_RETURN(const bool equal, HasBytes(*replica, destination));
    if (!equal) {
      return UnequalError(
          *this, replica,
          absl::StrCat(replicas_[0]->Summary(), " and ", replica->Summary()));
    }
  }
  return absl::OkStatus();
}

std::string ParallelTensor::Summary() const {
  const auto devices = parallel_device().replica_devices();
  std::string text = "{";
  for (size_t rank = 0; rank < replicas_.size(); ++rank) {
    absl::StrAppend(&text, rank == 0 ? "" : ", ", "\"", devices[rank]->name(),
                    "\": ", replicas_[rank]->Summary());
  }
  return text + "}";
}

}  // namespace pardev
