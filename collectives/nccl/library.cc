#include "collectives/nccl/library.h"

#include <nccl.h>

#include <cstdlib>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "device_thread/shared_library.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::nccl {
namespace {

absl::Status CheckVersion(const SharedLibrary& file) {
  decltype(&ncclGetVersion) get_version = nullptr;
  PARDEV_RETURN_IF_ERROR(file.Find("ncclGetVersion", get_version));
  int version = 0;
  if (get_version(&version) == ncclSuccess &&
      version >= NCCL_VERSION(2, 18, 0) && version < NCCL_VERSION(3, 0, 0)) {
    return absl::OkStatus();
  }
  // Up to 2.8, the code had one digit for the minor version.
  const int major_unit = version < 10000 ? 1000 : 10000;
  return absl::FailedPreconditionError(absl::StrCat(
      file.file(), " is NCCL ", version / major_unit, ".",
      version % major_unit / 100, ".", version % 100,
      ", but pardev needs 2.18 or a later 2.x; install one, or name its file "
      "in PARDEV_NCCL_LIBRARY"));
}

}  // namespace

absl::Status Library::Check(ncclResult_t result,
                            absl::string_view doing) const {
  if (result == ncclSuccess) return absl::OkStatus();
  absl::StatusCode code = absl::StatusCode::kInternal;
  if (result == ncclSystemError || result == ncclRemoteError) {
    code = absl::StatusCode::kUnavailable;
  } else if (result == ncclInvalidUsage) {
    code = absl::StatusCode::kFailedPrecondition;
  }
  // It is the process's, so another communicator may have left it.
  const absl::string_view last = get_last_error(nullptr);
  return {code, absl::StrCat("NCCL failed while ", doing, ": ",
                             get_error_string(result),
                             last.empty() ? "" : "; its last warning: ", last)};
}

absl::StatusOr<Library> OpenLibrary() {
  const char* const shares = std::getenv("NCCL_COMM_SPLIT_SHARE_RESOURCES");
  if (shares != nullptr && absl::string_view(shares) == "0") {
    return absl::FailedPreconditionError(
        "with NCCL_COMM_SPLIT_SHARE_RESOURCES=0, pardev could not abort a call "
        "that hangs; unset it");
  }
  PARDEV_ASSIGN_OR_RETURN(
      const SharedLibrary file,
      SharedLibrary::Open("libnccl.so.2", "PARDEV_NCCL_LIBRARY"));
  PARDEV_RETURN_IF_ERROR(CheckVersion(file));
  Library library = {};
  absl::Status status;
  status.Update(file.Find("ncclGetErrorString", library.get_error_string));
  status.Update(file.Find("ncclGetLastError", library.get_last_error));
  status.Update(file.Find("ncclGetUniqueId", library.get_unique_id));
  status.Update(file.Find("ncclCommInitRankConfig", library.init_rank));
  status.Update(file.Find("ncclCommSplit", library.split));
  status.Update(file.Find("ncclCommGetAsyncError", library.get_async_error));
  status.Update(file.Find("ncclCommFinalize", library.finalize));
  status.Update(file.Find("ncclCommDestroy", library.destroy));
  status.Update(file.Find("ncclCommAbort", library.abort));
  status.Update(file.Find("ncclGroupStart", library.group_start));
  status.Update(file.Find("ncclGroupEnd", library.group_end));
  status.Update(file.Find("ncclAllReduce", library.all_reduce));
  status.Update(file.Find("ncclReduce", library.reduce));
  status.Update(file.Find("ncclReduceScatter", library.reduce_scatter));
  status.Update(file.Find("ncclBroadcast", library.broadcast));
  status.Update(file.Find("ncclAllGather", library.all_gather));
  status.Update(file.Find("ncclSend", library.send));
  status.Update(file.Find("ncclRecv", library.receive));
  if (!status.ok()) return status;
  return library;
}

const absl::StatusOr<Library>& LoadLibrary() {
  static const auto* const library = new absl::StatusOr<Library>(OpenLibrary());
  return *library;
}

}  // namespace pardev::internal::nccl
