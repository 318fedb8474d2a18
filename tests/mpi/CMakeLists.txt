# Every process runs every test. This program initializes MPI itself.
pardev_program(mpi_test
  SOURCES checkpoint_test.cc conformance_test.cc failure_test.cc main.cc random_test.cc
          training_test.cc
  LIBRARIES conformance_suite failure_suite training_classifier MPI::MPI_CXX
            GTest::gmock ZLIB::ZLIB)
target_link_options(mpi_test PRIVATE LINKER:--wrap=aligned_alloc)
# Their fixture and that of the failure suite use the same names.
set_source_files_properties(checkpoint_test.cc training_test.cc PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON)
# This one leaves MPI to pardev, and does not link it.
pardev_program(mpi_job SOURCES job.cc LIBRARIES pardev::eager)
target_compile_options(mpi_job PRIVATE -O0)
pardev_set_test_options(mpi_test)
set_target_properties(mpi_test mpi_job PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

function(pardev_mpi_test name)
  add_test(NAME Mpi.${name} COMMAND ${ARGN})
  set_tests_properties(Mpi.${name} PROPERTIES TIMEOUT 600 PROCESSORS 2
    ENVIRONMENT MPIEXEC=${MPIEXEC_EXECUTABLE})
endfunction()

function(pardev_mpi_suite name processes filter)
  pardev_mpi_test(${name}/${processes} ${CMAKE_CURRENT_SOURCE_DIR}/launch ${processes}
    $<TARGET_FILE:mpi_test> --gtest_filter=${filter})
endfunction()

# These tests of the failure suite have their ranks share variables, or need a
# replica to outrun its execution, as most of WaitingTest does. SpanningTest has
# their counterparts.
set(in_one_process "*InTurnFailsAnAssertion*:*ASkippedCall*:*ARealErrorOutranks*")
foreach(processes 2 3)
  pardev_mpi_suite(Failures ${processes} "*ErrorsTest*:SpanningTest*:RandomTest*-${in_one_process}")
endforeach()
pardev_mpi_suite(Conformance 2 "*SweepTest*:*ValueTest*:AnyOrderTest*")
pardev_mpi_suite(Conformance 3 "*SweepTest*:*ValueTest*:AnyOrderTest*-*Int32Counts*")
# From four processes on MPI reduces, and from five on a vote takes two steps.
pardev_mpi_suite(Many 5 "AnyOrderTest*:*EachRanksError*:*IsStopped*:*Racing*:*Drops*:RandomTest*-*LargeCopies*")
pardev_mpi_suite(Training 3 "SpanningTrainingTest*")
pardev_mpi_suite(Checkpoints 3 "SpanningCheckpointTest*")

if(PARDEV_HAS_CUDA AND PARDEV_NCCL_INCLUDE_DIR)
  pardev_program_on_double(mpi_gpu_test SOURCES gpu_test.cc main.cc
    LIBRARIES failure_suite MPI::MPI_CXX GTest::gmock)
  pardev_set_test_options(mpi_gpu_test)
  target_include_directories(mpi_gpu_test SYSTEM PRIVATE ${PARDEV_NCCL_INCLUDE_DIR})
  pardev_mpi_test(NcclDouble/2 ${CMAKE_CURRENT_SOURCE_DIR}/launch 2
    $<TARGET_FILE:mpi_gpu_test>
    --gtest_filter=*ErrorsTest*:SpanningGpusTest*-${in_one_process})
endif()

pardev_mpi_test(Jobs ${CMAKE_CURRENT_SOURCE_DIR}/check_jobs $<TARGET_FILE:mpi_job>)

# These train on all of Fashion-MNIST, which takes too long when sanitized.
if(TARGET pardev_train AND NOT PARDEV_SANITIZER)
  set(train $<TARGET_FILE:pardev_train>)
  pardev_mpi_test(Resume ${CMAKE_CURRENT_SOURCE_DIR}/check_training ${train})
  if(MPI_CXX_LIBRARIES MATCHES openmpi)  # The script passes Open MPI's options.
    pardev_mpi_test(Hosts ${PROJECT_SOURCE_DIR}/scripts/demo_hosts ${train})
    set_tests_properties(Mpi.Hosts PROPERTIES SKIP_RETURN_CODE 77)
  endif()
endif()
