find_package(nlohmann_json 3.9 CONFIG REQUIRED)

pardev_library(training
  SOURCES builtin_gradients.cc gradient_registry.cc gradient_sync.cc
          gradient_tape.cc idx.cc optimizer.cc recording.cc sgd.cc variables.cc
  HEADERS gradient_registry.h gradient_sync.h gradient_tape.h idx.h optimizer.h
          sgd.h
  PUBLIC pardev::parallel_device
  PRIVATE ZLIB::ZLIB

  # Data and storage.
  SOURCES atomic_file.cc batches.cc file.cc safetensors.cc safetensors_header.cc
          tensor_bytes.cc
  HEADERS batches.h safetensors.h
  PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
