# Programs that use only the public API.

pardev_program(custom_device SOURCES custom_device.cc LIBRARIES pardev::pardev)
pardev_program(training_loop SOURCES training_loop.cc LIBRARIES pardev::pardev)
add_subdirectory(tensorflow_host)
