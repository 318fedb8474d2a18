// pardev.ProcessGroup, and the stores from which one is made.

#ifndef PARDEV_PYTHON_SRC_CORE_PROCESSES_H_
#define PARDEV_PYTHON_SRC_CORE_PROCESSES_H_

#include <nanobind/nanobind.h>

#include "pardev/collectives/process_group.h"

namespace pardev::python {

// The group that these two arguments of ParallelDevice name. Needs the GIL.
ProcessGroup ReadProcesses(nanobind::handle communicator,
                           nanobind::handle processes);

// Fails the creation that other processes are waiting for, since this one's
// `keywords` or other arguments raised `error`. Blocks as a creation does.
void RefuseCreation(const nanobind::kwargs& keywords,
                    const nanobind::python_error& error);

void DefineProcesses(nanobind::module_& module);

}  // namespace pardev::python

#endif  // PARDEV_PYTHON_SRC_CORE_PROCESSES_H_
