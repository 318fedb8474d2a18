# The suites of tests/processes, in an application that initializes MPI itself.
pardev_test_suite(mpi_main SOURCES main.cc LIBRARIES pardev::eager MPI::MPI_CXX)
pardev_program(mpi_test SOURCES mpi_test.cc LIBRARIES mpi_main process_suite GTest::gmock)
target_link_options(mpi_test PRIVATE LINKER:--wrap=aligned_alloc)
pardev_set_test_options(mpi_test)
set_target_properties(mpi_test PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

function(pardev_mpi_test name)
  add_test(NAME Mpi.${name} COMMAND ${ARGN})
  set_tests_properties(Mpi.${name} PROPERTIES TIMEOUT 600 PROCESSORS 2
    ENVIRONMENT MPIEXEC=${MPIEXEC_EXECUTABLE})
endfunction()

set(launch ${CMAKE_CURRENT_SOURCE_DIR}/launch)
pardev_process_suites(pardev_mpi_test mpi_test ${launch})
pardev_mpi_test(Own/3 ${launch} 3 $<TARGET_FILE:mpi_test> --gtest_filter=MpiTest*)
pardev_mpi_test(Own/4 ${launch} 4 $<TARGET_FILE:mpi_test> --gtest_filter=*MpiReduces*)
pardev_mpi_test(End/2 ${launch} 2 $<TARGET_FILE:mpi_test> --gtest_filter=MpiEndTest*)
if(TARGET process_gpu_suite)
  pardev_program_on_double(mpi_gpu_test LIBRARIES mpi_main process_gpu_suite GTest::gmock)
  pardev_process_gpu_suite(pardev_mpi_test mpi_gpu_test ${launch})
endif()

pardev_mpi_test(Jobs ${CMAKE_CURRENT_SOURCE_DIR}/../processes/check_jobs
  $<TARGET_FILE:process_job> mpirun ${launch})

# These train on all of Fashion-MNIST, which takes too long when sanitized.
if(TARGET pardev_train AND NOT PARDEV_SANITIZER)
  set(train $<TARGET_FILE:pardev_train>)
  pardev_mpi_test(Resume ${CMAKE_CURRENT_SOURCE_DIR}/check_training ${train})
  if(MPI_CXX_LIBRARIES MATCHES openmpi)  # The script passes Open MPI's options.
    pardev_mpi_test(Hosts ${PROJECT_SOURCE_DIR}/scripts/demo_hosts ${train})
    set_tests_properties(Mpi.Hosts PROPERTIES SKIP_RETURN_CODE 77)
  endif()
endif()
