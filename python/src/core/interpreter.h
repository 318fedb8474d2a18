// Taking and releasing the GIL, safely from any thread and at exit.

#ifndef PARDEV_PYTHON_SRC_CORE_INTERPRETER_H_
#define PARDEV_PYTHON_SRC_CORE_INTERPRETER_H_

#include <nanobind/nanobind.h>

#include <initializer_list>
#include <memory>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"

namespace pardev::python {

namespace nb = nanobind;

// Calls `enter`, which takes the GIL or runs Python code, and does not throw.
// An interpreter that is shutting down ends such a thread by unwinding it,
// which would abort the process; the thread sleeps until the exit instead.
void EnterPython(absl::FunctionRef<void()> enter);

// From now on a replica also sleeps if that happens to it under another
// library's frames, where the unwinding ends in std::terminate.
void ParkLateReplicas();

// Calls a Python function. Throws what it raises.
nb::object Call(nb::handle function,
                std::initializer_list<PyObject*> arguments);

// Imports pardev._helpers, gets a name of it, and calls a function of it.
void LoadHelpers();
nb::object Helper(const char* name);
nb::object CallHelper(const char* name,
                      std::initializer_list<PyObject*> arguments);

// Releases the GIL while it lives.
class GilRelease {
 public:
  GilRelease();
  GilRelease(const GilRelease&) = delete;
  GilRelease& operator=(const GilRelease&) = delete;
  ~GilRelease();

 private:
  PyThreadState* state_;
};

template <typename Function>
auto WithoutGil(Function&& function) {
  const GilRelease release;
  return std::forward<Function>(function)();
}

// WaitInterruptibly, with `wait_for` called without the GIL. Between its calls,
// runs the handlers of signals, throws what they raise, and asks `give_up`.
bool Await(
    absl::FunctionRef<bool(absl::Duration)> wait_for,
    absl::FunctionRef<bool()> give_up = [] { return false; });

// Holds the GIL on one of pardev's threads while it lives. The thread keeps its
// Python state until it ends, for which it needs the GIL once more.
class ReplicaGil {
 public:
  ReplicaGil();
  ReplicaGil(const ReplicaGil&) = delete;
  ReplicaGil& operator=(const ReplicaGil&) = delete;
  ~ReplicaGil();
};

// Calls `destroy(object)` at once, or after the destruction that led here, if
// this thread holds the GIL, and otherwise leaves that to one that does. It
// never waits, so the caller may hold locks.
void DestroyUnderGil(void (*destroy)(void*), void* object);

// Makes an object that is destroyed under the GIL, whichever thread drops it.
template <typename T, typename... Arguments>
std::shared_ptr<T> MakeSharedUnderGil(Arguments&&... arguments) {
  return std::shared_ptr<T>(
      new T(std::forward<Arguments>(arguments)...), [](T* object) {
        DestroyUnderGil([](void* self) { delete static_cast<T*>(self); },
                        object);
      });
}

}  // namespace pardev::python

#endif  // PARDEV_PYTHON_SRC_CORE_INTERPRETER_H_
