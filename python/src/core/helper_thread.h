#ifndef PARDEV_PYTHON_SRC_CORE_HELPER_THREAD_H_
#define PARDEV_PYTHON_SRC_CORE_HELPER_THREAD_H_

#include <pthread.h>

#include <future>
#include <memory>
#include <stop_token>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "python/src/core/errors.h"
#include "python/src/core/interpreter.h"

namespace pardev::python {

// For a blocking call that has no way to return early. It runs on a thread of
// its own, which a signal leaves behind with its token asked to stop. If there
// is no thread to be had, it fails; or if `must_run`, since other processes
// count on it, it runs on this one.
template <typename Function>
auto CallOnHelperThread(Function function, bool must_run) {
  using Result = decltype(function(std::stop_token()));
  const auto task =
      std::make_shared<std::packaged_task<Result(std::stop_token)>>(
          std::move(function));
  std::future<Result> result = task->get_future();
  std::stop_source stop;
  try {
    std::thread([task, token = stop.get_token()] {
      pthread_setname_np(pthread_self(), "pardev:call");
      (*task)(token);
    }).detach();
  } catch (const std::system_error& error) {
    if (!must_run) {
      Raise(absl::ResourceExhaustedError(absl::StrCat(
          "cannot start a thread (", error.what(), "); check `ulimit -u`")));
    }
    WithoutGil([&] { (*task)(stop.get_token()); });
  }
  absl::Cleanup cancel = [&stop] { stop.request_stop(); };
  Await([&](absl::Duration slice) {
    return result.wait_for(absl::ToChronoNanoseconds(slice)) ==
           std::future_status::ready;
  });
  std::move(cancel).Cancel();
  return result.get();
}

}  // namespace pardev::python

#endif  // PARDEV_PYTHON_SRC_CORE_HELPER_THREAD_H_
