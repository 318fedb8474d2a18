pardev_test(device_thread_test
  SOURCES device_thread_test.cc
  LIBRARIES pardev::device_thread)
