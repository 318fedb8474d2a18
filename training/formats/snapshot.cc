#include "training/formats/snapshot.h"

#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "device_thread/errors.h"
#include "io/buffers.h"
#include "io/input_file.h"
#include "parallel_device/host_bytes.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/io/file_system.h"
#include "pardev/parallel_device/parallel_tensor.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/safetensors.h"
#include "training/formats/safetensors_header.h"

namespace pardev {
namespace internal {
namespace {

bool IsOnHost(const Tensor& tensor) {
  return tensor->device()->traits().host_memory && tensor->data() != nullptr;
}

absl::StatusOr<Snapshot::Value> ValueOf(const Tensor& tensor) {
  PARDEV_RETURN_IF_ERROR(CheckNotNull(tensor));
  PARDEV_ASSIGN_OR_RETURN(const TensorSpec spec, tensor->spec());
  PARDEV_ASSIGN_OR_RETURN(const size_t size, spec.ByteSize());
  if (IsOnHost(tensor)) {
    return Snapshot::Value{
        spec, {static_cast<const std::byte*>(tensor->data()), size}, tensor};
  }
  const auto copy = std::make_shared<HostBytes>();
  PARDEV_ASSIGN_OR_RETURN(*copy, HostBytes::CopyOf(*tensor));
  // The copy has shown that the components are equal, and need not be kept.
  const ParallelTensor* const parallel = ParallelTensor::From(tensor);
  if (parallel != nullptr && IsOnHost(parallel->replicas()[0])) {
    return ValueOf(parallel->replicas()[0]);
  }
  return Snapshot::Value{spec, copy->bytes(), copy};
}

}  // namespace

absl::StatusOr<Snapshot> Snapshot::Take(const Safetensors& contents) {
  Snapshot snapshot = {.metadata = contents.metadata};
  for (const auto& [name, tensor] : contents.tensors) {
    absl::StatusOr<Value> value = ValueOf(tensor);
    if (!value.ok()) return WithContext(value.status(), Excerpt(name));
    snapshot.values[name] = *std::move(value);
  }
  return snapshot;
}

absl::StatusOr<std::string> Snapshot::Write(const std::string& url,
                                            const WriteOptions& options) const {
  std::map<std::string, TensorSpec> specs;
  for (const auto& [name, value] : values) specs[name] = value.spec;
  PARDEV_ASSIGN_OR_RETURN(const EncodedSafetensorsHeader header,
                          EncodeSafetensorsHeader(specs, metadata));
  std::vector<absl::Span<const std::byte>> buffers = {AsBytes(header.bytes)};
  for (const std::string& name : header.order) {
    buffers.push_back(values.at(name).bytes);
  }
  PARDEV_ASSIGN_OR_RETURN(FileSystem* const system, FileSystemFor(url));
  return system->Write(url, buffers, options);
}

}  // namespace internal

absl::StatusOr<std::string> WriteSafetensors(const std::filesystem::path& file,
                                             const Safetensors& contents,
                                             const WriteOptions& options) {
  return internal::NamingFile(file, [&]() -> absl::StatusOr<std::string> {
    PARDEV_ASSIGN_OR_RETURN(const internal::Snapshot snapshot,
                            internal::Snapshot::Take(contents));
    return snapshot.Write(file, options);
  });
}

absl::Status WriteSafetensors(const std::filesystem::path& file,
                              const Safetensors& contents) {
  return WriteSafetensors(file, contents, {}).status();
}

}  // namespace pardev
