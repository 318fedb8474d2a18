# The doubles of the CUDA runtime, cuBLAS and NCCL. Linked ahead of pardev's
# libraries, it supplies every CUDA function, so the real runtime stays out.
add_library(pardev_gpu_double SHARED
  cublas.cc driver.cc machine.cc memory.cc streams.cc
)
pardev_set_options(pardev_gpu_double)
target_include_directories(pardev_gpu_double PUBLIC
  ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_include_directories(pardev_gpu_double SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(pardev_gpu_double PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
if(PARDEV_NCCL_INCLUDE_DIR)
  target_sources(pardev_gpu_double PRIVATE nccl.cc nccl_fabric.cc)
  target_include_directories(pardev_gpu_double SYSTEM PRIVATE ${PARDEV_NCCL_INCLUDE_DIR})
endif()

foreach(part main hardware)
  add_library(pardev_gpu_test_${part} OBJECT ${part}.cc)
  pardev_set_options(pardev_gpu_test_${part})
  target_link_libraries(pardev_gpu_test_${part} PUBLIC pardev::cuda GTest::gmock)
endforeach()

# Declares a program that runs against the double. SOURCES may be objects.
function(pardev_program_on_double name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  pardev_program(${name} SOURCES ${arg_SOURCES}
    LIBRARIES pardev_gpu_double pardev_host_kernels ${arg_LIBRARIES})
  # GNU ld would drop the double, which nothing before it calls.
  target_link_options(${name} PRIVATE LINKER:--no-as-needed)
  set_target_properties(${name} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
endfunction()

# Declares two GoogleTest programs from one set of objects, NAME_objects: NAME
# runs against the double, and NAME_on_gpu on hardware. DOUBLE_ONLY and
# HARDWARE_ONLY leave one out. KERNELS are the test's own .cu files.
function(pardev_gpu_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "DOUBLE_ONLY;HARDWARE_ONLY" ""
    "SOURCES;KERNELS;LIBRARIES")
  add_library(${name}_objects OBJECT ${arg_SOURCES})
  pardev_set_options(${name}_objects)
  pardev_set_test_options(${name}_objects)
  target_link_libraries(${name}_objects PUBLIC ${arg_LIBRARIES} pardev_gpu_test_main)
  set(libraries ${name}_objects pardev_gpu_test_main)

  if(NOT arg_HARDWARE_ONLY)
    pardev_kernels_as_cxx(kernels ${arg_KERNELS})
    pardev_program_on_double(${name} SOURCES ${kernels} LIBRARIES ${libraries})
    gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
      PROPERTIES TIMEOUT 300)
  endif()

  if(PARDEV_CUDA_DEVICE_CODE AND NOT arg_DOUBLE_ONLY)
    pardev_program(${name}_on_gpu SOURCES ${arg_KERNELS}
      LIBRARIES ${libraries} pardev_gpu_test_hardware)
    pardev_set_cuda_options(${name}_on_gpu)
    set_target_properties(${name}_on_gpu PROPERTIES
      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/on_gpu)
    add_dependencies(pardev_gpu_tests ${name}_on_gpu)
    add_test(NAME ${name}_on_gpu COMMAND ${name}_on_gpu)
    set_tests_properties(${name}_on_gpu PROPERTIES
      SKIP_RETURN_CODE 77 TIMEOUT 600 LABELS gpu RESOURCE_LOCK gpu)
  endif()
endfunction()

add_custom_target(pardev_gpu_tests)
