pardev_library(io SOURCES atomic_file.cc file.cc gzip_reader.cc
  PUBLIC pardev::device_thread PRIVATE ZLIB::ZLIB)
