pardev_test(distributed_test
  SOURCES generations_test.cc protocol_test.cc schedules_test.cc thread_network.cc
  LIBRARIES random_program pardev::training)
