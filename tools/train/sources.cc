#include "tools/train/sources.h"

#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/idx.h"
#include "pardev/training/safetensors.h"
#include "tools/train/arrays.h"
#include "tools/train/flags.h"

namespace train {
namespace {

using pardev::IdxSet;
using pardev::SafetensorsFile;
using Source = std::variant<IdxSet, SafetensorsFile>;

constexpr struct {
  Array Arrays::* array;
  const char* tensor_name;
  std::filesystem::path IdxSet::* idx_file;
} kParts[] = {{&Arrays::train_x, "train_x", &IdxSet::train_images},
              {&Arrays::train_y, "train_y", &IdxSet::train_labels},
              {&Arrays::test_x, "test_x", &IdxSet::test_images},
              {&Arrays::test_y, "test_y", &IdxSet::test_labels}};

constexpr char kDataFormats[] =
    "; data is a safetensors file with train_x, train_y, test_x and test_y; or "
    "for IDX files, give their folder";

absl::StatusOr<Array> Describe(std::string origin, pardev::Tensor tensor) {
  Array array = {.origin = std::move(origin), .tensor = std::move(tensor)};
  PARDEV_ASSIGN_OR_RETURN(array.spec, array.tensor->spec());
  if (!pardev::IsData(array.spec.dtype)) {
    return array.Error("holds ", array.spec.ToString(),
                       "; convert it to float32");
  }
  PARDEV_ASSIGN_OR_RETURN(const int64_t count,
                          pardev::ElementCount(array.spec.shape));
  if (!array.spec.shape.empty() && count > 0) {
    array.rows = array.spec.shape[0];
    array.width = count / array.rows;
  }
  return array;
}

absl::Status Advising(const absl::Status& error, const std::string& advice) {
  return {error.code(), absl::StrCat(error.message(), advice)};
}

// A folder may hold a checkpoint beside its IDX files, so those come first.
absl::StatusOr<Source> Locate(const std::string& path) {
  absl::StatusOr<IdxSet> set = pardev::FindIdxSet(path);
  if (set.ok()) return *std::move(set);
  // Whoever may not list a bucket may still read its objects.
  if (!absl::IsNotFound(set.status()) &&
      !absl::IsFailedPrecondition(set.status()) &&
      !absl::IsPermissionDenied(set.status())) {
    return set.status();
  }
  absl::StatusOr<SafetensorsFile> file = SafetensorsFile::Open(path);
  if (file.ok()) return *std::move(file);
  if (absl::IsNotFound(set.status()) &&
      absl::IsFailedPrecondition(file.status())) {
    return Advising(set.status(),
                    absl::StrCat("; ", file.status().message(), kDataFormats));
  }
  return absl::IsInvalidArgument(file.status())
             ? Advising(file.status(), kDataFormats)
             : file.status();
}

absl::StatusOr<Array> ReadIdxArray(const std::filesystem::path& file,
                                   pardev::Device& host) {
  PARDEV_ASSIGN_OR_RETURN(pardev::Tensor tensor, pardev::ReadIdx(file, host));
  PARDEV_ASSIGN_OR_RETURN(Array array, Describe(file, tensor));
  if (!absl::StrContains(file.filename().string(), "idx2-int")) return array;
  // QMNIST follows each class with facts about its writer.
  std::vector<double> classes;
  std::vector<double> row;
  for (int64_t i = 0; i < array.rows; ++i) {
    ReadRow(array, i, row);
    classes.push_back(row[0]);
  }
  PARDEV_ASSIGN_OR_RETURN(tensor, pardev::MakeTensor<double>(host, classes));
  return Describe(file, tensor);
}

absl::StatusOr<std::vector<Array>> ReadTensors(
    const DataFlags& data, SafetensorsFile& file,
    absl::Span<const std::string> names, pardev::Device& host) {
  PARDEV_ASSIGN_OR_RETURN(
      const pardev::Safetensors contents,
      data.mmap ? file.Map(host, names) : file.Read(host, names));
  std::vector<Array> arrays;
  for (const std::string& name : names) {
    PARDEV_ASSIGN_OR_RETURN(arrays.emplace_back(),
                            Describe(absl::StrCat(data.path, ": ", name),
                                     contents.tensors.at(name)));
  }
  return arrays;
}

}  // namespace

absl::StatusOr<Arrays> ReadDataFiles(const DataFlags& data,
                                     pardev::Device& host) {
  PARDEV_ASSIGN_OR_RETURN(Source source, Locate(data.path));
  Arrays arrays;
  if (const IdxSet* set = std::get_if<IdxSet>(&source)) {
    for (const auto& part : kParts) {
      PARDEV_ASSIGN_OR_RETURN(arrays.*part.array,
                              ReadIdxArray(set->*part.idx_file, host));
    }
    return arrays;
  }
  std::vector<std::string> names;
  for (const auto& part : kParts) names.emplace_back(part.tensor_name);
  PARDEV_ASSIGN_OR_RETURN(
      const std::vector<Array> read,
      ReadTensors(data, std::get<SafetensorsFile>(source), names, host));
  auto next = read.begin();
  for (const auto& part : kParts) arrays.*part.array = *next++;
  return arrays;
}

absl::StatusOr<Array> ReadInputs(const DataFlags& data, pardev::Device& host) {
  absl::StatusOr<Source> source = Locate(data.path);
  if (absl::IsInvalidArgument(source.status())) {
    absl::StatusOr<Array> alone = ReadIdxArray(data.path, host);
    if (alone.ok() || absl::IsDataLoss(alone.status())) return alone;
  }
  PARDEV_RETURN_IF_ERROR(source.status());
  if (const IdxSet* set = std::get_if<IdxSet>(&*source)) {
    return ReadIdxArray(set->test_images, host);
  }
  auto& file = std::get<SafetensorsFile>(*source);
  const std::vector<std::string> names = file.names();
  PARDEV_ASSIGN_OR_RETURN(
      const std::vector<Array> read,
      ReadTensors(data, file, {names.size() == 1 ? names[0] : "test_x"}, host));
  return read[0];
}

}  // namespace train
