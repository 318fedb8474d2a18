#ifndef PARDEV_PYTHON_SRC_CORE_REPLICA_THREAD_H_
#define PARDEV_PYTHON_SRC_CORE_REPLICA_THREAD_H_

#include <nanobind/nanobind.h>

#include <vector>

#include "absl/time/time.h"

namespace pardev::python {

// The thread that makes this, while it is inside a replica's function: its name
// in the module threading, and the means for another thread to stop it. Every
// call needs the GIL.
class ReplicaThread {
 public:
  explicit ReplicaThread(int local_rank);
  ReplicaThread(const ReplicaThread&) = delete;
  ReplicaThread& operator=(const ReplicaThread&) = delete;
  ~ReplicaThread();

  // Raises KeyboardInterrupt in it, as soon as it runs Python code.
  void Interrupt();
  bool interrupted() const { return interrupted_; }

  // Whether it is in an `except`, a `finally` or an `__exit__` for the
  // pardev.Error or the KeyboardInterrupt that told it to stop. A loop that
  // catches one after another is not. Never releases the GIL.
  bool IsCleaningUp();

  // Whether it has computed since the last call, in native code that has kept
  // it from seeing the interruption.
  bool IsInNativeWork();

 private:
  nanobind::object HandledException() const;

  const decltype(PyThread_get_thread_ident()) id_ = PyThread_get_thread_ident();
  const nanobind::int_ key_{id_};
#ifndef Py_LIMITED_API
  const PyThreadState* const state_ = PyThreadState_Get();
#endif
  bool interrupted_ = false;
  nanobind::object stop_exception_;
  std::vector<nanobind::object> retired_;  // Earlier values of that.
  absl::Duration cpu_time_;
};

}  // namespace pardev::python

#endif  // PARDEV_PYTHON_SRC_CORE_REPLICA_THREAD_H_
