// Ops that take indices. One that is out of range is recorded as a fault, and
// its part of the result is zero.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "gpu/host_device.h"
#include "gpu/launch.h"
#include "gpu/transfer.h"
#include "hosts/eager/cuda/addressing.h"
#include "hosts/eager/cuda/fault_record.h"
#include "hosts/eager/cuda/kernels.h"
#include "hosts/eager/elements.h"
#include "pardev/collectives/dtype.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/kernel.h"

namespace pardev::internal::gpu {
namespace {

class Indices {
 public:
  static constexpr size_t kBad = ~size_t{0};

  Indices(const KernelCall& call, int64_t limit, Fault fault)
      : values_(call.inputs.back()),
        limit_(limit),
        fault_(fault),
        faults_(FaultRecordOf(call)) {}

  // The index at `position`, or kBad. Of the threads that read a position, one
  // must `report`.
  PARDEV_HOST_DEVICE size_t At(size_t position, bool report) const {
    const int64_t value = values_[position].integer;
    const auto index = static_cast<uint64_t>(value);
    if (index < limit_) return index;
    if (report) {
      const bool is_negative = value < 0 && values_.dtype() != DType::kUint64;
      faults_->Report(fault_, {index, is_negative, limit_});
    }
    return kBad;
  }

 private:
  AnyElements values_;
  uint64_t limit_;
  Fault fault_;
  FaultRecord* faults_;
};

// A thread for each word of the result. Empty rows get one, to check the index.
template <typename Word>
struct CopyRows {
  PARDEV_HOST_DEVICE void operator()(size_t i) const {
    const size_t threads = width == 0 ? 1 : width;
    const size_t column = i % threads;
    const size_t row = indices.At(i / threads, column == 0);
    if (width == 0) return;
    out[i] = row == Indices::kBad ? Word{0} : x[(row * width) + column];
  }

  Indices indices;
  const Word* x;
  Word* out;
  size_t width;
};

template <typename Word>
absl::Status GatherWords(const KernelCall& call, size_t row_bytes) {
  const KernelInput& x = call.inputs[0];
  const size_t width = row_bytes / sizeof(Word);
  return cuda::ForEach(
      StreamOf(call), call.inputs[1].size() * std::max<size_t>(width, 1),
      CopyRows<Word>{Indices(call, x.spec().shape[0], Fault::kGather),
                     x.data<Word>(), call.outputs[0].data<Word>(), width});
}

absl::Status Gather(const KernelCall& call) {
  const KernelInput& x = call.inputs[0];
  const size_t indices = call.inputs[1].size();
  if (indices == 0) return absl::OkStatus();
  // Not from `x`, which may have no rows.
  const size_t bytes =
      call.outputs[0].size() / indices * ElementSize(x.spec().dtype);
  // A view of narrow elements may start anywhere, and a GPU faults on a word
  // that is not aligned.
  const uintptr_t offsets = bytes | reinterpret_cast<uintptr_t>(x.data()) |
                            reinterpret_cast<uintptr_t>(call.outputs[0].data());
  return offsets % sizeof(uint32_t) == 0 ? GatherWords<uint32_t>(call, bytes)
                                         : GatherWords<uint8_t>(call, bytes);
}

// Each thread owns one column of every kGroups-th row, and adds to them in the
// order of the indices. So the sums need no atomics, and are those of the CPU.
template <typename T>
struct AddRows {
  static constexpr size_t kGroups = 32;

  PARDEV_HOST_DEVICE void operator()(size_t i) const {
    const size_t threads = width == 0 ? 1 : width;
    const size_t column = i % threads;
    const size_t group = i / threads;
    for (size_t position = 0; position < count; ++position) {
      const size_t row = indices.At(position, i == 0);
      if (row == Indices::kBad || row % kGroups != group || width == 0) {
        continue;
      }
      T& total = out[(row * width) + column];
      total = elements::Add()(total, gradient[(position * width) + column]);
    }
  }

  Indices indices;
  size_t count;
  const T* gradient;
  T* out;
  size_t width;
};

absl::Status GatherGrad(const KernelCall& call) {
  const KernelOutput& out = call.outputs[0];
  const int64_t rows = out.spec().shape[0];
  const size_t width = RowSize(call.inputs[1]);
  return VisitArithmetic(out.spec().dtype, [&]<typename T>(T) -> absl::Status {
    PARDEV_RETURN_IF_ERROR(
        cuda::Fill(StreamOf(call), out.data(), 0, out.size() * sizeof(T)));
    const size_t groups = std::min<size_t>(rows, AddRows<T>::kGroups);
    return cuda::ForEach(
        StreamOf(call), std::max<size_t>(groups * width, 1),
        AddRows<T>{Indices(call, rows, Fault::kGatherGrad),
                   call.inputs[2].size(), call.inputs[0].data<T>(),
                   out.data<T>(), width});
  });
}

// A thread for each example.
template <typename T>
struct Losses {
  PARDEV_HOST_DEVICE void operator()(size_t example) const {
    const size_t at = example * classes;
    const size_t label = labels.At(example, true);
    if (label == Indices::kBad) {
      loss[example] = 0;
      for (size_t i = 0; i < classes; ++i) backprop[at + i] = 0;
      return;
    }
    loss[example] =
        elements::ExampleLoss(logits + at, classes, label, backprop + at);
  }

  Indices labels;
  const T* logits;
  T* loss;
  T* backprop;
  size_t classes;
};

absl::Status CrossEntropy(const KernelCall& call) {
  const KernelInput& logits = call.inputs[0];
  return VisitFloat(logits.spec().dtype, [&]<typename T>(T) {
    return cuda::ForEach(
        StreamOf(call), call.inputs[1].size(),
        Losses<T>{Indices(call, logits.spec().shape[1], Fault::kCrossEntropy),
                  logits.data<T>(), call.outputs[0].data<T>(),
                  call.outputs[1].data<T>(), RowSize(logits)});
  });
}

}  // namespace

KernelList IndexingKernels() {
  return {
      {"Gather", Gather},
      {"GatherGrad", GatherGrad},
      {"SparseSoftmaxCrossEntropy", CrossEntropy},
  };
}

}  // namespace pardev::internal::gpu
