pardev_library(eager
  SOURCES ops.cc
  HEADERS context.h kernel.h ops.h
  PUBLIC pardev::parallel_device)
