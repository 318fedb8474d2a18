#include "python/src/core/replica_thread.h"

#include <nanobind/nanobind.h>
#include <pthread.h>

#include <ctime>
#include <utility>

#include "absl/time/time.h"
#include "python/src/core/interpreter.h"

namespace pardev::python {
namespace {

// A chain of exceptions may be a cycle.
constexpr int kMaxContexts = 100;

}  // namespace

// Only for this long is the thread listed, since nobody could join it.
ReplicaThread::ReplicaThread(int local_rank) {
  // The thread's Python state owns it.
  thread_local const nb::handle thread =
      CallHelper("name_this_thread", {nb::int_(local_rank).ptr()});
  Helper("active_threads")[key_] = thread;
}

ReplicaThread::~ReplicaThread() {
  // An interruption that comes too late must not hit the next run.
  if (interrupted_) PyThreadState_SetAsyncExc(id_, nullptr);
  if (PyDict_DelItem(Helper("active_threads").ptr(), key_.ptr()) != 0) {
    PyErr_Clear();
  }
}

void ReplicaThread::Interrupt() {
  interrupted_ = true;
#ifdef Py_LIMITED_API
  if (PySet_Add(Helper("unseen").ptr(), key_.ptr()) != 0) PyErr_Clear();
  PyThreadState_SetAsyncExc(id_, Helper("Interruption").ptr());
#else
  PyThreadState_SetAsyncExc(id_, PyExc_KeyboardInterrupt);
#endif
  // Its finalizer could run Python code, and so let this thread leave.
  if (stop_exception_.is_valid())
    retired_.push_back(std::move(stop_exception_));
}

nb::object ReplicaThread::HandledException() const {
  const int collects = PyGC_Disable();  // Finalizers may release the GIL.
  const nb::object all =
      nb::steal(PyObject_CallNoArgs(Helper("current_exceptions").ptr()));
  if (collects != 0) PyGC_Enable();
  if (!all.is_valid()) throw nb::python_error();
  PyObject* const own = PyDict_GetItem(all.ptr(), key_.ptr());
  // Before Python 3.12, its type, value and traceback.
  return nb::borrow(
      own != nullptr && PyTuple_Check(own) ? PyTuple_GetItem(own, 1) : own);
}

bool ReplicaThread::IsCleaningUp() {
  const nb::object error_type = Helper("Error");
  nb::object first_stop;
  nb::object link = HandledException();
  for (int depth = 0; depth < kMaxContexts && link.is_valid() &&
                      PyExceptionInstance_Check(link.ptr());
       ++depth) {
    if (link.is(stop_exception_)) return true;
    if (PyErr_GivenExceptionMatches(link.ptr(), PyExc_KeyboardInterrupt) != 0 ||
        PyErr_GivenExceptionMatches(link.ptr(), error_type.ptr()) != 0) {
      first_stop = link;
    }
    link = nb::steal(PyException_GetContext(link.ptr()));
  }
  if (stop_exception_.is_valid()) return false;
  stop_exception_ = std::move(first_stop);
  return stop_exception_.is_valid();
}

bool ReplicaThread::IsInNativeWork() {
  clockid_t clock = 0;
  timespec now = {};
#ifdef Py_LIMITED_API
  const bool unseen =
      interrupted_ && PySet_Contains(Helper("unseen").ptr(), key_.ptr()) == 1;
#else
  const bool unseen = state_->async_exc != nullptr;
#endif
  if (!unseen || pthread_getcpuclockid(id_, &clock) != 0 ||
      clock_gettime(clock, &now) != 0) {
    return false;
  }
  const absl::Duration time = absl::DurationFromTimespec(now);
  return std::exchange(cpu_time_, time) != time;
}

}  // namespace pardev::python
