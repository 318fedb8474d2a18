# Finds the libraries that pardev links. The installed package includes this
# file too, because pardev's own libraries are static.

find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(pardev_hwloc REQUIRED IMPORTED_TARGET hwloc>=2)
pkg_check_modules(pardev_isal REQUIRED IMPORTED_TARGET libisal)
pkg_check_modules(pardev_pugixml REQUIRED IMPORTED_TARGET pugixml)
find_package(ZLIB REQUIRED)
