pardev_library(io SOURCES atomic_file.cc file.cc PUBLIC pardev::device_thread
  PRIVATE absl::span)
