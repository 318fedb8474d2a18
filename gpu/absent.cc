// device.h, for a build without the CUDA toolkit.

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "gpu/device.h"

namespace pardev::internal::cuda {

int DeviceCount() { return 0; }

absl::Status CheckDevice(int ordinal) {
  return absl::UnimplementedError(absl::StrCat(
      "gpu:", ordinal,
      " is not available: pardev was built without CUDA. Install the CUDA "
      "toolkit, and configure again with -DPARDEV_CUDA=ON"));
}

absl::Status MakeCurrent(int ordinal) { return CheckDevice(ordinal); }

absl::Status SwapCurrentStream(int ordinal) { return CheckDevice(ordinal); }

absl::StatusOr<bool> EnablePeerAccess(int from, int /*to*/) {
  return CheckDevice(from);
}

}  // namespace pardev::internal::cuda
