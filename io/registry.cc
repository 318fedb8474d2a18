// Which file system serves which scheme.

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <memory>
#include <string>
#include <tuple>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"
#include "io/built_in.h"
#include "io/input_file.h"
#include "io/plugin.h"
#include "io/transfer.h"
#include "pardev/c/file_system.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/io/block_cache.h"
#include "pardev/io/file_system.h"

namespace pardev {
namespace {

struct Scheme {
  std::string name;
  std::shared_ptr<FileSystem> file_system;
  const Scheme* next = nullptr;
  const pardev_file_system* table = nullptr;
};

// A list that only grows, and so needs no lock that a fork() could catch held.
std::atomic<const Scheme*>& Schemes() {
  static std::atomic<const Scheme*> first = [] {
    auto* local = new Scheme{"file", internal::MakePosixFileSystem()};
    auto* gcs =
        new Scheme{"gs", WithBlockCache(internal::MakeGcsFileSystem()), local};
    return new Scheme{"s3", WithBlockCache(internal::MakeS3FileSystem()), gcs};
  }();
  return first;
}

const Scheme* FindScheme(const std::string& name,
                         const Scheme* from = Schemes().load()) {
  while (from != nullptr && from->name != name) from = from->next;
  return from;
}

// As RFC 3986 has it, in lower case.
bool IsSchemeName(absl::string_view name) {
  return !name.empty() && absl::ascii_islower(name[0]) &&
         std::ranges::all_of(name, [](char c) {
           return absl::ascii_islower(c) || absl::ascii_isdigit(c) ||
                  c == '+' || c == '-' || c == '.';
         });
}

absl::Status AddScheme(Scheme scheme) {
  if (!IsSchemeName(scheme.name) || scheme.file_system == nullptr) {
    return absl::InvalidArgumentError(absl::StrCat(
        "cannot register \"", scheme.name,
        "\": it takes a file system, and a scheme in lower case without ://"));
  }
  auto added = std::make_unique<Scheme>(std::move(scheme));
  added->next = Schemes().load();
  do {
    if (const Scheme* old = FindScheme(added->name, added->next)) {
      if (old->table != nullptr && old->table == added->table) {
        return absl::OkStatus();
      }
      return absl::AlreadyExistsError(
          absl::StrCat(old->name, ":// has a file system already"));
    }
  } while (!Schemes().compare_exchange_weak(added->next, added.get()));
  std::ignore = added.release();
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<FileSystem*> FileSystemFor(const std::string& url) {
  if (url.find('\0') != std::string::npos) {
    return absl::InvalidArgumentError("its name has a zero byte");
  }
  const size_t end = url.find("://");
  std::string name = absl::AsciiStrToLower(url.substr(0, end));
  if (end == std::string::npos || !IsSchemeName(name)) name = "file";
  if (const Scheme* scheme = FindScheme(name)) return scheme->file_system.get();

  constexpr char kPlugins[] = "PARDEV_FILE_SYSTEM_PLUGINS";
  for (const absl::string_view library : absl::StrSplit(
           internal::FirstVariable({kPlugins}), ':', absl::SkipEmpty())) {
    PARDEV_RETURN_IF_ERROR(LoadFileSystemPlugin(std::string(library)));
  }
  if (const Scheme* scheme = FindScheme(name)) return scheme->file_system.get();
  std::string known;
  for (const Scheme* next = Schemes(); next != nullptr; next = next->next) {
    absl::StrAppend(&known, next->name, "://, ");
  }
  return absl::UnimplementedError(
      absl::StrCat("no file system serves ", name, "://; use ", known,
                   "or name a plugin in ", kPlugins));
}

absl::Status RegisterFileSystem(const std::string& scheme,
                                std::shared_ptr<FileSystem> file_system) {
  return AddScheme({scheme, std::move(file_system)});
}

absl::Status RegisterFileSystem(const pardev_file_system& table) {
  PARDEV_ASSIGN_OR_RETURN(std::shared_ptr<FileSystem> plugin,
                          internal::FromTable(table));
  return AddScheme({.name = table.scheme,
                    .file_system = WithBlockCache(std::move(plugin)),
                    .table = &table});
}

absl::Status LoadFileSystemPlugin(const std::string& library) {
  return internal::NamingFile(library, [&]() -> absl::Status {
    PARDEV_ASSIGN_OR_RETURN(const pardev_file_system* const table,
                            internal::OpenPlugin(library));
    return RegisterFileSystem(*table);
  });
}

}  // namespace pardev
