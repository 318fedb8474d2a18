# Every process runs every test. This program initializes MPI itself.
pardev_program(mpi_test
  SOURCES checkpoint_test.cc conformance_test.cc failure_test.cc main.cc
          training_test.cc
  LIBRARIES conformance_suite failure_suite training_classifier MPI::MPI_CXX
            GTest::gmock ZLIB::ZLIB)
# This one leaves MPI to pardev, and does not link it.
pardev_program(mpi_job SOURCES job.cc LIBRARIES pardev::eager)
foreach(program mpi_test mpi_job)
  target_include_directories(${program} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(${program} PRIVATE -O0)
  set_target_properties(${program} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
endforeach()

function(pardev_mpi_test name)
  add_test(NAME Mpi.${name} COMMAND ${ARGN})
  set_tests_properties(Mpi.${name} PROPERTIES TIMEOUT 600 PROCESSORS 2
    ENVIRONMENT MPIEXEC=${MPIEXEC_EXECUTABLE})
endfunction()

function(pardev_mpi_suite name processes filter)
  pardev_mpi_test(${name}/${processes} ${CMAKE_CURRENT_SOURCE_DIR}/launch ${processes}
    $<TARGET_FILE:mpi_test> --gtest_brief=1 --gtest_filter=${filter})
endfunction()

# These tests of the failure suite have their ranks share variables, or need a
# replica to outrun its execution. SpanningTest has their counterparts.
set(in_one_process "*InTurnFailsAnAssertion*:*ASkippedCall*:*ARealErrorOutranks*")
foreach(processes 2 3)
  pardev_mpi_suite(Failures ${processes} "*ErrorsTest*:SpanningTest*-${in_one_process}")
endforeach()
pardev_mpi_suite(Conformance 2 "*SweepTest*:*ValueTest*:AnyOrderTest*")
pardev_mpi_suite(Conformance 3 "*SweepTest*:*ValueTest*:AnyOrderTest*-*Int32Counts*")
# From four processes on MPI reduces, and from five on a vote takes two steps.
pardev_mpi_suite(Many 5 "AnyOrderTest*:SpanningTest*")
pardev_mpi_suite(Training 3 "SpanningTrainingTest*")
pardev_mpi_suite(Checkpoints 3 "SpanningCheckpointTest*")

pardev_mpi_test(Jobs ${CMAKE_CURRENT_SOURCE_DIR}/check_jobs $<TARGET_FILE:mpi_job>)
