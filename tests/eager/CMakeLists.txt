pardev_test(eager_test
  SOURCES allocator_test.cc context_test.cc ops_test.cc parallel_test.cc
          tensorflow_behaviour_test.cc variable_test.cc
  LIBRARIES pardev::eager)
