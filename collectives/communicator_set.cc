#include "collectives/communicator_set.h"

#include <cstdint>
#include <iterator>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/backend.h"
#include "collectives/cuda/cuda_backend.h"
#include "collectives/endpoint.h"
#include "collectives/local_group.h"
#include "collectives/shared_memory/shared_memory_backend.h"
#include "pardev/collectives/communicator.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev {
namespace internal {

CommunicatorSet AssembleCommunicatorSet(
    std::shared_ptr<LocalGroup> group, absl::Duration timeout,
    absl::FunctionRef<std::unique_ptr<Backend>(int rank)> make_backend) {
  CommunicatorSet comms = {.group = std::move(group)};
  for (int rank = 0; rank < comms.group->size(); ++rank) {
    auto endpoint = std::make_unique<Endpoint>(comms.group, rank,
                                               make_backend(rank), timeout);
    comms.endpoints.push_back(endpoint.get());
    comms.communicators.push_back(
        std::make_unique<Communicator>(std::move(endpoint)));
  }
  return comms;
}

CommunicatorSet CreateSharedMemoryCommunicatorSet(
    std::vector<std::string> names, absl::Duration timeout) {
  const auto size = static_cast<int>(names.size());
  return AssembleCommunicatorSet(
      std::make_shared<LocalGroup>(std::move(names)), timeout,
      [size](int) { return CreateSharedMemoryBackend(size); });
}

absl::Status CheckGroupSize(int64_t size) {
  if (size >= 1 && size <= kMaxDevices) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "asked for ", size, " devices; the limit is 1 to ", kMaxDevices));
}

absl::Status CheckTimeout(absl::Duration timeout) {
  if (timeout > absl::ZeroDuration()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the timeout is ", absl::FormatDuration(timeout),
                   "; it must be positive, or infinite for none"));
}

absl::StatusOr<std::vector<std::string>> NamesOf(
    int64_t size, const CommunicatorOptions& options) {
  PARDEV_RETURN_IF_ERROR(CheckGroupSize(size));
  PARDEV_RETURN_IF_ERROR(CheckTimeout(options.timeout));
  std::vector<std::string> names = options.names;
  if (!names.empty() && std::cmp_not_equal(names.size(), size)) {
    return absl::InvalidArgumentError(
        absl::StrCat("got ", names.size(), " names for ", size, " ranks"));
  }
  names.resize(size);
  return names;
}

}  // namespace internal

absl::StatusOr<std::vector<std::unique_ptr<Communicator>>>
CreateSharedMemoryCommunicators(int size, const CommunicatorOptions& options) {
  PARDEV_ASSIGN_OR_RETURN(std::vector<std::string> names,
                          internal::NamesOf(size, options));
  return internal::CreateSharedMemoryCommunicatorSet(std::move(names),
                                                     options.timeout)
      .communicators;
}

absl::StatusOr<std::vector<std::unique_ptr<Communicator>>>
CreateCudaCommunicators(absl::Span<const int> gpus,
                        const CommunicatorOptions& options) {
  PARDEV_ASSIGN_OR_RETURN(const std::vector<std::string> names,
                          internal::NamesOf(std::ssize(gpus), options));
  PARDEV_RETURN_IF_ERROR(internal::ConnectGpus(gpus));
  return internal::CreateCudaCommunicatorSet(gpus, names, options.timeout,
                                             internal::Completion::kFinished)
      .communicators;
}

}  // namespace pardev
