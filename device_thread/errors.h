// Turns exceptions into statuses, and adds context to a status.

#ifndef PARDEV_DEVICE_THREAD_ERRORS_H_
#define PARDEV_DEVICE_THREAD_ERRORS_H_

#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace pardev::internal {

// Describes the exception being handled: RESOURCE_EXHAUSTED for
// std::bad_alloc, UNKNOWN with its text for any other.
absl::Status CurrentExceptionAsStatus();

// Calls `function`, which returns a Status or a StatusOr and may throw.
template <typename Function>
auto CatchExceptions(Function&& function) -> decltype(function()) {
  try {
    return std::forward<Function>(function)();
  } catch (...) {
    return CurrentExceptionAsStatus();
  }
}

// Returns the error with "`context`: " before its message. Keeps payloads.
absl::Status WithContext(const absl::Status& error, absl::string_view context);

// Joins the first few items with commas, and counts the rest, so that a message
// stays short however many ranks there are.
std::string ListFirstFew(absl::Span<const std::string> items);

}  // namespace pardev::internal

#endif  // PARDEV_DEVICE_THREAD_ERRORS_H_
