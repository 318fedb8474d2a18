// NCCL's functions, found at run time.

#ifndef PARDEV_COLLECTIVES_NCCL_LIBRARY_H_
#define PARDEV_COLLECTIVES_NCCL_LIBRARY_H_

#include <nccl.h>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace pardev::internal::nccl {

struct Library {
  // OK, or an error that says what NCCL reported while `doing` something.
  absl::Status Check(ncclResult_t result, absl::string_view doing) const;

  decltype(&ncclGetErrorString) get_error_string;
  decltype(&ncclGetLastError) get_last_error;
  decltype(&ncclGetUniqueId) get_unique_id;
  decltype(&ncclCommInitRankConfig) init_rank;
  decltype(&ncclCommSplit) split;
  decltype(&ncclCommGetAsyncError) get_async_error;
  decltype(&ncclCommFinalize) finalize;
  decltype(&ncclCommDestroy) destroy;
  decltype(&ncclCommAbort) abort;
  decltype(&ncclGroupStart) group_start;
  decltype(&ncclGroupEnd) group_end;
  decltype(&ncclAllReduce) all_reduce;
  decltype(&ncclReduce) reduce;
  decltype(&ncclReduceScatter) reduce_scatter;
  decltype(&ncclBroadcast) broadcast;
  decltype(&ncclAllGather) all_gather;
  decltype(&ncclSend) send;
  decltype(&ncclRecv) receive;
};

// Loads the file that PARDEV_NCCL_LIBRARY names, or else libnccl.so.2, and
// checks its version.
absl::StatusOr<Library> OpenLibrary();

// The same, but the first call settles the outcome.
const absl::StatusOr<Library>& LoadLibrary();

}  // namespace pardev::internal::nccl

#endif  // PARDEV_COLLECTIVES_NCCL_LIBRARY_H_
