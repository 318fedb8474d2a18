# The Python package. The target pardev_python leaves an importable copy in this
# folder of the build tree.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_DIR OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND_ERROR_IS_FATAL ANY)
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

# Puts the shared library `target` in `folder` of the package, such as pardev.
function(pardev_python_library target folder)
  set_target_properties(${target} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python/${folder})
  # Each library keeps its copy of pardev to itself.
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
  add_dependencies(pardev_python ${target})
  if(SKBUILD)
    install(TARGETS ${target} LIBRARY DESTINATION ${folder})
  endif()
endfunction()

# Declares the extension module `name` in `folder` of the package.
function(pardev_python_module name folder)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "SOURCES;LIBRARIES")
  nanobind_add_module(${name} NB_DOMAIN pardev NB_SUPPRESS_WARNINGS NOMINSIZE NOSTRIP
    ${arg_SOURCES})
  pardev_set_options(${name})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES})
  pardev_python_library(${name} ${folder})
endfunction()

add_subdirectory(src/core)
add_subdirectory(src/torch)

pardev_python_module(_adapter pardev/tensorflow
  SOURCES src/tensorflow_adapter.cc LIBRARIES pardev::tensorflow)
