// File systems, and the files of any of them.

#include "pardev/io/file_system.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "c_api/boundary.h"
#include "c_api/handles.h"
#include "pardev/c/pardev.h"
#include "pardev/device_thread/status_macros.h"

struct pardev_file {  // NOLINT(readability-identifier-naming)
  std::unique_ptr<pardev::FileReader> reader;
};

namespace pardev::internal::c {
namespace {

FileSystem& SystemOf(const char* url) {
  return *Value(FileSystemFor(Need(url, "url")));
}

IoOptions IoFrom(const pardev_call_options* options) {
  return {absl::Now() +
          CallOptionsFrom(options).timeout.value_or(absl::InfiniteDuration())};
}

}  // namespace

extern "C" {

pardev_error* pardev_file_system_register(const pardev_file_system* table) {
  return Guard([&] { return RegisterFileSystem(*Need(table, "table")); });
}

pardev_error* pardev_file_system_load(const char* library) {
  return Guard([&] { return LoadFileSystemPlugin(Need(library, "library")); });
}

pardev_error* pardev_file_open(const char* url,
                               const pardev_call_options* options,
                               pardev_file** file) {
  return Guard([&] {
    Need(file, "file");
    *file = new pardev_file{Value(SystemOf(url).Open(url, IoFrom(options)))};
  });
}

pardev_error* pardev_file_get_info(const pardev_file* file,
                                   pardev_file_info* info) {
  return Guard([&] {
    const FileInfo& known = Need(file, "file")->reader->info();
    Write({.size = known.size, .version = known.version.c_str()}, info);
  });
}

pardev_error* pardev_file_read(const pardev_file* file, uint64_t offset,
                               void* data, size_t size,
                               const pardev_call_options* options) {
  return Guard([&] {
    const FileReader& reader = *Need(file, "file")->reader;
    const uint64_t total = reader.info().size;
    if (offset > total || size > total - offset) {
      return absl::OutOfRangeError(absl::StrCat(
          "cannot read ", size, " bytes at ", offset, " of ", total));
    }
    return reader.Read(offset,
                       {SpanOf(static_cast<std::byte*>(data), size, "data")},
                       IoFrom(options));
  });
}

void pardev_file_destroy(pardev_file* file) { delete file; }

pardev_error* pardev_file_write(const char* url, const void* data, size_t size,
                                const char* expected,
                                const pardev_call_options* options) {
  return Guard([&] {
    WriteOptions write = {.io = IoFrom(options)};
    if (expected != nullptr) write.if_version = expected;
    const auto bytes =
        SpanOf(static_cast<const std::byte*>(data), size, "data");
    return SystemOf(url).Write(url, {bytes}, write).status();
  });
}

pardev_error* pardev_file_delete(const char* url,
                                 const pardev_call_options* options) {
  return Guard([&] { return SystemOf(url).Delete(url, IoFrom(options)); });
}

pardev_error* pardev_file_list(const char* url, pardev_visitor visit,
                               void* context,
                               const pardev_call_options* options) {
  return Guard([&] {
    Need(visit, "visit");
    for (const std::string& name :
         Value(SystemOf(url).List(url, IoFrom(options)))) {
      PARDEV_RETURN_IF_ERROR(Consume(visit(context, name.c_str())));
    }
    return absl::OkStatus();
  });
}

}  // extern "C"
}  // namespace pardev::internal::c
