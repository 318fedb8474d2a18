cmake_minimum_required(VERSION 3.22)
project(pardev VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Turns several devices into one")

option(PARDEV_BUILD_PROGRAMS "Build the tools, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(PARDEV_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(PARDEV_INSTALL "Add pardev to what cmake --install installs" ${PROJECT_IS_TOP_LEVEL})
option(PARDEV_PYTHON "Build the Python package" OFF)
option(PARDEV_WARNINGS_AS_ERRORS "Fail the build on a warning" OFF)
set(PARDEV_SANITIZER "" CACHE STRING "Value for -fsanitize=, such as thread")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)
include(cmake/Unity.cmake)
include(cmake/Targets.cmake)
include(cmake/Cuda.cmake)

add_library(pardev INTERFACE)
add_library(pardev::pardev ALIAS pardev)

add_subdirectory(device_thread)
add_subdirectory(gpu)
add_subdirectory(collectives)
add_subdirectory(parallel_device)
add_subdirectory(hosts/eager)
add_subdirectory(hosts/tensorflow)
add_subdirectory(io)
add_subdirectory(training)

if(PARDEV_PYTHON)
  add_subdirectory(python)
endif()

if(PARDEV_BUILD_PROGRAMS OR PARDEV_BUILD_TESTS OR SKBUILD)
  add_subdirectory(tools/run)
endif()

# Only a benchmark and tests link MPI. The library loads it at run time.
if(PARDEV_BUILD_PROGRAMS OR PARDEV_BUILD_TESTS)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI COMPONENTS CXX)
endif()

if(PARDEV_BUILD_PROGRAMS)
  add_subdirectory(tools/train)
  add_subdirectory(examples)
  if(NOT PARDEV_SANITIZER)
    add_subdirectory(tools/perf)
    add_subdirectory(benchmarks)
  endif()
endif()

if(PARDEV_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

if(PARDEV_INSTALL)
  include(cmake/Install.cmake)
endif()
