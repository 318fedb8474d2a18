# Finds the libraries that pardev needs, and names all that are missing at once.
# The installed package includes this file too, because pardev's C++ libraries
# are static. It needs only those that are linked.

set(pardev_missing)

# Notes the Debian package unless the variable `found` is true.
macro(pardev_need found package)
  if(NOT ${found})
    list(APPEND pardev_missing ${package})
  endif()
endmacro()

macro(pardev_need_cmake_package name package)
  find_package(${name} ${ARGN} QUIET)
  pardev_need(${name}_FOUND ${package})
endmacro()

macro(pardev_need_pkg_config name package module)
  if(PkgConfig_FOUND)
    pkg_check_modules(pardev_${name} QUIET IMPORTED_TARGET ${module})
  endif()
  pardev_need(pardev_${name}_FOUND ${package})
endmacro()

find_package(Threads REQUIRED)
pardev_need_cmake_package(PkgConfig pkg-config)
pardev_need_cmake_package(absl libabsl-dev CONFIG)
pardev_need_cmake_package(hwy libhwy-dev CONFIG)
pardev_need_cmake_package(ZLIB zlib1g-dev)
pardev_need_pkg_config(hwloc libhwloc-dev hwloc>=2)
pardev_need_pkg_config(isal libisal-dev libisal)
pardev_need_pkg_config(pugixml libpugixml-dev pugixml)

if(CMAKE_CURRENT_SOURCE_DIR STREQUAL pardev_SOURCE_DIR)
  pardev_need_cmake_package(nlohmann_json nlohmann-json3-dev 3.9 CONFIG)
  # Only for its header. The library is loaded at run time.
  pardev_need_pkg_config(curl libcurl4-openssl-dev libcurl>=7.87)
  find_path(PARDEV_RANDOM123_INCLUDE_DIR Random123/philox.h)
  pardev_need(PARDEV_RANDOM123_INCLUDE_DIR librandom123-dev)
  if(PARDEV_BUILD_PROGRAMS OR PARDEV_BUILD_TESTS OR SKBUILD)
    pardev_need_cmake_package(CLI11 libcli11-dev CONFIG)
  endif()
  if(PARDEV_BUILD_TESTS)
    pardev_need_cmake_package(GTest libgmock-dev CONFIG)
  endif()
  if(PARDEV_PYTHON)
    pardev_need_cmake_package(Python python3-dev 3.10
      COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  endif()
endif()

if(pardev_missing)
  list(JOIN pardev_missing " " pardev_missing)
  message(FATAL_ERROR "pardev needs development packages that are missing or too old. "
    "On Debian or Ubuntu, run:\n  sudo apt-get install ${pardev_missing}\n")
endif()
