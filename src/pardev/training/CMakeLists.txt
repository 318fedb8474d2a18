find_package(nlohmann_json 3.9 CONFIG REQUIRED)

pardev_library(training
  SOURCES builtin_gradients.cc gradient_registry.cc gradient_sync.cc
          gradient_tape.cc idx.cc optimizer.cc recording.cc sgd.cc variables.cc
          batch_norm.cc bucket_layout.cc census.cc drift.cc fused_optimizer.cc
          gradient_accumulator.cc gradient_buckets.cc metrics.cc random.cc
          buffers.cc running_statistics.cc schedule.cc updater.cc
  HEADERS batch_norm.h drift.h fused_optimizer.h gradient_accumulator.h
          metrics.h random.h schedule.h
          gradient_registry.h gradient_sync.h gradient_tape.h idx.h optimizer.h
          sgd.h
  PUBLIC pardev::parallel_device
  PRIVATE absl::cleanup absl::memory pardev::cuda ZLIB::ZLIB

  # Data and storage.
  SOURCES atomic_file.cc batches.cc checkpoint.cc checkpoint_format.cc
          checkpoint_transport.cc file.cc processes.cc safetensors.cc
          safetensors_header.cc tensor_bytes.cc
  HEADERS batches.h checkpoint.h processes.h safetensors.h
  PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
