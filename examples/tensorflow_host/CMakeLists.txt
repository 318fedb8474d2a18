# Needs TensorFlow's C library: libtensorflow, or the copy in its Python package.

set(PARDEV_TENSORFLOW_ROOT "" CACHE PATH
  "Where libtensorflow or TensorFlow's Python package is, for the C++ example")
set(root ${PARDEV_TENSORFLOW_ROOT})
if(NOT root AND PARDEV_PYTHON AND Python_EXECUTABLE)
  execute_process(COMMAND ${Python_EXECUTABLE} -c
    "import importlib.util as u; print(*u.find_spec('tensorflow').submodule_search_locations)"
    OUTPUT_VARIABLE root OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT root)
  return()
endif()

find_library(tensorflow NAMES libtensorflow.so.2 libtensorflow_cc.so.2
  PATHS ${root}/lib ${root} NO_DEFAULT_PATH NO_CACHE REQUIRED)
find_library(framework libtensorflow_framework.so.2
  PATHS ${root}/lib ${root} NO_DEFAULT_PATH NO_CACHE REQUIRED)

# TensorFlow's folders hold another Abseil. So its libraries are named in full,
# and its headers are searched last.
pardev_program(tensorflow_register_device SOURCES register_device.cc
  LIBRARIES pardev::tensorflow ${tensorflow} ${framework})
target_compile_options(tensorflow_register_device PRIVATE -idirafter${root}/include)
target_link_options(tensorflow_register_device PRIVATE LINKER:--exclude-libs,ALL)

# GNU ld takes a minute over TensorFlow's symbols, and gold two seconds.
include(CheckLinkerFlag)
check_linker_flag(CXX -fuse-ld=gold PARDEV_HAS_GOLD)
target_link_options(tensorflow_register_device PRIVATE
  $<$<BOOL:${PARDEV_HAS_GOLD}>:-fuse-ld=gold>)
