// Ops that take indices, and check each one.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "hosts/eager/cpu/kernels.h"
#include "hosts/eager/cpu/loops.h"
#include "hosts/eager/elements.h"
#include "pardev/collectives/dtype.h"
#include "pardev/hosts/eager/kernel.h"

namespace pardev::internal::cpu {
namespace {

// Calls visit(position, index) for each of `indices`, up to the first that is
// not in [0, limit). `what` is their name in that error.
absl::Status ForEachIndex(const KernelInput& indices, int64_t limit,
                          absl::string_view what,
                          absl::FunctionRef<void(size_t, size_t)> visit) {
  return VisitDType(indices.spec().dtype, [&]<typename T>(T) -> absl::Status {
    if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool>) {
      for (size_t position = 0; position < indices.size(); ++position) {
        const T index = indices.data<T>()[position];
        if (std::cmp_less(index, 0) || std::cmp_greater_equal(index, limit)) {
          return absl::InvalidArgumentError(
              absl::StrCat("the ", what, " ", +index, " at position ", position,
                           " is out of the range [0, ", limit, ")"));
        }
        visit(position, static_cast<size_t>(index));
      }
    }
    return absl::OkStatus();
  });
}

absl::Status Gather(const KernelCall& call) {
  const KernelInput& x = call.inputs[0];
  const size_t bytes = RowSize(x) * ElementSize(x.spec().dtype);
  return ForEachIndex(
      call.inputs[1], x.spec().shape[0], "index",
      [&](size_t position, size_t row) {
        std::memcpy(call.outputs[0].data<std::byte>() + (position * bytes),
                    x.data<std::byte>() + (row * bytes), bytes);
      });
}

absl::Status GatherGrad(const KernelCall& call) {
  const KernelOutput& out = call.outputs[0];
  const size_t size = RowSize(call.inputs[1]);
  return VisitArithmetic(out.spec().dtype, [&]<typename T>(T zero) {
    std::fill_n(out.data<T>(), out.size(), zero);
    return ForEachIndex(call.inputs[2], out.spec().shape[0], "index",
                        [&](size_t position, size_t row) {
                          LoopsOf<T>().add_to(
                              call.inputs[0].data<T>() + (position * size),
                              out.data<T>() + (row * size), size);
                        });
  });
}

absl::Status CrossEntropy(const KernelCall& call) {
  const KernelInput& logits = call.inputs[0];
  const size_t classes = RowSize(logits);
  return VisitFloat(logits.spec().dtype, [&]<typename T>(T) {
    return ForEachIndex(call.inputs[1], logits.spec().shape[1], "label",
                        [&](size_t example, size_t label) {
                          const size_t at = example * classes;
                          call.outputs[0].data<T>()[example] =
                              elements::ExampleLoss(
                                  logits.data<T>() + at, classes, label,
                                  call.outputs[1].data<T>() + at);
                        });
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

}  // namespace pardev::internal::cpu
