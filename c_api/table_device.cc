// The device that a C program fills a table for.

#include <cstddef>
#include <memory>
#include <optional>
#include <typeinfo>
#include <utility>

#include "absl/container/fixed_array.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "c_api/boundary.h"
#include "c_api/handles.h"
#include "pardev/c/pardev.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/device.h"

namespace pardev::internal::c {
namespace {

absl::Status CheckBytes(const TensorSpec& spec, size_t bytes) {
  PARDEV_ASSIGN_OR_RETURN(const size_t size, spec.ByteSize());
  if (size == bytes) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      spec.ToString(), " has ", size, " bytes, but the buffer has ", bytes));
}

class TableDevice final : public Device {
 public:
  explicit TableDevice(const pardev_device_table& table)
      : Device(table.name), table_(table) {}

  ~TableDevice() override {
    if (table_.destroy != nullptr) table_.destroy(table_.context);
  }

  const pardev_device_table& table() const { return table_; }

  absl::StatusOr<Tensors> Dispatch(const Op& op,
                                   absl::Span<const Tensor> inputs,
                                   Replica* replica) override;
  absl::StatusOr<Tensor> CopyFromHost(
      const TensorSpec& spec, absl::Span<const std::byte> bytes) override;

  absl::Status Synchronize() override {
    if (table_.synchronize == nullptr) return absl::OkStatus();
    return Consume(table_.synchronize(table_.context));
  }

 private:
  pardev_device_table table_;
};

// Gets its value once it exists, so that no failure can lose one.
class TableTensor final : public TensorHandle {
 public:
  TableTensor(Device& device, TensorSpec spec)
      : TensorHandle(device.shared_from_this(), spec.dtype),
        spec_(std::move(spec)) {}

  ~TableTensor() override {
    if (value_) table().release(table().context, *value_);
  }

  void* value() const { return *value_; }
  void set_value(void* value) { value_ = value; }

  absl::StatusOr<Shape> shape() const override { return spec_.shape; }

  absl::Status CopyToHost(absl::Span<std::byte> destination) const override {
    PARDEV_RETURN_IF_ERROR(CheckBytes(spec_, destination.size()));
    return Consume(table().copy_to_host(
        table().context, *value_, destination.data(), destination.size()));
  }

 private:
  const pardev_device_table& table() const {
    return static_cast<const TableDevice&>(*device()).table();
  }

  TensorSpec spec_;
  std::optional<void*> value_;
};

absl::StatusOr<Tensors> TableDevice::Dispatch(const Op& op,
                                              absl::Span<const Tensor> inputs,
                                              Replica* replica) {
  absl::FixedArray<pardev_tensor> held(inputs.size());
  absl::FixedArray<pardev_tensor*> handles(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    // CopyIn refuses a variable, even this device's own.
    if (inputs[i] != nullptr && inputs[i]->device().get() == this) {
      held[i].tensor = inputs[i];
    } else {
      PARDEV_ASSIGN_OR_RETURN(held[i].tensor, CopyIn(inputs[i]));
    }
    handles[i] = &held[i];
  }
  pardev_replica lent = {replica};
  pardev_outputs outputs = {.table_device = this};
  PARDEV_RETURN_IF_ERROR(Consume(table_.execute(
      table_.context, reinterpret_cast<const pardev_op*>(&op), handles.data(),
      handles.size(), replica == nullptr ? nullptr : &lent, &outputs)));
  for (Tensor& output : outputs.tensors) {
    if (output->device().get() == this) continue;
    PARDEV_ASSIGN_OR_RETURN(output, CopyIn(output));
  }
  return std::move(outputs.tensors);
}

absl::StatusOr<Tensor> TableDevice::CopyFromHost(
    const TensorSpec& spec, absl::Span<const std::byte> bytes) {
  PARDEV_RETURN_IF_ERROR(CheckBytes(spec, bytes.size()));
  auto tensor = std::make_shared<TableTensor>(*this, spec);
  const pardev_spec described = {static_cast<int>(spec.dtype),
                                 static_cast<int>(spec.shape.size()),
                                 spec.shape.data()};
  void* value = nullptr;
  PARDEV_RETURN_IF_ERROR(Consume(table_.copy_from_host(
      table_.context, &described, bytes.data(), bytes.size(), &value)));
  tensor->set_value(value);
  return tensor;
}

}  // namespace

void* ValueOf(const TensorHandle& tensor) {
  if (typeid(tensor) != typeid(TableTensor)) return nullptr;
  return static_cast<const TableTensor&>(tensor).value();
}

extern "C" {

pardev_error* pardev_device_create(const pardev_device_table* table,
                                   pardev_device** device) {
  return Guard([&] {
    const pardev_device_table known = Read(Need(table, "table"), "table");
    Need(known.name, "name");
    Need(known.copy_from_host, "copy_from_host");
    Need(known.copy_to_host, "copy_to_host");
    Need(known.release, "release");
    Need(known.execute, "execute");
    Need(device, "device");
    *device = new pardev_device{std::make_shared<TableDevice>(known)};
  });
}

pardev_error* pardev_outputs_add_value(pardev_outputs* outputs,
                                       const pardev_spec* spec, void* value) {
  return Guard([&] {
    if (Need(outputs, "outputs")->table_device == nullptr) {
      Throw(absl::FailedPreconditionError(
          "only a device's `execute` has values; use pardev_outputs_add"));
    }
    TensorSpec known = SpecFrom(spec);
    Value(ElementCount(known.shape));
    const auto tensor =
        std::make_shared<TableTensor>(*outputs->table_device, std::move(known));
    outputs->tensors.push_back(tensor);
    tensor->set_value(value);
  });
}

}  // extern "C"
}  // namespace pardev::internal::c
