pardev_test(distributed_test
  SOURCES protocol_test.cc schedules_test.cc thread_network.cc
  LIBRARIES random_program)
