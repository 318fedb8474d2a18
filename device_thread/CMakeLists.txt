pardev_library(device_thread
  SOURCES cgroup.cc cpus.cc device_thread.cc errors.cc first_error.cc fork_guard.cc
          notifier.cc poller.cc shared_library.cc stopwatch.cc thread.cc topology.cc
          work_queue.cc
  PUBLIC absl::any_invocable absl::function_ref absl::status absl::statusor
         absl::span absl::strings absl::time Threads::Threads
  PRIVATE absl::cleanup absl::cord PkgConfig::pardev_hwloc ${CMAKE_DL_LIBS})
