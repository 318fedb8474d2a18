# The tests link these objects too, to a faulty back end and to their double.
add_library(pardev_perf_objects OBJECT
  collective.cc main.cc meter.cc options.cc report.cc values.cc
  $<IF:$<BOOL:${PARDEV_HAS_CUDA}>,gpu_stream.cc,no_gpu_stream.cc>)
pardev_set_options(pardev_perf_objects)
target_link_libraries(pardev_perf_objects PUBLIC
  pardev::pardev absl::str_format CLI11::CLI11 nlohmann_json::nlohmann_json)
# Nothing in these is timed, and their libraries are slow to optimize.
set_source_files_properties(options.cc report.cc PROPERTIES COMPILE_OPTIONS -O0)

pardev_program(pardev_perf LIBRARIES pardev_perf_objects)
if(SKBUILD)
  return()
endif()
install(TARGETS pardev_perf)

# The program takes its collective from these names.
foreach(collective all_reduce reduce reduce_scatter broadcast all_gather gather scatter
                   alltoall sendrecv)
  set(link ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/${collective}_perf)
  add_custom_command(TARGET pardev_perf POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E create_symlink pardev_perf ${link})
  install(FILES ${link} TYPE BIN)
endforeach()
