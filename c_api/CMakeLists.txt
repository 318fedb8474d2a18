# libpardev.so.1, which holds the static libraries and exports only the C ABI.
add_library(pardev_c SHARED
  boundary.cc communicator.cc device.cc file_system.cc op.cc parallel_device.cc
  processes.cc table_device.cc tensor.cc)
add_library(pardev::c ALIAS pardev_c)
pardev_set_options(pardev_c)
target_compile_definitions(pardev_c PRIVATE PARDEV_VERSION="${PROJECT_VERSION}")
target_compile_options(pardev_c PRIVATE -fno-semantic-interposition)
target_include_directories(pardev_c PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(pardev_c PRIVATE pardev::eager pardev::io absl::cleanup)
pardev_export_only(pardev_c ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
# Its threads and exit handlers may outlive a dlclose.
target_link_options(pardev_c PRIVATE LINKER:-z,nodelete)
set_target_properties(pardev_c PROPERTIES
  OUTPUT_NAME pardev SOVERSION 1 EXPORT_NAME c INTERFACE_COMPILE_FEATURES ""
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

if(PARDEV_INSTALL)
  install(TARGETS pardev_c EXPORT pardev_c)
  file(RELATIVE_PATH include_from_lib
    ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  configure_file(pardev.pc.in pardev.pc @ONLY)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/pardev.pc
    DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endif()
