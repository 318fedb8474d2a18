# Nothing of MPI is needed to build. The library is loaded at run time.
target_sources(pardev_collectives PRIVATE
  mpi/bootstrap.cc mpi/copier.cc mpi/data_channel.cc mpi/library.cc
  mpi/mpi_backend.cc mpi/mpi_transport.cc mpi/partial.cc mpi/reducer.cc
  mpi/scratch.cc mpi/session.cc mpi/transfer.cc)
set_source_files_properties(mpi/partial.cc PROPERTIES
  COMPILE_OPTIONS "${kernel_options};-fno-trapping-math")
