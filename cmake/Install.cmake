# Installs the package that find_package(pardev) reads. Each library installs
# its own archive, in pardev_library.

include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/pardev)

install(DIRECTORY include/pardev TYPE INCLUDE)
install(TARGETS pardev EXPORT pardev)
install(EXPORT pardev NAMESPACE pardev:: FILE pardev-targets.cmake
        DESTINATION ${package_dir})
install(EXPORT pardev_c NAMESPACE pardev:: FILE pardev-c-targets.cmake
        DESTINATION ${package_dir})

# So that a program needs no toolkit to link.
if(PARDEV_HAS_CUDA)
  file(REAL_PATH ${CUDA_cudart_static_LIBRARY} cudart)
  install(FILES ${cudart} DESTINATION ${CMAKE_INSTALL_LIBDIR}/pardev)
endif()

write_basic_package_version_file(${PROJECT_BINARY_DIR}/pardev-config-version.cmake
                                 COMPATIBILITY SameMajorVersion)
configure_file(cmake/pardev-config.cmake.in pardev-config.cmake @ONLY)
install(FILES cmake/Dependencies.cmake ${PROJECT_BINARY_DIR}/pardev-config.cmake
              ${PROJECT_BINARY_DIR}/pardev-config-version.cmake
        DESTINATION ${package_dir})
