#ifndef PARDEV_PYTHON_SRC_CORE_RUN_H_
#define PARDEV_PYTHON_SRC_CORE_RUN_H_

#include <nanobind/nanobind.h>

#include <optional>

#include "absl/time/time.h"
#include "python/src/core/session.h"

namespace pardev::python {

// ParallelDevice.run: calls `function` on every replica's thread, and returns
// the results or raises the first exception. Needs the GIL.
nanobind::list RunFunction(Session& session, nanobind::handle function,
                           std::optional<absl::Duration> timeout);

// For atexit: cancels every run, and waits for the replicas that are still at
// work. Throws what a signal's handler raises.
void StopRunsAtExit();

}  // namespace pardev::python

#endif  // PARDEV_PYTHON_SRC_CORE_RUN_H_
