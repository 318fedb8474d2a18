pardev_library(parallel_device
  SOURCES caching_allocator.cc device.cc device_collectives.cc execution.cc
          execution_state.cc executor.cc host_bytes.cc host_values.cc
          launcher.cc launcher_setup.cc launcher_timeouts.cc mirror.cc op.cc
          packing.cc parallel_device.cc parallel_tensor.cc replica.cc
          replica_collectives.cc task.cc tensor.cc tensor_request.cc tracer.cc transfer.cc
          watchdog.cc
  PUBLIC pardev::collectives absl::fixed_array
  PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
