# The Python package. The target pardev_python leaves an importable copy in this
# folder of the build tree.

if(NOT DEFINED ENV{nanobind_ROOT})
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_DIR OUTPUT_STRIP_TRAILING_WHITESPACE
    COMMAND_ERROR_IS_FATAL ANY)
endif()
find_package(nanobind CONFIG REQUIRED)

add_custom_target(pardev_python ALL)

# Links, so that an edit to a Python file needs no build.
file(GLOB_RECURSE package_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
  pardev/*.py pardev/*.pyi pardev/py.typed)
foreach(file IN LISTS package_files)
  get_filename_component(folder ${CMAKE_CURRENT_BINARY_DIR}/${file} DIRECTORY)
  file(MAKE_DIRECTORY ${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${file}
    ${CMAKE_CURRENT_BINARY_DIR}/${file} SYMBOLIC)
endforeach()

# Declares the extension, in `folder` of the build tree and of a wheel. It uses
# the stable ABI if the wheel's wheel.py-api asks for it.
function(pardev_python_module name folder)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "SOURCES;LIBRARIES")
  if(SKBUILD_SABI_COMPONENT)
    set(abi STABLE_ABI)
  endif()
  nanobind_add_module(${name} ${abi} NB_DOMAIN pardev NB_SUPPRESS_WARNINGS NOMINSIZE
    NOSTRIP ${arg_SOURCES})
  pardev_set_options(${name})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES})
  pardev_export_only(${name} ${PROJECT_SOURCE_DIR}/python/exports.map)
  set_target_properties(${name} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python/${folder})
  add_dependencies(pardev_python ${name})
  if(SKBUILD)
    install(TARGETS ${name} LIBRARY DESTINATION ${folder})
  endif()
endfunction()

# One file holds all three modules, and so one copy of the library.
# pardev/_extension.py finds the other two there.
add_subdirectory(src/core)
add_subdirectory(src/torch)
target_sources(_core PRIVATE src/tensorflow_adapter.cc)
target_link_libraries(_core PRIVATE pardev::tensorflow)

if(SKBUILD)
  install(TARGETS pardev_perf pardev_train DESTINATION pardev/bin)
  foreach(program pardev_perf pardev_train)
    install(PROGRAMS run_program.py DESTINATION ${SKBUILD_SCRIPTS_DIR} RENAME ${program})
  endforeach()
endif()
