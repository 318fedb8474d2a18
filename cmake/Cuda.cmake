# Finds the CUDA toolkit, sets PARDEV_HAS_CUDA, and declares kernel files.

set(PARDEV_CUDA AUTO CACHE STRING "Build for GPUs: ON, OFF, or AUTO if nvcc is found")
option(PARDEV_CUDA_DEVICE_CODE
  "Compile kernels with nvcc. Without it they run only against the test double" ON)

set(PARDEV_HAS_CUDA OFF)
if(PARDEV_CUDA STREQUAL "AUTO")
  find_package(CUDAToolkit 12.5 QUIET)
elseif(PARDEV_CUDA)
  find_package(CUDAToolkit 12.5 REQUIRED)
endif()
if(PARDEV_CUDA AND CUDAToolkit_FOUND)
  set(PARDEV_HAS_CUDA ON)
endif()

# nvcc refuses host compilers newer than itself. AUTO then builds for CPUs.
if(PARDEV_HAS_CUDA AND PARDEV_CUDA_DEVICE_CODE AND PARDEV_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  if(NOT DEFINED ENV{CUDACXX})
    set(ENV{CUDACXX} ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(WARNING "nvcc does not work here, so pardev is built without GPU "
                    "support. Configure with -DPARDEV_CUDA=ON to see why.")
    unset(CMAKE_CUDA_COMPILER CACHE)
    set(PARDEV_HAS_CUDA OFF)
  endif()
endif()
message(STATUS "pardev: GPU support is ${PARDEV_HAS_CUDA}")

if(PARDEV_HAS_CUDA AND PARDEV_CUDA_DEVICE_CODE)
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  endif()
  # pardev::cuda links the runtime.
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)
  enable_language(CUDA)
endif()

# Every kernel of the library, compiled as C++. A program that links these
# objects takes none of nvcc's from the archives.
add_library(pardev_host_kernels INTERFACE)

function(pardev_set_cuda_options target)
  # A flag, because CMake before 3.25.2 does not know CUDA C++20. Without fused
  # multiply-add, a kernel rounds as the CPU's does.
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20 --expt-relaxed-constexpr --fmad=false
      -Xfatbin=-compress-all>
    $<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${PARDEV_WARNINGS_AS_ERRORS}>>:--Werror=all-warnings>)
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE CXX)
endfunction()

# Sets `result` to C++ files that each include one of the given .cu files.
function(pardev_kernels_as_cxx result)
  set(files)
  foreach(source IN LISTS ARGN)
    get_filename_component(source ${source} ABSOLUTE)
    file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR} ${source})
    set(file ${PROJECT_BINARY_DIR}/host_kernels/${name}.cc)
    file(CONFIGURE OUTPUT ${file} CONTENT "#include \"${source}\"  // NOLINT\n")
    list(APPEND files ${file})
  endforeach()
  set_source_files_properties(${files} PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
  set(${result} ${files} PARENT_SCOPE)
endfunction()

# Adds .cu files to a library, which must link pardev::cuda. They must define
# nothing but kernels and the functions that launch them.
function(pardev_cuda_kernels target)
  list(GET ARGN 0 first)
  string(MAKE_C_IDENTIFIER ${target}_${first}_as_cxx objects)
  pardev_kernels_as_cxx(sources ${ARGN})
  add_library(${objects} OBJECT EXCLUDE_FROM_ALL ${sources})
  pardev_set_options(${objects})
  pardev_reuse_headers(${objects})
  set_target_properties(${objects} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_include_directories(${objects} PRIVATE
    $<TARGET_PROPERTY:${target},INCLUDE_DIRECTORIES>)
  target_compile_definitions(${objects} PRIVATE
    $<TARGET_PROPERTY:${target},COMPILE_DEFINITIONS>)
  target_link_libraries(${objects} PRIVATE pardev::cuda)

  if(PARDEV_CUDA_DEVICE_CODE)
    target_sources(${target} PRIVATE ${ARGN})
    pardev_set_cuda_options(${target})
    target_sources(pardev_host_kernels INTERFACE $<TARGET_OBJECTS:${objects}>)
    # The objects are linked even if unused, and call into their library.
    target_link_libraries(pardev_host_kernels INTERFACE ${target})
  else()
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${objects}>)
  endif()
endfunction()
