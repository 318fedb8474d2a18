pardev_test(training_test
  SOURCES gradient_check_test.cc gradient_tape_test.cc idx_test.cc
          sync_and_sgd_test.cc
  LIBRARIES pardev::pardev ZLIB::ZLIB)

pardev_test(storage_test SOURCES checkpoint_test.cc data_test.cc
  LIBRARIES pardev::pardev ZLIB::ZLIB)
set(test_files PARDEV_TEST_FILES="${CMAKE_CURRENT_SOURCE_DIR}/files")
target_compile_definitions(storage_test PRIVATE ${test_files})

pardev_test_suite(training_classifier SOURCES classifier.cc
  LIBRARIES pardev::eager pardev::training)
pardev_test(optimizer_test SOURCES layers_test.cc optimizer_test.cc
  LIBRARIES training_classifier)

if(PARDEV_HAS_CUDA)
  pardev_gpu_test(training_gpu_test SOURCES gpu_test.cc
    LIBRARIES training_classifier)
  if(PARDEV_NCCL_INCLUDE_DIR)
    target_compile_definitions(training_gpu_test_objects PRIVATE PARDEV_TESTS_NCCL)
  endif()
endif()

if(PARDEV_BUILD_PROGRAMS)
  pardev_test(train_program_test
    SOURCES train_program_test.cc train_resume_test.cc
    LIBRARIES absl::strings nlohmann_json::nlohmann_json ZLIB::ZLIB)
  target_compile_definitions(train_program_test PRIVATE
    PARDEV_TRAIN="$<TARGET_FILE:pardev_train>" ${test_files})
  add_dependencies(train_program_test pardev_train)

  if(PARDEV_HAS_CUDA)
    pardev_program_on_double(pardev_train_on_double LIBRARIES pardev_train_objects)
    target_compile_definitions(train_program_test PRIVATE
      PARDEV_TRAIN_ON_DOUBLE="$<TARGET_FILE:pardev_train_on_double>")
    add_dependencies(train_program_test pardev_train_on_double)
  endif()
endif()
