pardev_python_module(_core pardev
  SOURCES arguments.cc array_import.cc collective.cc device.cc errors.cc files.cc
          interpreter.cc layout.cc module.cc overlap.cc processes.cc replica.cc
          replica_methods.cc replica_thread.cc request.cc run.cc session.cc tensor.cc
  LIBRARIES pardev::eager pardev::training absl::cleanup)
target_compile_definitions(_core PRIVATE PARDEV_VERSION="${PROJECT_VERSION}")
