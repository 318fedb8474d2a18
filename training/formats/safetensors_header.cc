#include "training/formats/safetensors_header.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "nlohmann/json.hpp"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {
namespace {

using Json = nlohmann::json;

constexpr size_t kLengthSize = sizeof(uint64_t);
// The limit of the format's reference implementation.
constexpr uint64_t kMaxJsonSize = 100'000'000;
constexpr char kMetadata[] = "__metadata__";
constexpr char kType[] = "dtype";
constexpr char kShape[] = "shape";
constexpr char kOffsets[] = "data_offsets";

constexpr std::pair<DType, const char*> kTypeNames[] = {
    {DType::kBool, "BOOL"},
    {DType::kInt8, "I8"},
    {DType::kUint8, "U8"},
    {DType::kInt16, "I16"},
    {DType::kUint16, "U16"},
    {DType::kInt32, "I32"},
    {DType::kUint32, "U32"},
    {DType::kInt64, "I64"},
    {DType::kUint64, "U64"},
    {DType::kFloat16, "F16"},
    {DType::kBFloat16, "BF16"},
    {DType::kFloat32, "F32"},
    {DType::kFloat64, "F64"},
    {DType::kComplex64, "C64"},
    {DType::kFloat8E4M3Fn, "F8_E4M3"},
    {DType::kFloat8E5M2, "F8_E5M2"},
    {DType::kFloat8E4M3Fnuz, "F8_E4M3FNUZ"},
    {DType::kFloat8E5M2Fnuz, "F8_E5M2FNUZ"},
    {DType::kFloat8E8M0Fnu, "F8_E8M0"}};

template <typename... Parts>
absl::Status Corrupt(const Parts&... parts) {
  return absl::DataLossError(absl::StrCat("corrupt header: ", parts...));
}

// Builds a header from the parser's events. A tree of the JSON would hide
// repeated keys, and could take many times the memory of the text.
class HeaderBuilder final : public Json::json_sax_t {
 public:
  explicit HeaderBuilder(SafetensorsHeader& header) : header_(header) {}

  const absl::Status& status() const { return status_; }

  bool null() override {
    return place_ == Place::kMetadata ? Leave() : Other();
  }
  bool boolean(bool /*value*/) override { return Other(); }
  bool number_integer(int64_t /*value*/) override { return Other(); }
  bool number_float(double /*value*/, const std::string& /*text*/) override {
    return Other();
  }
  bool binary(Json::binary_t& /*value*/) override { return Other(); }

  bool number_unsigned(uint64_t value) override {
    if (place_ != Place::kInList) return Other();
    if (value > std::numeric_limits<int64_t>::max()) return Misplaced();
    if (list_.size() == kMaxRank) {
      return Fail(Field(), " has more than ", kMaxRank, " numbers");
    }
    list_.push_back(static_cast<int64_t>(value));
    return true;
  }

  bool string(std::string& value) override {
    if (place_ == Place::kInMetadata) {
      header_.metadata[field_] = std::move(value);
      return true;
    }
    if (place_ != Place::kInEntry || field_ != kType) return Other();
    entry_.type = std::move(value);
    return true;
  }

  bool start_object(size_t /*size*/) override {
    switch (place_) {
      case Place::kOutside:
        return Enter(Place::kInRoot);
      case Place::kMetadata:
        return Enter(Place::kInMetadata);
      case Place::kInRoot:
        entry_ = {};
        fields_.clear();
        return Enter(Place::kInEntry);
      default:
        return StartUnknown();
    }
  }

  bool key(std::string& text) override {
    if (unknown_depth_ > 0) return true;
    if (place_ == Place::kInRoot) {
      name_ = std::move(text);
      const bool repeated = name_ == kMetadata
                                ? std::exchange(has_metadata_, true)
                                : header_.entries.contains(name_);
      if (repeated) return Fail(Excerpt(name_), " appears twice");
      return name_ != kMetadata || Enter(Place::kMetadata);
    }
    field_ = std::move(text);
    const bool repeated =
        place_ == Place::kInMetadata
            ? header_.metadata.contains(field_)
            : IsKnownField() && !fields_.insert(field_).second;
    return !repeated || Fail(Field(), " appears twice");
  }

  bool end_object() override {
    if (unknown_depth_ > 0) return EndUnknown();
    if (place_ != Place::kInEntry) return Leave();
    for (const char* field : {kType, kShape, kOffsets}) {
      if (!fields_.contains(field)) {
        return Fail(Excerpt(name_), " has no ", field);
      }
    }
    header_.entries[name_] = std::move(entry_);
    return Leave();
  }

  bool start_array(size_t /*size*/) override {
    if (place_ != Place::kInEntry || (field_ != kShape && field_ != kOffsets)) {
      return StartUnknown();
    }
    list_.clear();
    return Enter(Place::kInList);
  }

  bool end_array() override {
    if (unknown_depth_ > 0) return EndUnknown();
    if (field_ == kShape) {
      entry_.shape = list_;
    } else if (list_.size() == 2 && list_[0] <= list_[1]) {
      entry_.begin = list_[0];
      entry_.end = list_[1];
    } else {
      return Fail(Field(), " is ", ShapeString(list_), ", not [begin, end]");
    }
    return Enter(Place::kInEntry);
  }

  bool parse_error(size_t position, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    return Fail("invalid JSON at its byte ", position);
  }

 private:
  enum class Place {
    kOutside,
    kInRoot,
    kMetadata,  // Between that key and its value.
    kInMetadata,
    kInEntry,
    kInList,
  };

  bool Enter(Place place) {
    place_ = place;
    return true;
  }
  bool Leave() { return Enter(Place::kInRoot); }

  bool IsKnownField() const {
    return field_ == kType || field_ == kShape || field_ == kOffsets;
  }

  // An entry may have fields that the format does not define, of any value.
  bool Other() {
    return (place_ == Place::kInEntry && !IsKnownField()) || Misplaced();
  }
  bool StartUnknown() {
    ++unknown_depth_;
    return Other();
  }
  bool EndUnknown() {
    --unknown_depth_;
    return true;
  }

  bool Misplaced() {
    if (place_ == Place::kOutside) return Fail("it is not a JSON object");
    if (place_ == Place::kInRoot || place_ == Place::kMetadata) {
      return Fail(Excerpt(name_), " is not a JSON object");
    }
    return Fail(Field(), place_ == Place::kInMetadata || field_ == kType
                             ? " is not a string"
                             : " is not a list of integers from 0 to 2^63 - 1");
  }

  std::string Field() const {
    return absl::StrCat(Excerpt(field_), " of ", Excerpt(name_));
  }

  template <typename... Parts>
  bool Fail(const Parts&... parts) {
    status_ = Corrupt(parts...);
    return false;
  }

  SafetensorsHeader& header_;
  absl::Status status_;
  Place place_ = Place::kOutside;
  size_t unknown_depth_ = 0;
  bool has_metadata_ = false;
  std::string name_;              // The last key of the root.
  std::string field_;             // The last key one level down.
  std::set<std::string> fields_;  // The known ones that entry_ has so far.
  SafetensorsEntry entry_;
  Shape list_;
};

absl::Status CheckSize(const std::string& name, const SafetensorsEntry& entry) {
  const absl::StatusOr<TensorSpec> spec = entry.Spec(name);
  // The rest of the file is of use even so.
  if (!spec.ok()) return absl::OkStatus();
  const absl::StatusOr<size_t> size = spec->ByteSize();
  if (!size.ok()) return Corrupt(Excerpt(name), ": ", size.status().message());
  if (*size == entry.end - entry.begin) return absl::OkStatus();
  return Corrupt(Excerpt(name), " is ", spec->ToString(), ", which is ", *size,
                 " bytes, but its offsets span ", entry.end - entry.begin);
}

absl::Status CheckEntries(const SafetensorsHeader& header, uint64_t data_size) {
  std::vector<std::tuple<uint64_t, uint64_t, absl::string_view>> ranges;
  for (const auto& [name, entry] : header.entries) {
    PARDEV_RETURN_IF_ERROR(CheckSize(name, entry));
    ranges.emplace_back(entry.begin, entry.end, name);
  }
  std::sort(ranges.begin(), ranges.end());
  uint64_t covered = 0;
  for (const auto& [begin, end, name] : ranges) {
    if (begin != covered) {
      return Corrupt(Excerpt(name), begin < covered ? " overlaps another tensor"
                                                    : " follows a gap");
    }
    covered = end;
  }
  if (covered == data_size) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat(
      covered > data_size ? "truncated" : "corrupt", ": the header describes ",
      covered, " bytes of tensors, but ", data_size, " follow it"));
}

// Says what a file is instead, by its first 8 bytes.
absl::Status NotSafetensors(uint64_t length) {
  const absl::string_view start(reinterpret_cast<const char*>(&length),
                                kLengthSize);
  constexpr std::pair<absl::string_view, const char*> kKinds[] = {
      {"PK\3\4", "a zip archive, as numpy.savez and torch.save write"},
      {"\x93NUMPY", "an array of NumPy's"},
      {"\x80\2", "a pickle, as torch.save used to write"},
      {"\x80\4", "a pickle"},
      {"\x80\5", "a pickle"},
      {"\x89HDF", "HDF5"},
      {"PAR1", "Parquet"},
      {"\x1F\x8B", "gzip"},
      {"\xEF\xBB\xBF", "text, such as CSV"},
      {"\xFF\xFE", "text, such as CSV"},
      {"version ", "a pointer, which `git lfs pull` replaces with the file"}};
  const char* kind = nullptr;
  if (std::ranges::all_of(start, [](char c) {
        return !absl::ascii_iscntrl(c) || absl::ascii_isspace(c);
      })) {
    kind = "text, such as CSV";
  }
  for (const auto& [magic, name] : kKinds) {
    if (absl::StartsWith(start, magic)) kind = name;
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "not a safetensors file, or a corrupt one: it begins ",
      kind != nullptr ? absl::StrCat("like ", kind) : "with " + Excerpt(start),
      kConversionAdvice));
}

}  // namespace

absl::StatusOr<TensorSpec> SafetensorsEntry::Spec(
    absl::string_view name) const {
  for (const auto& [dtype, type_name] : kTypeNames) {
    if (type == type_name) return TensorSpec{dtype, shape};
  }
  return absl::UnimplementedError(
      absl::StrCat(Excerpt(name), " has the dtype ", Excerpt(type),
                   ", which pardev does not support"));
}

absl::StatusOr<SafetensorsHeader> ReadSafetensorsHeader(
    uint64_t file_size,
    absl::FunctionRef<absl::Status(uint64_t, absl::Span<std::byte>)> read) {
  if (file_size < kLengthSize) {
    return absl::DataLossError(
        absl::StrCat("truncated: the file has only ", file_size, " bytes"));
  }
  uint64_t json_size = 0;
  PARDEV_RETURN_IF_ERROR(
      read(0, {reinterpret_cast<std::byte*>(&json_size), kLengthSize}));
  if (json_size == 0 || json_size > kMaxJsonSize) {
    return NotSafetensors(json_size);
  }
  if (json_size > file_size - kLengthSize) {
    return absl::DataLossError(
        absl::StrCat("truncated: the header has ", json_size,
                     " bytes, but the file only ", file_size));
  }
  std::string json(json_size, '\0');
  PARDEV_RETURN_IF_ERROR(read(
      kLengthSize, {reinterpret_cast<std::byte*>(json.data()), json.size()}));
  // The parser would take it for the end of the text.
  if (const size_t zero = json.find('\0'); zero != std::string::npos) {
    return Corrupt("invalid JSON at its byte ", zero + 1);
  }

  SafetensorsHeader header = {.data_offset = kLengthSize + json_size};
  HeaderBuilder builder(header);
  if (!Json::sax_parse(json, &builder)) return builder.status();
  PARDEV_RETURN_IF_ERROR(CheckEntries(header, file_size - header.data_offset));
  return header;
}

absl::StatusOr<EncodedSafetensorsHeader> EncodeSafetensorsHeader(
    const std::map<std::string, TensorSpec>& specs,
    const std::map<std::string, std::string>& metadata) {
  if (specs.contains(kMetadata)) {
    return absl::InvalidArgumentError(
        absl::StrCat("a tensor cannot be named ", kMetadata));
  }
  EncodedSafetensorsHeader header;
  for (const auto& [name, spec] : specs) header.order.push_back(name);
  // Widest first, so that every tensor is aligned.
  std::stable_sort(header.order.begin(), header.order.end(),
                   [&](const std::string& a, const std::string& b) {
                     return ElementSize(specs.at(a).dtype) >
                            ElementSize(specs.at(b).dtype);
                   });
  Json root = Json::object();
  if (!metadata.empty()) root[kMetadata] = metadata;
  uint64_t offset = 0;
  for (const std::string& name : header.order) {
    const TensorSpec& spec = specs.at(name);
    PARDEV_ASSIGN_OR_RETURN(const size_t size, spec.ByteSize());
    if (SafetensorsTypeName(spec.dtype).empty()) {
      return absl::UnimplementedError(
          absl::StrCat(Excerpt(name), " is ", DTypeName(spec.dtype),
                       ", which safetensors cannot hold"));
    }
    Json& entry = root[name];
    entry[kType] = std::string(SafetensorsTypeName(spec.dtype));
    entry[kShape] = std::vector<int64_t>(spec.shape.begin(), spec.shape.end());
    entry[kOffsets] = {offset, offset + size};
    offset += size;
  }
  std::string json;
  try {
    json = root.dump();
  } catch (const Json::type_error&) {
    return absl::InvalidArgumentError("a name or the metadata is not UTF-8");
  }
  json.append(-json.size() % kLengthSize, ' ');
  const uint64_t json_size = json.size();
  if (json_size > kMaxJsonSize) {
    return absl::InvalidArgumentError(
        absl::StrCat("the header would have ", json_size,
                     " bytes; the format's limit is ", kMaxJsonSize));
  }
  header.bytes.resize(kLengthSize);
  std::memcpy(header.bytes.data(), &json_size, kLengthSize);
  header.bytes += json;
  return header;
}

absl::string_view SafetensorsTypeName(DType dtype) {
  for (const auto& [candidate, name] : kTypeNames) {
    if (candidate == dtype) return name;
  }
  return "";
}

std::string Excerpt(absl::string_view text) {
  constexpr size_t kMaxShown = 100;
  return absl::StrCat("\"", absl::CHexEscape(text.substr(0, kMaxShown)),
                      text.size() > kMaxShown ? "...\"" : "\"");
}

}  // namespace pardev::internal
