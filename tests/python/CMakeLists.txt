# pardev._core, linked against the double of CUDA for test_gpu.py.
add_library(pardev_core_on_double MODULE $<TARGET_OBJECTS:_core>)
target_link_libraries(pardev_core_on_double PRIVATE
  pardev_gpu_double pardev_host_kernels pardev::eager nanobind-static)
# GNU ld would drop the double, which nothing before it calls.
target_link_options(pardev_core_on_double PRIVATE LINKER:--no-as-needed)
set_target_properties(pardev_core_on_double PROPERTIES PREFIX "" OUTPUT_NAME _core
  LINKER_LANGUAGE CXX)
