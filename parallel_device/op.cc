#include "pardev/parallel_device/op.h"

#include <initializer_list>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

namespace pardev {

absl::string_view Attribute::TypeName() const {
  static constexpr absl::string_view kNames[] = {
      "bool",  "integer",          "number",    "string",
      "dtype", "list of integers", "host value"};
  return kNames[value_.index()];
}

Attributes::Attributes(std::initializer_list<Entry> entries) {
  entries_.reserve(entries.size());
  for (const auto& [name, value] : entries) Set(name, value);
}

void Attributes::Set(absl::string_view name, Attribute value) {
  for (Entry& entry : entries_) {
    if (entry.first == name) {
      entry.second = std::move(value);
      return;
    }
  }
  entries_.emplace_back(std::string(name), std::move(value));
}

const Attribute* Attributes::Find(absl::string_view name) const {
  for (const Entry& entry : entries_) {
    if (entry.first == name) return &entry.second;
  }
  return nullptr;
}

absl::Status Attributes::GetError(absl::string_view name,
                                  absl::string_view expected) const {
  const Attribute* attribute = Find(name);
  return absl::InvalidArgumentError(absl::StrCat(
      "the attribute \"", name, "\" must be of type ", expected, ", but is ",
      attribute == nullptr ? "missing"
                           : absl::StrCat("of type ", attribute->TypeName())));
}

}  // namespace pardev
