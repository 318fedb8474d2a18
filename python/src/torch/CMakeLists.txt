target_sources(_core PRIVATE module.cc)

# PyTorch finds the back end by its entry points, which the build tree needs too.
if(NOT SKBUILD)
  set(project_file ${PROJECT_SOURCE_DIR}/pyproject.toml)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${project_file})
  file(STRINGS ${project_file} lines REGEX "^\\[project\\.entry-points\\.|^pardev = ")
  list(JOIN lines "\n" entry_points)
  string(REGEX REPLACE "project\\.entry-points\\.|\"" "" entry_points "${entry_points}")
  set(folder ${PROJECT_BINARY_DIR}/python/pardev.dist-info)
  file(WRITE ${folder}/entry_points.txt "${entry_points}\n")
  file(WRITE ${folder}/METADATA
    "Metadata-Version: 2.1\nName: pardev\nVersion: ${PROJECT_VERSION}\n")
endif()
