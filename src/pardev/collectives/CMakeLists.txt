pardev_library(collectives
  SOURCES dtype.cc float16.cc reduction.cc tensor_spec.cc
  HEADERS communicator.h dtype.h float16.h reduction.h tensor_spec.h
  PUBLIC pardev::device_thread absl::inlined_vector absl::span
  PRIVATE hwy::hwy)

include(shared_memory/Kernels.cmake)
