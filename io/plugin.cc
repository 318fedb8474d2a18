#include "io/plugin.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "device_thread/errors.h"
#include "io/buffers.h"
#include "io/transfer.h"
#include "pardev/c/file_system.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/io/file_system.h"

namespace pardev::internal {
namespace {

using Results = std::vector<std::string>;

// One call into a plugin. No exception passes through the plugin's frames.
class PluginCall : private pardev_fs_call {
 public:
  template <typename... Parameters, typename... Arguments>
  static absl::StatusOr<Results> Make(const IoOptions& io,
                                      int (*function)(void*, pardev_fs_call*,
                                                      Parameters...),
                                      void* self, Arguments... arguments) {
    PARDEV_RETURN_IF_ERROR(io.Check());
    PluginCall call(io);
    const int code = function(self, &call, arguments...);
    if (code != PARDEV_FS_OK) {
      return absl::Status(static_cast<absl::StatusCode>(code), call.message_);
    }
    PARDEV_RETURN_IF_ERROR(call.lost_);
    return std::move(call.results_);
  }

 private:
  explicit PluginCall(const IoOptions& io)
      : pardev_fs_call{sizeof(pardev_fs_call), Check, Fail, AddResult},
        io_(io) {}

  static int Check(const pardev_fs_call* call) {
    const IoOptions& io = static_cast<const PluginCall*>(call)->io_;
    return CatchExceptions([&] { return io.Check(); }).raw_code();
  }

  static int Fail(pardev_fs_call* call, int code, const char* message) {
    auto& self = *static_cast<PluginCall*>(call);
    self.Keep(message, [&] { self.message_ = message; });
    return code;
  }

  static void AddResult(pardev_fs_call* call, const char* text) {
    auto& self = *static_cast<PluginCall*>(call);
    self.Keep(text, [&] { self.results_.emplace_back(text); });
  }

  template <typename Copy>
  void Keep(const char* text, Copy copy) {
    lost_.Update(CatchExceptions([&] {
      if (text == nullptr) return absl::InternalError("the plugin gave NULL");
      copy();
      return absl::OkStatus();
    }));
  }

  const IoOptions& io_;
  std::string message_ = "the plugin failed, and gave no cause";
  Results results_;
  absl::Status lost_;
};

absl::StatusOr<std::string> VersionIn(const Results& results) {
  if (results.size() == 1 && !results[0].empty()) return results[0];
  return absl::InternalError("the plugin did not give one version");
}

template <typename Buffers>
std::vector<pardev_fs_buffer> ToC(Buffers buffers) {
  std::vector<pardev_fs_buffer> result;
  for (const auto buffer : buffers) {
    if (buffer.empty()) continue;
    result.push_back({const_cast<std::byte*>(buffer.data()), buffer.size()});
  }
  return result;
}

class PluginReader final : public FileReader {
 public:
  PluginReader(const pardev_file_system& table, std::shared_ptr<void> file,
               FileInfo info)
      : table_(table), file_(std::move(file)), info_(std::move(info)) {}

  const FileInfo& info() const override { return info_; }

  absl::Status Read(uint64_t offset, ReadBuffers buffers,
                    const IoOptions& io) const override {
    PARDEV_RETURN_IF_ERROR(CheckRange(info_, offset, buffers));
    const std::vector<pardev_fs_buffer> pieces = ToC(buffers);
    return PluginCall::Make(io, table_.read, file_.get(), offset, pieces.data(),
                            pieces.size())
        .status();
  }

  absl::StatusOr<std::shared_ptr<const std::byte>> Map(
      const IoOptions& io) const override {
    if (table_.map == nullptr) return FileReader::Map(io);
    const void* data = nullptr;
    PARDEV_RETURN_IF_ERROR(
        PluginCall::Make(io, table_.map, file_.get(), &data).status());
    return std::shared_ptr<const std::byte>(
        file_, static_cast<const std::byte*>(data));
  }

 private:
  pardev_file_system table_;
  std::shared_ptr<void> file_;
  FileInfo info_;
};

class PluginFileSystem final : public FileSystem {
 public:
  explicit PluginFileSystem(const pardev_file_system& table) : table_(table) {}

  absl::StatusOr<std::unique_ptr<FileReader>> Open(
      const std::string& url, const IoOptions& io) override {
    void* handle = nullptr;
    FileInfo info;
    PARDEV_ASSIGN_OR_RETURN(const Results results,
                            PluginCall::Make(io, table_.open, table_.context,
                                             url.c_str(), &handle, &info.size));
    std::shared_ptr<void> file(handle, table_.close);
    PARDEV_ASSIGN_OR_RETURN(info.version, VersionIn(results));
    return std::make_unique<PluginReader>(table_, std::move(file),
                                          std::move(info));
  }

  absl::StatusOr<Results> List(const std::string& url,
                               const IoOptions& io) override {
    PARDEV_ASSIGN_OR_RETURN(
        Results names,
        PluginCall::Make(io, table_.list, table_.context, url.c_str()));
    std::ranges::sort(names);
    names.erase(std::ranges::unique(names).begin(), names.end());
    return names;
  }

  absl::Status Delete(const std::string& url, const IoOptions& io) override {
    const absl::Status status =
        PluginCall::Make(io, table_.remove, table_.context, url.c_str())
            .status();
    return absl::IsNotFound(status) ? absl::OkStatus() : status;
  }

  absl::StatusOr<std::string> Write(const std::string& url,
                                    WriteBuffers contents,
                                    const WriteOptions& options) override {
    const std::vector<pardev_fs_buffer> pieces = ToC(contents);
    const char* expected =
        options.if_version ? options.if_version->c_str() : nullptr;
    PARDEV_ASSIGN_OR_RETURN(
        const Results results,
        PluginCall::Make(options.io, table_.write, table_.context, url.c_str(),
                         expected, pieces.data(), pieces.size()));
    return VersionIn(results);
  }

  absl::Status CheckWritable(const std::string& url,
                             const IoOptions& io) override {
    if (table_.check_writable == nullptr) return absl::OkStatus();
    return PluginCall::Make(io, table_.check_writable, table_.context,
                            url.c_str())
        .status();
  }

 private:
  pardev_file_system table_;
};

template <typename... Parts>
absl::Status BadTable(const Parts&... parts) {
  return absl::FailedPreconditionError(
      absl::StrCat("the file system's table is ", parts...));
}

}  // namespace

absl::StatusOr<const pardev_file_system*> OpenPlugin(
    const std::string& library) {
  void* const handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const entry =
      handle != nullptr ? dlsym(handle, "pardev_file_system_plugin") : nullptr;
  if (entry == nullptr) {
    const char* const cause = dlerror();
    return absl::FailedPreconditionError(
        absl::StrCat("cannot load it: ", cause != nullptr ? cause : ""));
  }
  const pardev_file_system* const table =
      reinterpret_cast<decltype(&pardev_file_system_plugin)>(entry)();
  if (table == nullptr) return BadTable("NULL");
  return table;
}

absl::StatusOr<std::shared_ptr<FileSystem>> FromTable(
    const pardev_file_system& table) {
  // Whatever lies beyond its size is null.
  pardev_file_system known = {};
  const size_t size = std::min(table.struct_size, sizeof(known));
  std::memcpy(&known, &table, size - (size % sizeof(void*)));
  if (size < offsetof(pardev_file_system, scheme)) {
    return BadTable("incomplete: its struct_size is ", size);
  }
  if (known.version != PARDEV_FILE_SYSTEM_VERSION) {
    return BadTable(
        known.version < PARDEV_FILE_SYSTEM_VERSION ? "too old" : "too new",
        ": its version is ", known.version, ", but this pardev's is ",
        PARDEV_FILE_SYSTEM_VERSION);
  }
  for (const auto& [name, present] :
       {std::pair("scheme", known.scheme != nullptr),
        {"open", known.open != nullptr},
        {"read", known.read != nullptr},
        {"close", known.close != nullptr},
        {"list", known.list != nullptr},
        {"remove", known.remove != nullptr},
        {"write", known.write != nullptr}}) {
    if (!present) return BadTable("incomplete: it has no `", name, "`");
  }
  return std::make_shared<PluginFileSystem>(known);
}

}  // namespace pardev::internal
