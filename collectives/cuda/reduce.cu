#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <vector>

#include "absl/status/status.h"
#include "collectives/complex_product.h"
#include "collectives/cuda/arithmetic.h"
#include "collectives/cuda/pack.h"
#include "collectives/cuda/reduce.h"
#include "collectives/shared_memory/reduce_kernel.h"
#include "gpu/buffer.h"
#include "gpu/host_device.h"
#include "gpu/launch.h"
#include "gpu/stream.h"
#include "gpu/transfer.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::cuda {
namespace {

// So many pointers travel as the kernel's parameters.
constexpr size_t kInlinePointers = 64;

// The inputs, then the outputs.
struct Pointers {
  PARDEV_HOST_DEVICE std::byte* operator[](int index) const {
    return many != nullptr ? many[index] : few[index];
  }

  std::byte* few[kInlinePointers] = {};
  std::byte* const* many = nullptr;  // In GPU memory.
};

void ListPointers(const ReduceArguments& arguments, std::byte** list) {
  for (const std::byte* input : arguments.inputs) {
    *list++ = const_cast<std::byte*>(input);
  }
  for (std::byte* output : arguments.outputs) *list++ = output;
}

// A thread reads all its inputs before it writes, so an output may be an input.
template <typename T>
class ReduceKernel {
 public:
  ReduceKernel(const ReduceArguments& arguments, const Pointers& pointers)
      : runs_(arguments.outputs[0], arguments.count),
        reduction_(arguments.reduction),
        input_count_(static_cast<int>(arguments.inputs.size())),
        output_count_(static_cast<int>(arguments.outputs.size())),
        pointers_(pointers) {}

  size_t count() const { return runs_.count(); }

  PARDEV_HOST_DEVICE void operator()(size_t index) const {
    const Run run = runs_[index];
    Values values = Values::Load(pointers_[0], run);
    Wide totals[kLanes];
    for (size_t i = 0; i < kLanes; ++i) {
      totals[i] = Rules::Widen(values.lanes[i]);
    }
    for (int input = 1; input < input_count_; ++input) {
      Accumulate(Values::Load(pointers_[input], run), totals);
    }
    if (reduction_ == Reduction::kMean) {
      for (size_t i = 0; i < kLanes; ++i) {
        totals[i] /= static_cast<Wide>(input_count_);
      }
    }
    for (size_t i = 0; i < kLanes; ++i) {
      values.lanes[i] = Rules::Narrow(totals[i]);
    }
    for (int output = 0; output < output_count_; ++output) {
      values.Store(pointers_[input_count_ + output], run);
    }
  }

 private:
  static constexpr size_t kLanes = kPackBytes / sizeof(T);
  using Rules = Arithmetic<T>;
  using Wide = typename Rules::Wide;
  using Values = Pack<typename Rules::Stored>;

  template <Reduction kReduction>
  PARDEV_HOST_DEVICE static void Combine(const Values& values, Wide* totals) {
    for (size_t i = 0; i < kLanes; ++i) {
      totals[i] = Rules::template Combine<kReduction>(
          totals[i], Rules::Widen(values.lanes[i]));
    }
  }

  // All threads take the same branch, which costs little beside the load.
  PARDEV_HOST_DEVICE void Accumulate(const Values& values, Wide* totals) const {
    if (reduction_ == Reduction::kSum || reduction_ == Reduction::kMean) {
      Combine<Reduction::kSum>(values, totals);
    } else if (reduction_ == Reduction::kProd) {
      Combine<Reduction::kProd>(values, totals);
    } else if (reduction_ == Reduction::kMin) {
      Combine<Reduction::kMin>(values, totals);
    } else if (reduction_ == Reduction::kMax) {
      Combine<Reduction::kMax>(values, totals);
    } else if constexpr (std::is_integral_v<T>) {
      if (reduction_ == Reduction::kAnd) {
        Combine<Reduction::kAnd>(values, totals);
      } else if (reduction_ == Reduction::kOr) {
        Combine<Reduction::kOr>(values, totals);
      } else {
        Combine<Reduction::kXor>(values, totals);
      }
    }
  }

  Runs<typename Rules::Stored> runs_;
  Reduction reduction_;
  int input_count_;
  int output_count_;
  Pointers pointers_;
};

template <typename T>
struct ComplexProductKernel {
  PARDEV_HOST_DEVICE void operator()(size_t index) const {
    const T* const first = At(0, index);
    ComplexProduct<T> product = {first[0], first[1]};
    for (int input = 1; input < input_count; ++input) {
      product.Multiply(At(input, index));
    }
    for (int output = input_count; output < pointer_count; ++output) {
      product.Store(At(output, index));
    }
  }

  PARDEV_HOST_DEVICE T* At(int pointer, size_t index) const {
    return reinterpret_cast<T*>(pointers[pointer]) + (2 * index);
  }

  Pointers pointers;
  int input_count;
  int pointer_count;
};

template <typename T>
absl::Status MultiplyComplex(Stream& stream, const ReduceArguments& arguments,
                             const Pointers& pointers) {
  const auto inputs = static_cast<int>(arguments.inputs.size());
  const auto outputs = static_cast<int>(arguments.outputs.size());
  return ForEach(stream, arguments.count,
                 ComplexProductKernel<T>{pointers, inputs, inputs + outputs});
}

struct ExchangeKernel {
  using Bytes = Pack<uint8_t>;

  PARDEV_HOST_DEVICE void operator()(size_t index) const {
    const Run run = runs[index];
    const Bytes first = Bytes::Load(copies[0].from, run);
    const Bytes second = Bytes::Load(copies[1].from, run);
    first.Store(copies[0].to, run);
    second.Store(copies[1].to, run);
  }

  Runs<uint8_t> runs;
  Route copies[2];
};

}  // namespace

absl::Status EnqueueReduce(Stream& stream, const ReduceArguments& arguments) {
  if (arguments.count == 0 || arguments.outputs.empty()) {
    return absl::OkStatus();
  }
  ReduceArguments plain = arguments.ByParts();
  if (arguments.inputs.size() == 1) {
    // A copy keeps the payloads of NaNs.
    plain.count *= ElementSize(plain.dtype);
    plain.dtype = DType::kUint8;
  } else if (arguments.dtype == DType::kBool &&
             arguments.reduction == Reduction::kSum) {
    plain.reduction = Reduction::kOr;  // All else is as for an integer.
  }
  Pointers pointers;
  Buffer table;
  const size_t listed = plain.inputs.size() + plain.outputs.size();
  if (listed <= kInlinePointers) {
    ListPointers(plain, pointers.few);
  } else {
    std::vector<std::byte*> list(listed);
    ListPointers(plain, list.data());
    PARDEV_ASSIGN_OR_RETURN(
        table, Buffer::Allocate(stream, listed * sizeof(std::byte*)));
    PARDEV_RETURN_IF_ERROR(Upload(stream, table.get(),
                                  static_cast<const void*>(list.data()),
                                  table.size()));
    pointers.many = static_cast<std::byte* const*>(table.get());
  }
  if (IsComplex(plain.dtype)) {
    return plain.dtype == DType::kComplex64
               ? MultiplyComplex<float>(stream, plain, pointers)
               : MultiplyComplex<double>(stream, plain, pointers);
  }
  return VisitDType(plain.dtype, [&](auto element) {
    using T = decltype(element);
    using Number = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;
    const ReduceKernel<Number> kernel(plain, pointers);
    return ForEach(stream, kernel.count(), kernel);
  });
}

absl::Status EnqueueExchange(Stream& stream, Route first, Route second,
                             size_t bytes) {
  if (bytes == 0) return absl::OkStatus();
  const ExchangeKernel kernel = {{first.to, bytes}, {first, second}};
  return ForEach(stream, kernel.runs.count(), kernel);
}

}  // namespace pardev::internal::cuda
