#include "python/src/core/interpreter.h"

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <atomic>
#include <exception>
#include <initializer_list>
#include <memory>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "device_thread/interruptible_wait.h"
#include "device_thread/notifier.h"

namespace pardev::python {
namespace {

// A thread that finds the GIL taken goes to sleep, and waking it costs more
// than a small collective. Replicas leave a collective together, so they spin
// for this long on a flag of their own, and ask for the GIL one after another.
constexpr absl::Duration kGilSpin = absl::Microseconds(20);
alignas(internal::kCacheAlignment) std::atomic<bool> gil_claimed = false;

// Whether this thread is inside a ReplicaGil.
thread_local bool in_replica = false;

// Never released, since nothing can be imported during shutdown.
nb::handle helpers;

struct Deferred {
  void (*destroy)(void*);
  void* object;
  Deferred* next;
};
alignas(internal::kCacheAlignment) std::atomic<Deferred*> deferred = nullptr;

// An array may own a tensor that owns an array, and so on without end. Past
// this depth the next link waits in `deferred`, so that the stack cannot
// overflow.
constexpr int kMaxDestructionDepth = 16;
thread_local int destruction_depth = 0;

int DestroyDeferred(void* /*unused*/) {
  ++destruction_depth;
  while (deferred.load() != nullptr) {
    for (Deferred* next = deferred.exchange(nullptr); next != nullptr;) {
      const std::unique_ptr<Deferred> entry(next);
      next = entry->next;
      entry->destroy(entry->object);
    }
  }
  --destruction_depth;
  return 0;
}

bool HasGil() {
  // PyGILState_Check alone is true once the interpreter is gone.
  if (PyGILState_GetThisThreadState() == nullptr) return false;
#ifdef Py_LIMITED_API
  // Since Python 3.12 a thread has a current state only while it has the GIL.
  return PyThreadState_GetDict() != nullptr;
#else
  return PyGILState_Check() != 0;
#endif
}

PyThreadState* DropGil() {
  PyThreadState* const state = PyEval_SaveThread();
  if (in_replica) gil_claimed.store(false, std::memory_order_release);
  return state;
}

void TakeGil(PyThreadState* state) {
  if (in_replica) {
    internal::Backoff backoff(kGilSpin,
                              internal::Backoff::Policy::kIfCpuIsFree);
    while ((gil_claimed.load() || gil_claimed.exchange(true)) &&
           backoff.Spin()) {
    }
  }
  EnterPython([state] { PyEval_RestoreThread(state); });
  if (deferred.load(std::memory_order_relaxed) != nullptr)
    DestroyDeferred(nullptr);
}

// Kept between runs, which is faster and preserves threading.local values.
class ThreadState {
 public:
  ThreadState() {
    EnterPython([] { PyGILState_Ensure(); });
    state_ = PyEval_SaveThread();
  }
  ThreadState(const ThreadState&) = delete;
  ThreadState& operator=(const ThreadState&) = delete;

  ~ThreadState() {
    // A replica may call exit(), and shutting down frees every thread's state.
    if (in_replica || Py_IsInitialized() == 0) return;
    EnterPython([this] {
      PyEval_RestoreThread(state_);
      PyGILState_Release(PyGILState_UNLOCKED);
    });
  }

  PyThreadState* get() const { return state_; }

 private:
  PyThreadState* state_;
};

}  // namespace

// Inlined into a destructor, it could terminate without running its cleanup.
[[gnu::noinline]] void EnterPython(absl::FunctionRef<void()> enter) {
  absl::Cleanup sleep = [] {
    while (true) pause();
  };
  enter();
  std::move(sleep).Cancel();
}

void ParkLateReplicas() {
  static const std::terminate_handler previous = std::get_terminate();
  std::set_terminate([] {
    while (in_replica && Py_IsInitialized() == 0) pause();
    previous();
  });
}

nb::object Call(nb::handle function,
                std::initializer_list<PyObject*> arguments) {
  PyObject* result = nullptr;
  EnterPython([&] {
    result = PyObject_Vectorcall(function.ptr(), arguments.begin(),
                                 arguments.size(), nullptr);
  });
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

void LoadHelpers() {
  helpers = nb::module_::import_("pardev._helpers").release();
}

nb::object Helper(const char* name) { return nb::getattr(helpers, name); }

nb::object CallHelper(const char* name,
                      std::initializer_list<PyObject*> arguments) {
  return Call(Helper(name), arguments);
}

GilRelease::GilRelease() : state_(DropGil()) {}

GilRelease::~GilRelease() { TakeGil(state_); }

bool Await(absl::FunctionRef<bool(absl::Duration)> wait_for,
           absl::FunctionRef<bool()> give_up) {
  return internal::WaitInterruptibly(
      [&](absl::Duration slice) {
        return WithoutGil([&] { return wait_for(slice); });
      },
      [&] {
        if (PyErr_CheckSignals() != 0) throw nb::python_error();
        return give_up();
      });
}

ReplicaGil::ReplicaGil() {
  thread_local const ThreadState state;
  in_replica = true;
  TakeGil(state.get());
}

ReplicaGil::~ReplicaGil() {
  DropGil();
  in_replica = false;
}

void DestroyUnderGil(void (*destroy)(void*), void* object) {
  const bool has_gil = HasGil();
  if (has_gil && destruction_depth < kMaxDestructionDepth) {
    ++destruction_depth;
    destroy(object);
    if (--destruction_depth == 0) DestroyDeferred(nullptr);
    return;
  }
  auto* const entry = new Deferred{destroy, object, deferred.load()};
  Deferred* head = entry->next;
  while (!deferred.compare_exchange_weak(head, entry)) entry->next = head;
  if (!has_gil && head == nullptr && Py_IsInitialized() != 0) {
    Py_AddPendingCall(DestroyDeferred, nullptr);
  }
}

}  // namespace pardev::python
