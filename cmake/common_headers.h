// The headers that most sources include, for the builds that precompile them.

#ifndef PARDEV_CMAKE_COMMON_HEADERS_H_
#define PARDEV_CMAKE_COMMON_HEADERS_H_

#include <algorithm>
#include <any>
#include <atomic>
#include <chrono>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <thread>
#include <variant>

#include "absl/container/fixed_array.h"
#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"

#endif  // PARDEV_CMAKE_COMMON_HEADERS_H_
