# scripts/fuzz links and runs these. They are compiled here so that they keep up
# with the readers, and are linted.
pardev_test_suite(fuzz_targets
  SOURCES idx_fuzzer.cc local_only.cc safetensors_fuzzer.cc
  LIBRARIES pardev::training ZLIB::ZLIB)
# Each defines libFuzzer's entry point.
set_target_properties(fuzz_targets_objects PROPERTIES UNITY_BUILD OFF)
