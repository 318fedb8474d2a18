# One program, which `compare` runs beside those in peers/.
pardev_program(pardev_bench
  SOURCES all_reduce.cc cancel.cc dispatch.cc harness.cc main.cc
  LIBRARIES pardev::pardev)
target_include_directories(pardev_bench PRIVATE ${PROJECT_SOURCE_DIR})
