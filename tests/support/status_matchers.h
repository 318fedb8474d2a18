// GoogleTest assertions for absl::Status and absl::StatusOr.

#ifndef PARDEV_TESTS_SUPPORT_STATUS_MATCHERS_H_
#define PARDEV_TESTS_SUPPORT_STATUS_MATCHERS_H_

#include <ostream>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::testing {

inline absl::Status StatusOf(const absl::Status& status) { return status; }

template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

inline ::testing::AssertionResult IsOk(const absl::Status& status) {
  if (status.ok()) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << status;
}

// True if `status` has `code` and its message contains every phrase.
inline ::testing::AssertionResult IsError(
    const absl::Status& status, absl::StatusCode code,
    const std::vector<std::string>& phrases) {
  if (status.code() != code) {
    return ::testing::AssertionFailure()
           << "expected " << code << ", got " << status;
  }
  for (const std::string& phrase : phrases) {
    if (std::string(status.message()).find(phrase) == std::string::npos) {
      return ::testing::AssertionFailure()
             << "no \"" << phrase << "\" in " << status;
    }
  }
  return ::testing::AssertionSuccess();
}

}  // namespace pardev::testing

#define EXPECT_OK(result) \
  EXPECT_TRUE(::pardev::testing::IsOk(::pardev::testing::StatusOf(result)))

#define ASSERT_OK(result) \
  ASSERT_TRUE(::pardev::testing::IsOk(::pardev::testing::StatusOf(result)))

// EXPECT_ERROR(result, kInvalidArgument, "a phrase", "another");
#define EXPECT_ERROR(result, code, ...)                                       \
  EXPECT_TRUE(::pardev::testing::IsError(::pardev::testing::StatusOf(result), \
                                         ::absl::StatusCode::code,            \
                                         {__VA_ARGS__}))

#define ASSERT_OK_AND_ASSIGN(target, expression)                         \
  ASSERT_OK_AND_ASSIGN_NAMED(PARDEV_INTERNAL_JOIN(result_, __COUNTER__), \
                             target, expression)

// NOLINTBEGIN(bugprone-macro-parentheses): two of these are declarations.
#define ASSERT_OK_AND_ASSIGN_NAMED(result, target, expression) \
  auto result = (expression);                                  \
  ASSERT_OK(result);                                           \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#endif  // PARDEV_TESTS_SUPPORT_STATUS_MATCHERS_H_
