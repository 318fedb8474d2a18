# Every process of a job runs every test of these suites. A program adds the
# main.cc of its transport: this folder's, or that of tests/mpi.
pardev_test_suite(process_suite
  SOURCES checkpoint_test.cc conformance_test.cc failure_test.cc random_test.cc
          training_test.cc
  LIBRARIES conformance_suite failure_suite training_classifier ZLIB::ZLIB)
# Their fixture and that of the failure suite use the same names.
set_source_files_properties(checkpoint_test.cc training_test.cc PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON)

if(PARDEV_HAS_CUDA AND PARDEV_NCCL_INCLUDE_DIR)
  pardev_test_suite(process_gpu_suite SOURCES gpu_test.cc LIBRARIES failure_suite)
  target_include_directories(process_gpu_suite_objects SYSTEM PRIVATE
    ${PARDEV_NCCL_INCLUDE_DIR})
  target_link_libraries(process_gpu_suite_objects PRIVATE pardev_gpu_double)
  pardev_test_suite(process_nccl_suite SOURCES nccl_test.cc
    LIBRARIES conformance_suite pardev::eager pardev::cuda)
  target_include_directories(process_nccl_suite_objects SYSTEM PRIVATE
    ${PARDEV_NCCL_INCLUDE_DIR})
endif()

# These two call `add(NAME COMMAND...)` for each job of `program`. The remaining
# arguments start a job, and take the number of processes next.
function(pardev_process_suites add program)
  set(sweeps "*SweepTest*:*ValueTest*:AnyOrderTest*")
  foreach(job
      "Failures/2 ${pardev_failures}:SpanningTest*:RandomTest*-${pardev_in_one_process}"
      "Failures/3 ${pardev_failures}:SpanningTest*:RandomTest*-${pardev_in_one_process}"
      "Conformance/2 ${sweeps}"
      "Conformance/3 ${sweeps}-*Int32Counts*:*Of8MiB*"
      "Mesh/4 *TheBitsAre*:*GroupsTest*-*ATimeout*:*RandomPrograms*"
      # From four processes on MPI reduces, and from five on a vote takes two steps.
      "Many/5 AnyOrderTest*:*EachRanksError*:*IsStopped*:*Racing*:*Drops*:RandomTest*-*LargeCopies*:*Of8MiB*"
      "Training/3 SpanningTrainingTest*"
      "Checkpoints/3 SpanningCheckpointTest*")
    string(REGEX MATCH "^([A-Za-z]+/([0-9]+)) (.*)" job "${job}")
    cmake_language(CALL ${add} ${CMAKE_MATCH_1} ${ARGN} ${CMAKE_MATCH_2}
      $<TARGET_FILE:${program}> --gtest_filter=${CMAKE_MATCH_3})
  endforeach()
endfunction()

function(pardev_process_gpu_suite add program)
  cmake_language(CALL ${add} NcclDouble/2 ${ARGN} 2 $<TARGET_FILE:${program}>
    --gtest_filter=${pardev_failures}:SpanningGpusTest*-${pardev_in_one_process})
endfunction()

set(pardev_failures "*ErrorsTest*:*GroupsTest*:*StartedTest*" CACHE INTERNAL "")
# These tests of the failure suite have their ranks share variables, or need a
# replica to outrun its execution, as most of WaitingTest does. SpanningTest has
# their counterparts.
set(pardev_in_one_process
  "*InTurnFailsAnAssertion*:*ASkippedCall*:*ARealErrorOutranks*" CACHE INTERNAL "")

# Its tests fork their own processes.
pardev_test(forked_test
  SOURCES children.cc faults_test.cc launch_test.cc resources_test.cc store_test.cc
          transfers_test.cc
  LIBRARIES pardev::eager ZLIB::ZLIB)
target_link_options(forked_test PRIVATE LINKER:--wrap=accept4)

# It leaves MPI to pardev, and does not link it.
pardev_program(process_job SOURCES job.cc LIBRARIES pardev::eager)
target_compile_options(process_job PRIVATE ${pardev_test_flags})
set_target_properties(process_job PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

pardev_test_suite(process_main SOURCES main.cc LIBRARIES pardev::eager)
pardev_program(process_test LIBRARIES process_main process_suite GTest::gmock)
set_target_properties(process_test PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
if(TARGET process_gpu_suite)
  pardev_program_on_double(process_gpu_test
    LIBRARIES process_main process_gpu_suite process_nccl_suite GTest::gmock)
endif()
if(TARGET process_gpu_suite AND PARDEV_CUDA_DEVICE_CODE)
  # The bundle starts it under a launcher.
  pardev_program(nccl_hosts_test
    LIBRARIES process_main process_nccl_suite pardev_gpu_test_hardware)
  set_target_properties(nccl_hosts_test PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/on_gpu)
  add_dependencies(pardev_gpu_tests nccl_hosts_test)
endif()

if(NOT TARGET pardev_run)
  return()
endif()

# For tests/python/test_replacement.py.
if(TARGET pardev_train AND PARDEV_PYTHON)
  pardev_program(pardev_train_faulty SOURCES train_faults.cc LIBRARIES pardev_train_objects)
  target_compile_options(pardev_train_faulty PRIVATE -O0)
  foreach(symbol
      12Communicator9AllReduceEPKvPvRKNS_10TensorSpecENS_9ReductionE
      12Communicator13ReduceScatterEPKvPvRKNS_10TensorSpecENS_9ReductionE
      12Communicator7BarrierEv
      12Communicator9BroadcastEPKvPvRKNS_10TensorSpecEi
      8internal14ReduceElementsERKNS0_15ReduceArgumentsE
      8internal3cpu17BestTrainingLoopsEv)
    target_link_options(pardev_train_faulty PRIVATE LINKER:--wrap=_ZN6pardev${symbol})
  endforeach()
  set_target_properties(pardev_train_faulty PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
endif()

# Any use of MPI fails.
function(pardev_process_test name)
  add_test(NAME Processes.${name} COMMAND ${ARGN})
  set_tests_properties(Processes.${name} PROPERTIES TIMEOUT 600
    ENVIRONMENT PARDEV_MPI_LIBRARY=/nonexistent/libmpi.so)
endfunction()

set(launch $<TARGET_FILE:pardev_run> -n)
pardev_process_suites(pardev_process_test process_test ${launch})
if(TARGET process_gpu_suite)
  pardev_process_gpu_suite(pardev_process_test process_gpu_test ${launch})
  set(hosts ${launch} 2 ${PROJECT_SOURCE_DIR}/scripts/bundle/as_host
    $<TARGET_FILE:process_gpu_test>)
  pardev_process_test(NcclHosts/2 ${hosts}
    --gtest_filter=NcclHostsTest*:*ValueTest.Bitwise*:*ValueTest.IntegerMean*)
  pardev_process_test(NcclHostKilled/2 ${CMAKE_COMMAND} -E env EXPECT_KILL=1 ${hosts}
    --gtest_filter=*AKilledPeer* --gtest_also_run_disabled_tests)
endif()
pardev_process_test(Jobs ${CMAKE_CURRENT_SOURCE_DIR}/check_jobs
  $<TARGET_FILE:process_job> pardev_run ${launch})
