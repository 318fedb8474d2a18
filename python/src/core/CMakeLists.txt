pardev_python_module(_core pardev
  SOURCES arguments.cc collective.cc device.cc errors.cc interpreter.cc module.cc
          overlap.cc replica.cc run.cc session.cc tensor.cc
  LIBRARIES pardev::eager absl::cleanup)
