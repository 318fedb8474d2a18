#ifndef PARDEV_HOSTS_EAGER_DEVICE_NAME_H_
#define PARDEV_HOSTS_EAGER_DEVICE_NAME_H_

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace pardev::internal {

// A device's name, short or in TensorFlow's form.
struct DeviceName {
  // INVALID_ARGUMENT if `text` is malformed or names no type of device.
  static absl::StatusOr<DeviceName> Parse(absl::string_view text);

  // "CPU:0", or the full form for a device of another task. A missing index
  // stands for 0.
  std::string Canonical() const;

  bool IsLocal() const {
    return job == "localhost" && replica == 0 && task == 0;
  }

  std::string job = "localhost";  // In lower case.
  int replica = 0;
  int task = 0;
  std::string type;  // In upper case.
  std::optional<int> index;
};

// `text` in quotes, on one line and of bounded length.
std::string Quoted(absl::string_view text);

}  // namespace pardev::internal

#endif  // PARDEV_HOSTS_EAGER_DEVICE_NAME_H_
