find_package(nlohmann_json 3.9 CONFIG REQUIRED)

pardev_test(parallel_device_test
  SOURCES errors_test.cc fixture.cc process_test.cc tensors_test.cc trace_test.cc
          waiting_test.cc
  LIBRARIES pardev::eager absl::cord nlohmann_json::nlohmann_json)
string(COMPARE NOTEQUAL "${PARDEV_SANITIZER}" "" sanitized)
set_source_files_properties(process_test.cc PROPERTIES
  COMPILE_DEFINITIONS PARDEV_TESTS_ARE_SANITIZED=${sanitized})
