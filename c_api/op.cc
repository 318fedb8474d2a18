// Ops and their attributes.

#include "pardev/parallel_device/op.h"

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "c_api/boundary.h"
#include "c_api/handles.h"
#include "pardev/c/pardev.h"

namespace pardev::internal::c {
namespace {

Attribute AttributeFrom(const pardev_attribute& given) {
  switch (InRange(given.type, "type", 0, PARDEV_ATTRIBUTE_LIST)) {
    case PARDEV_ATTRIBUTE_INTEGER:
      return given.integer;
    case PARDEV_ATTRIBUTE_BOOL:
      return given.integer != 0;
    case PARDEV_ATTRIBUTE_DTYPE:
      return DTypeFrom(given.integer);
    case PARDEV_ATTRIBUTE_REAL:
      return given.real;
    case PARDEV_ATTRIBUTE_TEXT:
      return Need(given.text, "text");
    default:
      const auto list = SpanOf(given.list, given.list_size, "list");
      return Shape(list.begin(), list.end());
  }
}

pardev_attribute Describe(const Attribute& attribute) {
  if (const auto* value = attribute.As<int64_t>()) {
    return {.type = PARDEV_ATTRIBUTE_INTEGER, .integer = *value};
  }
  if (const auto* value = attribute.As<bool>()) {
    return {.type = PARDEV_ATTRIBUTE_BOOL, .integer = *value};
  }
  if (const auto* value = attribute.As<DType>()) {
    return {.type = PARDEV_ATTRIBUTE_DTYPE,
            .integer = static_cast<int>(*value)};
  }
  if (const auto* value = attribute.As<double>()) {
    return {.type = PARDEV_ATTRIBUTE_REAL, .real = *value};
  }
  if (const auto* value = attribute.As<std::string>()) {
    return {.type = PARDEV_ATTRIBUTE_TEXT, .text = value->c_str()};
  }
  // No C program can make the remaining type, a host's own value.
  const Shape* const list = Need(attribute.As<Shape>(), "list");
  return {.type = PARDEV_ATTRIBUTE_LIST,
          .list = list->data(),
          .list_size = list->size()};
}

size_t CountOf(const Attributes& attributes) {
  return attributes.end() - attributes.begin();
}

}  // namespace

const Op& OpFrom(const pardev_op* op) {
  return *reinterpret_cast<const Op*>(Need(op, "op"));
}

extern "C" {

pardev_error* pardev_op_create(const char* name, pardev_op** op) {
  return Guard([&] {
    Need(op, "op");
    *op = reinterpret_cast<pardev_op*>(new Op{Need(name, "name")});
  });
}

pardev_error* pardev_op_set_attribute(pardev_op* op,
                                      const pardev_attribute* attribute) {
  return Guard([&] {
    const auto known = Read(Need(attribute, "attribute"), "attribute");
    reinterpret_cast<Op*>(Need(op, "op"))
        ->attributes.Set(Need(known.name, "name"), AttributeFrom(known));
  });
}

pardev_error* pardev_op_get_info(const pardev_op* op, pardev_op_info* info) {
  return Guard([&] {
    const auto& [name, attributes] = OpFrom(op);
    Write({.name = name.c_str(), .num_attributes = CountOf(attributes)}, info);
  });
}

pardev_error* pardev_op_get_attribute(const pardev_op* op, size_t index,
                                      pardev_attribute* attribute) {
  return Guard([&] {
    const Attributes& all = OpFrom(op).attributes;
    if (index >= CountOf(all)) {
      Throw(absl::OutOfRangeError(absl::StrCat(
          "`index` is ", index, ", and the op has ", CountOf(all))));
    }
    const auto& [name, value] = all.begin()[static_cast<ptrdiff_t>(index)];
    pardev_attribute result = Describe(value);
    result.name = name.c_str();
    Write(result, attribute, "attribute");
  });
}

void pardev_op_destroy(pardev_op* op) { delete reinterpret_cast<Op*>(op); }

}  // extern "C"
}  // namespace pardev::internal::c
