#include "hosts/eager/cuda/late_errors.h"

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "gpu/device.h"
#include "gpu/pinned.h"
#include "gpu/runtime.h"
#include "hosts/eager/cuda/fault_record.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::gpu {
namespace {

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
  // Never reused, since a kernel may outlive its context.
  const size_t count = cuda::DeviceCount();
  PARDEV_ASSIGN_OR_RETURN(void* const memory,
                          cuda::AllocatePinned(count * sizeof(FaultRecord)));
  const absl::Span<FaultRecord> records(static_cast<FaultRecord*>(memory),
                                        count);
  std::uninitialized_fill(records.begin(), records.end(), FaultRecord());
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
