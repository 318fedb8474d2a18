// What the handles of the C ABI hold.

#ifndef PARDEV_C_API_HANDLES_H_
#define PARDEV_C_API_HANDLES_H_

#include <cstddef>
#include <cstring>
#include <memory>

#include "absl/container/fixed_array.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "c_api/boundary.h"
#include "pardev/c/pardev.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/process_group.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

// NOLINTBEGIN(readability-identifier-naming): the names are C's.

struct pardev_processes {
  pardev::ProcessGroup group;
};

struct pardev_communicator {
  pardev::Communicator* communicator = nullptr;
  std::unique_ptr<pardev::Communicator> owner;  // Null if it is lent.
};

struct pardev_device {
  std::shared_ptr<pardev::Device> device;      // Owns nothing if it is lent.
  pardev::ParallelDevice* parallel = nullptr;  // The same, if it is one.
};

struct pardev_tensor {
  // Each thread keeps one freed handle, since most calls make one.
  static void* operator new(size_t size);
  static void operator delete(void* block);

  pardev::Tensor tensor;
};

struct pardev_replica {
  pardev::Replica* replica = nullptr;
  // What it lends.
  pardev_communicator communicator;
  pardev_device device;
};

struct pardev_outputs {
  pardev::Tensors tensors;
  pardev::Device* table_device = nullptr;  // In the `execute` of a table.
};

// NOLINTEND(readability-identifier-naming)

namespace pardev::internal::c {

// A pardev_op is an Op, so that a device's callback gets one without a copy.
const Op& OpFrom(const pardev_op* op);

// This process alone for null.
ProcessGroup ProcessesFrom(const pardev_processes* processes);

inline CallOptions CallOptionsFrom(const pardev_call_options* options) {
  if (options == nullptr) return {};
  return {.timeout = TimeoutFrom(Read(options, "options").timeout)};
}

// A null handle gives a null tensor, which the library refuses as it does any
// bad input: in all processes of a parallel device.
inline const Tensor& TensorFrom(const pardev_tensor* tensor) {
  static constinit const Tensor kNull;
  return tensor == nullptr ? kNull : tensor->tensor;
}

// The caller's tensors as one array, for the length of a call. They are copied
// bit by bit and never destroyed, since to count their references would cost
// more than all the rest that the boundary does.
class Inputs {
 public:
  Inputs(pardev_tensor* const* tensors, size_t count)
      : copies_(SpanOf(tensors, count, "inputs").size()) {
    for (size_t i = 0; i < count; ++i) {
      // NOLINTNEXTLINE(bugprone-undefined-memory-manipulation): two pointers.
      std::memcpy(copies_[i].bytes, &TensorFrom(tensors[i]), sizeof(Tensor));
    }
  }

  absl::Span<const Tensor> span() const {
    return {reinterpret_cast<const Tensor*>(copies_.data()), copies_.size()};
  }

 private:
  struct Copy {
    alignas(Tensor) std::byte bytes[sizeof(Tensor)];
  };
  absl::FixedArray<Copy> copies_;
};

// The `value` of a tensor of a table's device, or null.
void* ValueOf(const TensorHandle& tensor);

// A caller's room for tensors. Made before the work, so as to refuse it first.
class Room {
 public:
  Room(pardev_tensor** outputs, size_t* count)
      : outputs_(outputs), count_(count) {
    if (count != nullptr) SpanOf(outputs, *count, "outputs");
  }

  // Moves all of `tensors` there, or throws and leaves them.
  void Fill(Tensors& tensors) const;
  absl::Status Fill(absl::StatusOr<Tensors> tensors) const {
    if (!tensors.ok()) return tensors.status();
    Fill(*tensors);
    return absl::OkStatus();
  }

 private:
  pardev_tensor** outputs_;
  size_t* count_;
};

}  // namespace pardev::internal::c

#endif  // PARDEV_C_API_HANDLES_H_
