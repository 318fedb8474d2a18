pardev_program(fault_model
  SOURCES child.cc kernels.cc main.cc program.cc trial.cc
  LIBRARIES pardev::eager CLI11::CLI11 hwy::hwy)
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS "${pardev_test_flags}")
set_target_properties(fault_model PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

# A sanitizer's own memory grows; it reports leaks by itself.
if(PARDEV_SANITIZER)
  add_test(NAME FaultModel.QuickSeeds COMMAND fault_model --faults 3000)
else()
  add_test(NAME FaultModel.QuickSeeds
    COMMAND fault_model --faults 20000 --check-memory)
endif()
set_tests_properties(FaultModel.QuickSeeds PROPERTIES TIMEOUT 600)
