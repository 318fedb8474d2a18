# Links nothing, since the wheel has it too.
pardev_program(pardev_run SOURCES
  environment.cc job.cc main.cc processes.cc replacer.cc spawn.cc sweeper.cc)

if(SKBUILD)
  install(TARGETS pardev_run DESTINATION ${SKBUILD_SCRIPTS_DIR})
elseif(PARDEV_BUILD_PROGRAMS)
  install(TARGETS pardev_run)
endif()
