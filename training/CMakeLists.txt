pardev_library(training
  SOURCES batch_norm.cc batches.cc bucket_layout.cc buffers.cc
          builtin_gradients.cc drift.cc fused_optimizer.cc
          gradient_accumulator.cc gradient_buckets.cc gradient_presence.cc
          gradient_registry.cc gradient_sync.cc gradient_tape.cc metrics.cc
          optimizer.cc processes.cc random.cc recording.cc running_statistics.cc
          schedule.cc sgd.cc share_state.cc updater.cc variables.cc
          formats/checkpoint.cc
          formats/checkpoint_format.cc formats/checkpoint_transport.cc
          formats/idx.cc formats/idx_set.cc formats/safetensors.cc
          formats/safetensors_header.cc formats/safetensors_reader.cc
          formats/snapshot.cc formats/tensor_bytes.cc
  PUBLIC pardev::io pardev::parallel_device
  PRIVATE absl::cleanup absl::memory pardev::cuda ZLIB::ZLIB
          $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
