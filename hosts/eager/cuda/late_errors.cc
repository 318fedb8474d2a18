#include "hosts/eager/cuda/late_errors.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <mutex>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "gpu/device.h"
#include "gpu/runtime.h"
#include "hosts/eager/cuda/fault_record.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::gpu {
namespace {

// Records are never freed or reused: a kernel may outlive its context, and
// freeing pinned memory waits for every GPU.
absl::StatusOr<absl::Span<FaultRecord>> NewRecords(size_t count) {
  constexpr size_t kRecordsPerSlab = 2048;
  static std::mutex mutex;
  static absl::Span<FaultRecord> unused;
  const std::scoped_lock lock(mutex);
  if (unused.size() < count) {
    const size_t size = std::max(count, kRecordsPerSlab);
    void* slab = nullptr;
    // With unified addressing, every GPU reaches it at this same address.
    PARDEV_RETURN_IF_ERROR(
        cuda::Check(cudaHostAlloc(&slab, size * sizeof(FaultRecord),
                                  cudaHostAllocPortable | cudaHostAllocMapped),
                    "allocating pinned memory"));
    unused = {static_cast<FaultRecord*>(slab), size};
    std::uninitialized_fill(unused.begin(), unused.end(), FaultRecord());
  }
  const absl::Span<FaultRecord> records = unused.first(count);
  unused.remove_prefix(count);
  return records;
}

std::string OutOfRange(absl::string_view what, const FaultDetails& details) {
  return absl::StrCat("the ", what, " ",
                      details.is_negative != 0
                          ? absl::StrCat(static_cast<int64_t>(details.index))
                          : absl::StrCat(details.index),
                      " is out of the range [0, ", details.limit, ")");
}

}  // namespace

absl::StatusOr<std::shared_ptr<LateErrors>> LateErrors::Create(int ordinal) {
  const cuda::DeviceScope scope(ordinal);
  PARDEV_RETURN_IF_ERROR(scope.status());
  PARDEV_ASSIGN_OR_RETURN(const absl::Span<FaultRecord> records,
                          NewRecords(cuda::DeviceCount()));
  return std::make_shared<LateErrors>(records);
}

absl::Status LateErrors::Describe(int ordinal) const {
  FaultRecord& record = records_[ordinal];
  const auto failed = [ordinal](absl::string_view op, absl::string_view why) {
    return absl::InvalidArgumentError(
        absl::StrCat("an earlier ", op, " on GPU:", ordinal, " failed: ", why));
  };
  switch (record.fault()) {
    case Fault::kNone:
      break;
    case Fault::kDiv:
      return failed("Div", "integer division by zero");
    case Fault::kGather:
      return failed("Gather", OutOfRange("index", record.details()));
    case Fault::kGatherGrad:
      return failed("GatherGrad", OutOfRange("index", record.details()));
    case Fault::kCrossEntropy:
      return failed("SparseSoftmaxCrossEntropy",
                    OutOfRange("label", record.details()));
  }
  return absl::OkStatus();
}

absl::Status LateErrors::Check() const {
  for (int ordinal = 0; ordinal < std::ssize(records_); ++ordinal) {
    const absl::Status error = Describe(ordinal);
    if (error.ok()) continue;
    return {error.code(),
            absl::StrCat(error.message(),
                         "; reads fail until that device is synchronized")};
  }
  return absl::OkStatus();
}

absl::Status LateErrors::Take(int ordinal) {
  absl::Status error = Describe(ordinal);
  if (!error.ok()) records_[ordinal].Clear();
  return error;
}

}  // namespace pardev::internal::gpu
