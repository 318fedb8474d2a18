# One program, which `compare` runs beside those in peers/.
pardev_program(pardev_bench
  SOURCES all_reduce.cc cancel.cc dispatch.cc harness.cc main.cc processes.cc
  LIBRARIES pardev::pardev)

pardev_program(pardev_step_bench SOURCES harness.cc training_step.cc
  LIBRARIES pardev::pardev)

pardev_program(pardev_checkpoint_bench SOURCES harness.cc storage/checkpoint.cc
  LIBRARIES pardev::pardev)

pardev_program(pardev_c_bench SOURCES c_calls.cc harness.cc
  LIBRARIES pardev::c pardev::pardev)

if(MPI_FOUND)
  pardev_program(pardev_mpi_bench SOURCES mpi/main.cc LIBRARIES pardev::pardev MPI::MPI_CXX)
endif()

if(PARDEV_HAS_CUDA AND PARDEV_NCCL_INCLUDE_DIR)
  # Objects, because the tests link them to the double of CUDA too.
  add_library(pardev_gpu_bench_objects OBJECT gpu/main.cc harness.cc)
  pardev_set_options(pardev_gpu_bench_objects)
  target_include_directories(pardev_gpu_bench_objects SYSTEM PRIVATE
    ${PARDEV_NCCL_INCLUDE_DIR})
  target_link_libraries(pardev_gpu_bench_objects PUBLIC pardev::pardev)
  pardev_program(pardev_gpu_bench LIBRARIES pardev_gpu_bench_objects)
endif()
