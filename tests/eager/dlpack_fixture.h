// A producer of DLPack tensors, and a look inside exported ones.

#ifndef PARDEV_TESTS_EAGER_DLPACK_FIXTURE_H_
#define PARDEV_TESTS_EAGER_DLPACK_FIXTURE_H_

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "hosts/eager/dlpack/abi.h"
#include "pardev/hosts/eager/dlpack.h"
#include "tests/eager/fixture.h"

namespace pardev::testing {

namespace dlpack = internal::dlpack;

// Describes float32 memory, and counts the calls of its deleters.
class Producer {
 public:
  Producer(void* data, std::vector<int64_t> shape,
           std::vector<int64_t> strides = {})
      : shape_(std::move(shape)), strides_(std::move(strides)) {
    const auto count = [](auto* self) { ++*static_cast<int*>(self->context); };
    managed.context = legacy_.context = &deletions;
    managed.deleter = count;
    legacy_.deleter = count;
    managed.array = {.data = data,
                     .rank = static_cast<int32_t>(shape_.size()),
                     .shape = shape_.data(),
                     .strides = strides_.empty() ? nullptr : strides_.data()};
  }

  DLManagedTensorVersioned* versioned() {
    return reinterpret_cast<DLManagedTensorVersioned*>(&managed);
  }

  DLManagedTensor* legacy() {
    legacy_.array = managed.array;
    return reinterpret_cast<DLManagedTensor*>(&legacy_);
  }

  dlpack::Versioned managed;
  int deletions = 0;

 private:
  std::vector<int64_t> shape_;
  std::vector<int64_t> strides_;
  dlpack::Legacy legacy_;
};

inline std::shared_ptr<dlpack::Versioned> Consume(
    absl::StatusOr<DLManagedTensorVersioned*> exported) {
  return {reinterpret_cast<dlpack::Versioned*>(Must(std::move(exported))),
          dlpack::Release<dlpack::Versioned>};
}

}  // namespace pardev::testing

#endif  // PARDEV_TESTS_EAGER_DLPACK_FIXTURE_H_
