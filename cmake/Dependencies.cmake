# Finds the libraries that pardev links. The installed package includes this
# file too, because pardev's own libraries are static.

find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(pardev_hwloc REQUIRED IMPORTED_TARGET hwloc>=2)
find_package(ZLIB REQUIRED)

# oneDNN's own CMake package demands OpenCL's headers, which pardev has no use
# for. libgomp runs oneDNN's threads, and is linked to limit them.
find_path(PARDEV_DNNL_INCLUDE_DIR dnnl.h REQUIRED)
find_library(PARDEV_DNNL_LIBRARY dnnl REQUIRED)
if(NOT TARGET pardev_dnnl)
  add_library(pardev_dnnl INTERFACE IMPORTED)
  target_include_directories(pardev_dnnl INTERFACE ${PARDEV_DNNL_INCLUDE_DIR})
  target_link_libraries(pardev_dnnl INTERFACE ${PARDEV_DNNL_LIBRARY} gomp)
endif()
