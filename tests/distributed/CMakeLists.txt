pardev_test(distributed_test
  SOURCES protocol_test.cc schedules_test.cc thread_network.cc
  LIBRARIES pardev::eager)
