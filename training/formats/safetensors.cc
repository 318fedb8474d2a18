#include "pardev/training/safetensors.h"

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "device_thread/errors.h"
#include "io/atomic_file.h"
#include "io/file.h"
#include "parallel_device/host_bytes.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/tensor.h"
#include "training/formats/safetensors_header.h"
#include "training/formats/tensor_bytes.h"

namespace pardev {
namespace {

using internal::Excerpt;
using internal::SafetensorsHeader;
using Names = absl::Span<const std::string>;
using Specs = std::map<std::string, TensorSpec>;

absl::Status MissingTensor(const SafetensorsHeader& header,
                           const std::string& name) {
  constexpr int kMaxListed = 8;
  std::string present;
  int listed = 0;
  for (const auto& [other, entry] : header.entries) {
    if (listed > 0) present += ", ";
    if (++listed > kMaxListed) {
      present += "...";
      break;
    }
    present += Excerpt(other);
  }
  return absl::NotFoundError(absl::StrCat("has no tensor ", Excerpt(name),
                                          "; it holds ",
                                          listed == 0 ? "none" : present));
}

absl::StatusOr<Specs> Select(const SafetensorsHeader& header,
                             std::optional<Names> names) {
  Specs specs;
  if (!names.has_value()) {
    for (const auto& [name, entry] : header.entries) {
      PARDEV_ASSIGN_OR_RETURN(specs[name], entry.Spec(name));
    }
    return specs;
  }
  for (const std::string& name : *names) {
    const auto entry = header.entries.find(name);
    if (entry == header.entries.end()) return MissingTensor(header, name);
    PARDEV_ASSIGN_OR_RETURN(specs[name], entry->second.Spec(name));
  }
  return specs;
}

absl::StatusOr<Safetensors> Read(const std::filesystem::path& path,
                                 Device& device, std::optional<Names> names) {
  PARDEV_ASSIGN_OR_RETURN(const internal::File file,
                          internal::File::OpenToRead(path));
  PARDEV_ASSIGN_OR_RETURN(const uint64_t size, file.Size());
  const auto read = [&](uint64_t offset, absl::Span<std::byte> bytes) {
    return file.ReadAt(offset, bytes);
  };
  PARDEV_ASSIGN_OR_RETURN(SafetensorsHeader header,
                          internal::ReadSafetensorsHeader(size, read));
  PARDEV_ASSIGN_OR_RETURN(const Specs specs, Select(header, names));
  Safetensors contents = {.metadata = std::move(header.metadata)};
  for (const auto& [name, spec] : specs) {
    const uint64_t offset = header.data_offset + header.entries.at(name).begin;
    const auto fill = [&](absl::Span<std::byte> bytes) {
      return read(offset, bytes);
    };
    PARDEV_ASSIGN_OR_RETURN(contents.tensors[name],
                            internal::TensorFromBytes(device, spec, fill));
  }
  return contents;
}

absl::StatusOr<TensorSpec> SpecToWrite(const Tensor& tensor) {
  PARDEV_RETURN_IF_ERROR(internal::CheckNotNull(tensor));
  PARDEV_ASSIGN_OR_RETURN(TensorSpec spec, tensor->spec());
  PARDEV_RETURN_IF_ERROR(spec.ByteSize().status());
  return spec;
}

absl::Status Write(const std::filesystem::path& path,
                   const Safetensors& contents) {
  Specs specs;
  for (const auto& [name, tensor] : contents.tensors) {
    absl::StatusOr<TensorSpec> spec = SpecToWrite(tensor);
    if (!spec.ok()) return internal::WithContext(spec.status(), Excerpt(name));
    specs[name] = *std::move(spec);
  }
  PARDEV_ASSIGN_OR_RETURN(
      const internal::EncodedSafetensorsHeader header,
      internal::EncodeSafetensorsHeader(specs, contents.metadata));

  internal::AtomicFile file;
  PARDEV_RETURN_IF_ERROR(file.Open(path));
  const auto append = [&](absl::Span<const std::byte> bytes) {
    return file.Append(bytes);
  };
  PARDEV_RETURN_IF_ERROR(
      append({reinterpret_cast<const std::byte*>(header.bytes.data()),
              header.bytes.size()}));
  for (const std::string& name : header.order) {
    PARDEV_RETURN_IF_ERROR(
        internal::WithBytesOf(*contents.tensors.at(name), append));
  }
  return file.Commit();
}

}  // namespace

absl::StatusOr<Safetensors> ReadSafetensors(const std::filesystem::path& file,
                                            Device& device) {
  return internal::NamingFile(file,
                              [&] { return Read(file, device, std::nullopt); });
}

absl::StatusOr<Safetensors> ReadSafetensors(const std::filesystem::path& file,
                                            Device& device, Names names) {
  return internal::NamingFile(file, [&] { return Read(file, device, names); });
}

absl::Status WriteSafetensors(const std::filesystem::path& file,
                              const Safetensors& contents) {
  return internal::NamingFile(file, [&] { return Write(file, contents); });
}

}  // namespace pardev
