#ifndef PARDEV_PARALLEL_DEVICE_OP_H_
#define PARDEV_PARALLEL_DEVICE_OP_H_

#include <any>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"

namespace pardev {

// A constant argument of an op: a bool, an int64_t, a double, a std::string, a
// DType, a Shape (any list of integers), or a host's own value in a std::any.
class Attribute {
 public:
  // NOLINTBEGIN(google-explicit-constructor): written as {"axis", 1}.
  template <std::integral T>
  Attribute(T value)
      : value_(static_cast<
               std::conditional_t<std::is_same_v<T, bool>, bool, int64_t>>(
            value)) {}
  template <std::floating_point T>
  Attribute(T value) : value_(static_cast<double>(value)) {}
  Attribute(const char* value) : value_(std::string(value)) {}
  Attribute(std::string value) : value_(std::move(value)) {}
  Attribute(DType value) : value_(value) {}
  Attribute(Shape value) : value_(std::move(value)) {}
  template <std::same_as<std::any> T>
  Attribute(T value) : value_(std::in_place_type<T>, std::move(value)) {}
  // NOLINTEND(google-explicit-constructor)

  // The value, or null if it is not a T.
  template <typename T>
  const T* As() const {
    return std::get_if<T>(&value_);
  }

  // "bool", "integer" and so on, for messages.
  absl::string_view TypeName() const;

 private:
  std::variant<bool, int64_t, double, std::string, DType, Shape, std::any>
      value_;
};

// An op's attributes, by name.
class Attributes {
 public:
  using Entry = std::pair<std::string, Attribute>;

  Attributes() = default;
  Attributes(std::initializer_list<Entry> entries);

  // Adds or replaces one.
  void Set(absl::string_view name, Attribute value);

  // Null if absent. Valid until the next Set.
  const Attribute* Find(absl::string_view name) const;

  // INVALID_ARGUMENT if absent or not a T. An integer serves as a double.
  template <typename T>
  absl::StatusOr<T> Get(absl::string_view name) const {
    const Attribute* attribute = Find(name);
    if (attribute != nullptr) {
      if (const T* value = attribute->As<T>()) return *value;
      if constexpr (std::is_same_v<T, double>) {
        if (const int64_t* value = attribute->As<int64_t>()) {
          return static_cast<double>(*value);
        }
      }
    }
    return GetError(name, Attribute(T{}).TypeName());
  }

  // As Get, but an absent attribute gives `fallback`.
  template <typename T>
  absl::StatusOr<T> GetOr(absl::string_view name, T fallback) const {
    if (Find(name) == nullptr) return fallback;
    return Get<T>(name);
  }

  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }

 private:
  absl::Status GetError(absl::string_view name,
                        absl::string_view expected) const;

  std::vector<Entry> entries_;
};

// What a device is asked to run: Op{"MatMul", {{"transpose_a", true}}}. Only
// the device that runs it gives the name and the attributes a meaning.
struct Op {
  std::string name;
  Attributes attributes = {};
};

}  // namespace pardev

#endif  // PARDEV_PARALLEL_DEVICE_OP_H_
