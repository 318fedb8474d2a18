// What the fuzz targets share. scripts/fuzz builds and runs them.

#ifndef PARDEV_TESTS_FUZZ_HARNESS_H_
#define PARDEV_TESTS_FUZZ_HARNESS_H_

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "parallel_device/host_bytes.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::testing {

inline void Require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "broken rule: %s\n", rule);
  std::abort();
}

// Returns the path of a file in memory that holds `bytes` until the next call.
inline std::filesystem::path FileWith(const std::string& bytes) {
  static const int descriptor = memfd_create("input", 0);
  const auto size = static_cast<ssize_t>(bytes.size());
  Require(pwrite(descriptor, bytes.data(), bytes.size(), 0) == size &&
              ftruncate(descriptor, size) == 0,
          "the input can be written");
  return absl::StrCat("/proc/self/fd/", descriptor);
}

class PlainTensor final : public TensorHandle {
 public:
  PlainTensor(std::shared_ptr<Device> device, internal::HostBytes value)
      : TensorHandle(std::move(device), value.spec().dtype),
        value_(std::move(value)) {}

  absl::StatusOr<Shape> shape() const override { return value_.spec().shape; }
  const void* data() const override { return value_.bytes().data(); }
  absl::Status CopyToHost(absl::Span<std::byte> destination) const override {
    std::ranges::copy(value_.bytes(), destination.begin());
    return absl::OkStatus();
  }

 private:
  internal::HostBytes value_;
};

// Holds each tensor in a heap block of its exact size, and counts them.
class CountingDevice final : public Device {
 public:
  CountingDevice() : Device("counting", {.host_memory = true}) {}

  int allocations() const { return allocations_; }

  absl::StatusOr<Tensors> Dispatch(const Op& /*op*/,
                                   absl::Span<const Tensor> /*inputs*/,
                                   Replica* /*replica*/) override {
    return absl::UnimplementedError("no ops");
  }

  absl::StatusOr<Allocation> Allocate(const TensorSpec& spec) override {
    ++allocations_;
    PARDEV_ASSIGN_OR_RETURN(internal::HostBytes value,
                            internal::HostBytes::Allocate(spec));
    void* const data = value.bytes().data();
    return Allocation{
        std::make_shared<PlainTensor>(shared_from_this(), std::move(value)),
        data};
  }

  absl::StatusOr<Tensor> CopyFromHost(
      const TensorSpec& spec, absl::Span<const std::byte> bytes) override {
    Require(*spec.ByteSize() == bytes.size(), "the bytes fit the spec");
    PARDEV_ASSIGN_OR_RETURN(Allocation result, Allocate(spec));
    std::ranges::copy(bytes, static_cast<std::byte*>(result.data));
    return std::move(result.tensor);
  }

 private:
  int allocations_ = 0;
};

inline std::string BytesOf(const Tensor& tensor) {
  return {static_cast<const char*>(tensor->data()),
          *tensor->spec()->ByteSize()};
}

// Checks what every refusal of a file promises.
inline void RequireCleanRefusal(const absl::Status& error,
                                const CountingDevice& device) {
  Require(absl::IsDataLoss(error) || absl::IsInvalidArgument(error) ||
              absl::IsUnimplemented(error) || absl::IsNotFound(error),
          "the error has a documented code");
  Require(error.message().size() < 4096, "the message is short");
  Require(device.allocations() == 0, "a refusal comes before any allocation");
}

}  // namespace pardev::testing

#endif  // PARDEV_TESTS_FUZZ_HARNESS_H_
