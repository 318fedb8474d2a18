pardev_library(parallel_device
  SOURCES device.cc executor.cc host_bytes.cc host_values.cc op.cc tensor.cc
  HEADERS device.h execution.h executor.h host_values.h op.h parallel_device.h
          parallel_tensor.h replica.h tensor.h
  PUBLIC pardev::collectives absl::fixed_array)
