pardev_library(device_thread
  SOURCES errors.cc fork_guard.cc
  HEADERS cpus.h device_thread.h status_macros.h
  PUBLIC absl::any_invocable absl::function_ref absl::status absl::statusor
         absl::strings absl::time Threads::Threads
  PRIVATE absl::cord PkgConfig::pardev_hwloc)
