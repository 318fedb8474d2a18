#include "device_thread/errors.h"

#include <cxxabi.h>

#include <cstddef>
#include <exception>
#include <new>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace pardev::internal {

namespace {

absl::Status DescribeCurrentException() {
  try {
    throw;
  } catch (const abi::__forced_unwind&) {
    throw;  // pthread_exit, which aborts the process if swallowed.
  } catch (const std::bad_alloc& error) {
    return absl::ResourceExhaustedError(
        absl::StrCat("out of memory: ", error.what()));
  } catch (const std::exception& error) {
    return absl::UnknownError(absl::StrCat("exception: ", error.what()));
  } catch (const char* text) {
    return absl::UnknownError(absl::StrCat("exception: ", text));
  } catch (...) {
    return absl::UnknownError("an exception that is not a std::exception");
  }
}

}  // namespace

absl::Status CurrentExceptionAsStatus() {
  try {
    return DescribeCurrentException();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("");  // Needs no memory.
  }
}

std::string ListFirstFew(absl::Span<const std::string> items) {
  constexpr size_t kMost = 16;
  std::string text = absl::StrJoin(items.subspan(0, kMost), ", ");
  if (items.size() > kMost)
    absl::StrAppend(&text, " and ", items.size() - kMost, " more");
  return text;
}

absl::Status WithContext(const absl::Status& error, absl::string_view context) {
  absl::Status result(error.code(),
                      absl::StrCat(context, ": ", error.message()));
  error.ForEachPayload([&](absl::string_view type, const absl::Cord& payload) {
    result.SetPayload(type, payload);
  });
  return result;
}

}  // namespace pardev::internal
