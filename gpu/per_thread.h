#ifndef PARDEV_GPU_PER_THREAD_H_
#define PARDEV_GPU_PER_THREAD_H_

#include <pthread.h>

namespace pardev::internal::cuda {

// The calling thread's T, destroyed when the thread ends. Unlike a thread_local
// T, it is there for the destructors of statics and of other thread_locals.
template <typename T>
T& PerThread() {
  thread_local T* own = nullptr;
  if (own == nullptr) {
    static const pthread_key_t key = [] {
      pthread_key_t created = {};
      pthread_key_create(&created, [](void* value) {
        own = nullptr;
        delete static_cast<T*>(value);
      });
      return created;
    }();
    own = new T;
    pthread_setspecific(key, own);
  }
  return *own;
}

}  // namespace pardev::internal::cuda

#endif  // PARDEV_GPU_PER_THREAD_H_
