# Most of the time that a source takes to compile goes into the headers that all
# share. So a target's sources are compiled as one unit per folder, and those of
# one folder must not repeat a file-local name. CMake leaves out any source that
# has compile options or definitions of its own.

option(PARDEV_UNITY_BUILD "Compile each folder's sources as one unit" ON)

function(pardev_group_sources target)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "^[a-z][a-z0-9_/]*\\.cc$")
  foreach(source IN LISTS sources)
    get_filename_component(folder ${source} DIRECTORY)
    string(MAKE_C_IDENTIFIER "in/${folder}" group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

function(pardev_unite target)
  set_target_properties(${target} PROPERTIES
    UNITY_BUILD ${PARDEV_UNITY_BUILD} UNITY_BUILD_MODE GROUP)
  if(PARDEV_UNITY_BUILD)
    # GCC takes any included file for a header.
    target_compile_options(${target} PRIVATE
      $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
    # Once the folder has added all of them.
    cmake_language(EVAL CODE "cmake_language(DEFER CALL pardev_group_sources ${target})")
  endif()
endfunction()
