# How pardev's own libraries and programs are compiled.

function(pardev_set_options target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  pardev_unite(${target})
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers>
    $<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${PARDEV_WARNINGS_AS_ERRORS}>>:-Werror>)
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANGUAGE:C>:-std=c11 -Wall -Wextra -Wno-missing-field-initializers -pedantic>
    $<$<AND:$<COMPILE_LANGUAGE:C>,$<BOOL:${PARDEV_WARNINGS_AS_ERRORS}>>:-Werror>)
  # An absl::InlinedVector copies its unused storage too, which GCC reports.
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-maybe-uninitialized>)
  if(PARDEV_SANITIZER)
    target_compile_options(${target} PUBLIC
      $<$<COMPILE_LANGUAGE:C,CXX>:-fsanitize=${PARDEV_SANITIZER}
        -fno-sanitize-recover=all -fno-omit-frame-pointer>)
    target_link_options(${target} PUBLIC -fsanitize=${PARDEV_SANITIZER})
  endif()
endfunction()

# For a target of position-independent code.
function(pardev_reuse_headers target)
  if(NOT PARDEV_PRECOMPILE_HEADERS)
    return()
  endif()
  if(NOT TARGET pardev_headers)
    file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/empty.cc CONTENT "")
    add_library(pardev_headers OBJECT ${PROJECT_BINARY_DIR}/empty.cc)
    set_target_properties(pardev_headers PROPERTIES POSITION_INDEPENDENT_CODE ON)
    pardev_set_options(pardev_headers)
    target_link_libraries(pardev_headers PRIVATE absl::statusor)
    target_precompile_headers(pardev_headers PRIVATE
      ${PROJECT_SOURCE_DIR}/cmake/common_headers.h)
  endif()
  target_precompile_headers(${target} REUSE_FROM pardev_headers)
endfunction()

# Declares one folder's library, pardev::NAME, and adds it to pardev::pardev.
# Its users see include/ and no other folder.
function(pardev_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;PUBLIC;PRIVATE")
  set(target pardev_${name})
  add_library(${target} STATIC ${arg_SOURCES})
  add_library(pardev::${name} ALIAS ${target})
  set_target_properties(${target} PROPERTIES
    EXPORT_NAME ${name} POSITION_INDEPENDENT_CODE ON)
  pardev_set_options(${target})
  pardev_reuse_headers(${target})
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>)
  target_include_directories(${target} PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_link_libraries(${target} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
  target_link_libraries(pardev INTERFACE ${target})

  if(PARDEV_INSTALL)
    install(TARGETS ${target} EXPORT pardev)
  endif()
endfunction()

# Hides all symbols of a shared library but those that the version script names.
function(pardev_export_only target script)
  target_link_options(${target} PRIVATE "-Wl,--version-script=${script}")
  set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS ${script})
endfunction()

add_library(pardev_sanitizer_settings OBJECT EXCLUDE_FROM_ALL
  ${CMAKE_CURRENT_LIST_DIR}/sanitizer_settings.cc)

function(pardev_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  pardev_set_options(${name})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES})
  if(PARDEV_SANITIZER)
    target_link_libraries(${name} PRIVATE pardev_sanitizer_settings)
  endif()
endfunction()
