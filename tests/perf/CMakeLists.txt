# Variants of pardev_perf, which tests/python/test_perf_program.py runs.

pardev_program(pardev_perf_faulty SOURCES faulty_backend.cc LIBRARIES pardev_perf_objects)
target_link_options(pardev_perf_faulty PRIVATE
  LINKER:--wrap=_ZN6pardev8internal25CreateSharedMemoryBackendEi)
set_target_properties(pardev_perf_faulty PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

if(PARDEV_HAS_CUDA)
  pardev_program_on_double(pardev_perf_on_double LIBRARIES pardev_perf_objects)
endif()
