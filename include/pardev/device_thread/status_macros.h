// Early returns for functions that return absl::Status or absl::StatusOr.

#ifndef PARDEV_DEVICE_THREAD_STATUS_MACROS_H_
#define PARDEV_DEVICE_THREAD_STATUS_MACROS_H_

#include <utility>

#include "absl/status/status.h"

// Returns the absl::Status that `...` gives, unless it is OK.
#define PARDEV_RETURN_IF_ERROR(...)                                          \
  do {                                                                       \
    if (::absl::Status pardev_status = (__VA_ARGS__); !pardev_status.ok()) { \
      return pardev_status;                                                  \
    }                                                                        \
  } while (false)

// Moves the value of an absl::StatusOr into `target`, which may be a
// declaration, or returns its error. Expands to several statements.
#define PARDEV_ASSIGN_OR_RETURN(target, ...)                                \
  PARDEV_INTERNAL_ASSIGN(PARDEV_INTERNAL_JOIN(pardev_result_, __COUNTER__), \
                         target, __VA_ARGS__)

#define PARDEV_INTERNAL_ASSIGN(result, target, ...)    \
  auto result = (__VA_ARGS__);                         \
  if (!result.ok()) return std::move(result).status(); \
  target = *std::move(result)

#define PARDEV_INTERNAL_JOIN(a, b) PARDEV_INTERNAL_JOIN_EXPANDED(a, b)
#define PARDEV_INTERNAL_JOIN_EXPANDED(a, b) a##b

#endif  // PARDEV_DEVICE_THREAD_STATUS_MACROS_H_
