pardev_library(io
  SOURCES block_cache.cc checksum.cc gzip_reader.cc input_file.cc plugin.cc
          registry.cc transfer.cc gcs/gcs.cc http/credentials.cc http/http.cc
          http/object_store.cc posix/atomic_file.cc posix/file.cc posix/posix.cc
          s3/s3.cc
  PUBLIC pardev::device_thread
  PRIVATE absl::cleanup PkgConfig::pardev_isal PkgConfig::pardev_pugixml ZLIB::ZLIB
          $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
target_include_directories(pardev_io SYSTEM PRIVATE ${pardev_curl_INCLUDE_DIRS})
