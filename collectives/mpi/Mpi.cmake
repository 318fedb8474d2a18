# Nothing of MPI is needed to build. The library is loaded at run time.
target_sources(pardev_collectives PRIVATE
  mpi/ballot.cc mpi/carrier.cc mpi/census.cc mpi/job.cc mpi/job_group.cc mpi/join.cc
  mpi/launch_environment.cc mpi/library.cc mpi/matcher.cc mpi/message.cc
  mpi/mpi_backend.cc mpi/nccl_id.cc mpi/partial.cc mpi/reducer.cc
  mpi/roll_call.cc mpi/session.cc mpi/transfer.cc mpi/wire.cc)
target_link_libraries(pardev_collectives PRIVATE ${CMAKE_DL_LIBS})
set_source_files_properties(mpi/partial.cc PROPERTIES
  COMPILE_OPTIONS "${kernel_options};-fno-trapping-math")
