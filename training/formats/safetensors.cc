#include "pardev/training/safetensors.h"

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "io/input_file.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/io/file_system.h"
#include "pardev/parallel_device/device.h"
#include "training/formats/safetensors_header.h"
#include "training/formats/safetensors_reader.h"

namespace pardev {
namespace {

using internal::Excerpt;
using internal::SafetensorsHeader;
using internal::SafetensorsReader;
using Names = absl::Span<const std::string>;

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

absl::StatusOr<TensorSpec> SpecIn(const SafetensorsHeader& header,
                                  const std::string& name) {
  const auto entry = header.entries.find(name);
  if (entry == header.entries.end()) return MissingTensor(header, name);
  return entry->second.Spec(name);
}

absl::StatusOr<Safetensors> ReadNamed(SafetensorsReader& reader, Device& device,
                                      Names names, bool map) {
  const SafetensorsHeader& header = reader.header();
  SafetensorsReader::Specs specs;
  for (const std::string& name : names) {
    PARDEV_ASSIGN_OR_RETURN(specs[name], SpecIn(header, name));
  }
  Safetensors contents = {.metadata = header.metadata};
  PARDEV_ASSIGN_OR_RETURN(contents.tensors, map ? reader.Map(device, specs)
                                                : reader.Read(device, specs));
  return contents;
}

}  // namespace

absl::StatusOr<SafetensorsFile> SafetensorsFile::Open(
    const std::filesystem::path& file, const IoOptions& io) {
  return internal::NamingFile(file, [&]() -> absl::StatusOr<SafetensorsFile> {
    SafetensorsFile result;
    result.file_ = file;
    result.reader_ = std::make_shared<SafetensorsReader>();
    PARDEV_ASSIGN_OR_RETURN(*result.reader_, SafetensorsReader::Open(file, io));
    return result;
  });
}

std::vector<std::string> SafetensorsFile::names() const {
  std::vector<std::string> names;
  for (const auto& [name, entry] : reader_->header().entries) {
    names.push_back(name);
  }
  return names;
}

absl::StatusOr<TensorSpec> SafetensorsFile::spec(
    const std::string& name) const {
  return internal::NamingFile(file_,
                              [&] { return SpecIn(reader_->header(), name); });
}

const std::map<std::string, std::string>& SafetensorsFile::metadata() const {
  return reader_->header().metadata;
}

const std::string& SafetensorsFile::version() const {
  return reader_->version();
}

absl::StatusOr<Safetensors> SafetensorsFile::Read(Device& device, Names names) {
  return internal::NamingFile(
      file_, [&] { return ReadNamed(*reader_, device, names, /*map=*/false); });
}

absl::StatusOr<Safetensors> SafetensorsFile::Map(Device& device, Names names) {
  return internal::NamingFile(
      file_, [&] { return ReadNamed(*reader_, device, names, /*map=*/true); });
}

absl::StatusOr<Safetensors> ReadSafetensors(const std::filesystem::path& file,
                                            Device& device) {
  PARDEV_ASSIGN_OR_RETURN(SafetensorsFile opened, SafetensorsFile::Open(file));
  return opened.Read(device, opened.names());
}

absl::StatusOr<Safetensors> ReadSafetensors(const std::filesystem::path& file,
                                            Device& device, Names names) {
  PARDEV_ASSIGN_OR_RETURN(SafetensorsFile opened, SafetensorsFile::Open(file));
  return opened.Read(device, names);
}

}  // namespace pardev
