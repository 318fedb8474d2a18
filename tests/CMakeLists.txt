include(GoogleTest)

# Test code is not optimized: it compiles several times as fast, and the time
# goes into the library.
set(pardev_test_flags -O0)

file(CONFIGURE OUTPUT empty.cc CONTENT "")
add_library(pardev_test_headers OBJECT ${CMAKE_CURRENT_BINARY_DIR}/empty.cc)
pardev_set_options(pardev_test_headers)
target_compile_options(pardev_test_headers PRIVATE ${pardev_test_flags})
target_link_libraries(pardev_test_headers PRIVATE GTest::gmock absl::statusor)
target_precompile_headers(pardev_test_headers PRIVATE
  ${PROJECT_SOURCE_DIR}/cmake/common_headers.h <gmock/gmock.h>)

function(pardev_set_test_options target)
  target_compile_options(${target} PRIVATE ${pardev_test_flags})
  target_precompile_headers(${target} REUSE_FROM pardev_test_headers)
endfunction()

# Declares a GoogleTest program.
function(pardev_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  pardev_program(${name} SOURCES ${arg_SOURCES}
    LIBRARIES ${arg_LIBRARIES} GTest::gmock GTest::gtest_main)
  pardev_set_test_options(${name})
  set_target_properties(${name} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    PROPERTIES TIMEOUT 300 ENVIRONMENT PARDEV_TEST_URL=)
endfunction()

# Declares tests that are compiled once for the several programs that link them.
function(pardev_test_suite name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_library(${name}_objects OBJECT ${arg_SOURCES})
  pardev_set_options(${name}_objects)
  pardev_set_test_options(${name}_objects)
  target_link_libraries(${name}_objects PUBLIC ${arg_LIBRARIES} GTest::gmock)
  add_library(${name} INTERFACE)
  target_sources(${name} INTERFACE $<TARGET_OBJECTS:${name}_objects>)
  target_link_libraries(${name} INTERFACE ${arg_LIBRARIES})
endfunction()

if(PARDEV_HAS_CUDA)
  add_subdirectory(gpu_double)
  add_subdirectory(gpu)
endif()
add_subdirectory(device_thread)
add_subdirectory(collectives)
if(PARDEV_HAS_CUDA AND PARDEV_NCCL_INCLUDE_DIR)
  add_subdirectory(nccl)
endif()
add_subdirectory(parallel_device)
add_subdirectory(distributed)
add_subdirectory(processes)
if(MPI_FOUND AND MPIEXEC_EXECUTABLE)
  add_subdirectory(mpi)
endif()
add_subdirectory(eager)
add_subdirectory(fault_model)
if(NOT PARDEV_SANITIZER)  # The model is the same in every preset.
  add_subdirectory(protocol)
endif()
add_subdirectory(io)
add_subdirectory(training)
if(TARGET pardev_perf)
  add_subdirectory(perf)
endif()
add_subdirectory(fuzz)
add_subdirectory(compatibility)
add_subdirectory(c_api)

if(TARGET tensorflow_register_device)
  # PASS_REGULAR_EXPRESSION would ignore the exit status.
  add_test(NAME TensorFlowExample COMMAND bash -c
    [[out=$("$0") && test "${out#*squares: 9 and 16?sum: 25}" != "$out"]]
    $<TARGET_FILE:tensorflow_register_device>)
endif()
if(PARDEV_PYTHON AND PARDEV_HAS_CUDA)
  add_subdirectory(python)
endif()
