# Read by find_package(pardev). Defines pardev::pardev.

include("${CMAKE_CURRENT_LIST_DIR}/Dependencies.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/pardev-targets.cmake")
