#include "io/http/object_store.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "device_thread/errors.h"
#include "io/buffers.h"
#include "io/http/http.h"
#include "io/transfer.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/io/file_system.h"

namespace pardev::internal {
namespace {

constexpr uint64_t kMostParts = 10'000;
constexpr int kMostUploads = 4;
constexpr size_t kLongestDetail = 500;

absl::StatusCode CodeFor(int64_t http) {
  using enum absl::StatusCode;
  switch (http) {
    case 401:
      return kUnauthenticated;
    case 403:
      return kPermissionDenied;
    case 404:
    case 410:
      return kNotFound;
    case 412:
      return kAborted;
    case 416:
      return kOutOfRange;
    case 501:
      return kUnimplemented;
    case 507:
      return kResourceExhausted;
    default:
      return http >= 500 || http == 408 || http == 429 ? kUnavailable
                                                       : kFailedPrecondition;
  }
}

class ObjectReader final : public FileReader {
 public:
  ObjectReader(std::unique_ptr<RemoteObject> object, FileInfo info)
      : object_(std::move(object)), info_(std::move(info)) {}

  const FileInfo& info() const override { return info_; }

  absl::Status Read(uint64_t offset, ReadBuffers buffers,
                    const IoOptions& io) const override {
    PARDEV_RETURN_IF_ERROR(CheckRange(info_, offset, buffers));
    const uint64_t count = TotalSize(buffers);
    if (count == 0) return absl::OkStatus();
    const std::string range = absl::StrCat(offset, "-", offset + count - 1);
    HttpRequest request = object_->Download(info_.version);
    request.headers["Range"] = "bytes=" + range;
    request.destination = buffers;
    const auto attempt = [&]() -> absl::Status {
      PARDEV_ASSIGN_OR_RETURN(const HttpResponse response,
                              object_->SendOnce(request, io));
      // Some servers ignore the request's version.
      const std::string version = object_->VersionIn(response);
      if (!version.empty() && version != info_.version) {
        return ChangedWhileReadError();
      }
      const bool as_asked =
          response.code == 206
              ? absl::StartsWith(response.Header("content-range"),
                                 absl::StrCat("bytes ", range, "/"))
              : count == info_.size;
      if (as_asked && response.delivered == count) return absl::OkStatus();
      return absl::UnavailableError("the server sent another range");
    };
    const absl::Status status =
        Retry(object_->address().settings.attempts, io, attempt);
    // A version that is gone must not pass for a file that never was.
    if (absl::IsAborted(status) || absl::IsNotFound(status) ||
        absl::IsOutOfRange(status)) {
      return ChangedWhileReadError();
    }
    return WithContext(status, "cannot read");
  }

 private:
  std::unique_ptr<RemoteObject> object_;
  FileInfo info_;
};

absl::StatusOr<Upload> PlanUpload(WriteBuffers contents,
                                  const WriteOptions& options, int threads) {
  Upload upload = {.contents = contents, .if_version = options.if_version};
  const uint64_t size = TotalSize(contents);
  const uint64_t part_size = std::max(kPartBytes, (size / kMostParts) + 1);
  BufferCursor cursor(contents);
  do {
    upload.parts.push_back({cursor.Take(part_size)});
  } while (upload.parts.size() * part_size < size);
  // Summing is bound by memory, and would only take cores from training.
  PARDEV_RETURN_IF_ERROR(
      ParallelFor(upload.parts.size(), std::min(threads, 2), options.io,
                  [&](size_t index, const IoOptions& /*io*/) {
                    Upload::Part& part = upload.parts[index];
                    for (const auto buffer : part.buffers) part.crc.Add(buffer);
                    return absl::OkStatus();
                  }));
  for (const Upload::Part& part : upload.parts) upload.crc.Add(part.crc);
  std::random_device random;
  for (int word = 0; word < 4; ++word) {
    absl::StrAppend(&upload.nonce, absl::Hex(random(), absl::kZeroPad8));
  }
  return upload;
}

absl::StatusOr<std::string> Commit(RemoteObject& object, const Upload& upload,
                                   const IoOptions& io) {
  for (int uploads = 1;; ++uploads) {
    absl::StatusOr<std::string> version = object.Put(upload, io);
    const absl::Status& status = version.status();
    const bool again = absl::IsDataLoss(status) && uploads < kMostUploads;
    if (absl::IsAborted(status) || absl::IsDataLoss(status) ||
        absl::IsUnavailable(status)) {
      // A request whose reply was lost may have committed it.
      const absl::StatusOr<ObjectInfo> now = object.Stat(io);
      if (now.ok() && now->nonce == upload.nonce) return now->file.version;
      if (absl::IsAborted(status) && upload.if_version) {
        if (now.ok() || absl::IsNotFound(now.status())) {
          return StaleWriteError(*upload.if_version);
        }
        return WithContext(now.status(), "cannot tell whether it was written");
      }
    }
    if (version.ok()) return version;
    if (!again) return WithContext(status, "cannot write");
  }
}

class ObjectStore final : public FileSystem {
 public:
  explicit ObjectStore(ObjectFactory factory) : factory_(factory) {}

  absl::StatusOr<std::unique_ptr<FileReader>> Open(
      const std::string& url, const IoOptions& io) override {
    PARDEV_ASSIGN_OR_RETURN(auto object, Locate(url));
    absl::StatusOr<ObjectInfo> info = object->Stat(io);
    PARDEV_RETURN_IF_ERROR(WithContext(info.status(), "cannot open"));
    return std::make_unique<ObjectReader>(std::move(object),
                                          std::move(info->file));
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& url,
                                                const IoOptions& io) override {
    PARDEV_ASSIGN_OR_RETURN(
        const auto folder,
        Locate(url.ends_with('/') ? url : url + "/", /*is_folder=*/true));
    const std::string& prefix = folder->address().key;
    std::vector<std::string> keys;
    std::set<std::string> tokens;
    std::string token;
    do {
      if (!tokens.insert(token).second) {
        return absl::DataLossError("cannot list: the server repeats a page");
      }
      absl::StatusOr<std::string> next = folder->ListPage(token, keys, io);
      PARDEV_RETURN_IF_ERROR(WithContext(next.status(), "cannot list"));
      token = *std::move(next);
    } while (!token.empty());
    if (keys.empty() && !prefix.empty()) {
      return absl::NotFoundError("cannot list: no object lies under it");
    }
    std::set<std::string> names;
    for (const std::string& key : keys) {
      // A console marks a folder with an empty object of the prefix's name.
      if (key.size() > prefix.size()) names.insert(key.substr(prefix.size()));
    }
    return std::vector(names.begin(), names.end());
  }

  absl::Status Delete(const std::string& url, const IoOptions& io) override {
    PARDEV_ASSIGN_OR_RETURN(const auto object, Locate(url));
    const absl::Status status = object->Delete(io);
    return absl::IsNotFound(status) ? absl::OkStatus()
                                    : WithContext(status, "cannot delete");
  }

  absl::StatusOr<std::string> Write(const std::string& url,
                                    WriteBuffers contents,
                                    const WriteOptions& options) override {
    PARDEV_ASSIGN_OR_RETURN(const auto object, Locate(url));
    if (options.if_version) {
      // Spares a stale job its upload. And MinIO takes any version for that of
      // an absent object. A writer may lack the right to look.
      const absl::StatusOr<ObjectInfo> now = object->Stat(options.io);
      if (now.ok() || absl::IsNotFound(now.status())) {
        PARDEV_RETURN_IF_ERROR(CheckVersion(options.if_version,
                                            now.ok() ? now->file.version : ""));
      } else if (!absl::IsPermissionDenied(now.status())) {
        return WithContext(now.status(), "cannot write");
      }
    }
    PARDEV_ASSIGN_OR_RETURN(
        const Upload upload,
        PlanUpload(contents, options, object->address().settings.connections));
    return Commit(*object, upload, options.io);
  }

  absl::Status CheckWritable(const std::string& url,
                             const IoOptions& io) override {
    PARDEV_ASSIGN_OR_RETURN(const auto object, Locate(url));
    return WithContext(object->Probe(io), "cannot write");
  }

 private:
  // All that follows the bucket is the key, as it stands.
  absl::StatusOr<std::unique_ptr<RemoteObject>> Locate(
      absl::string_view url, bool is_folder = false) const {
    url.remove_prefix(std::min(url.find("://") + 3, url.size()));
    std::pair<std::string, std::string> parts =
        absl::StrSplit(url, absl::MaxSplits('/', 1));
    ObjectAddress address = {std::move(parts.first), std::move(parts.second)};
    if (!IsPlainName(address.bucket)) {
      return absl::InvalidArgumentError(
          "a bucket's name has letters and digits, with '.', '-' and '_'");
    }
    if (!is_folder && (address.key.empty() || address.key.ends_with('/'))) {
      return absl::FailedPreconditionError("is a directory");
    }
    PARDEV_ASSIGN_OR_RETURN(address.settings,
                            TransferSettings::FromEnvironment());
    return factory_(std::move(address));
  }

  ObjectFactory factory_;
};

}  // namespace

absl::StatusOr<HttpResponse> RemoteObject::Send(const HttpRequest& request,
                                                const IoOptions& io) {
  absl::StatusOr<HttpResponse> response;
  PARDEV_RETURN_IF_ERROR(Retry(address_.settings.attempts, io, [&] {
    response = SendOnce(request, io);
    return response.status();
  }));
  return response;
}

absl::Status RemoteObject::ErrorFor(const HttpResponse& response,
                                    std::string detail,
                                    absl::Span<const std::string> secrets) {
  for (const std::string& secret : secrets) {
    // Anything shorter is no secret, and would match ordinary words.
    if (secret.size() >= 8) absl::StrReplaceAll({{secret, "***"}}, &detail);
  }
  if (detail.empty() && response.code == 404)
    detail = "no such object or bucket";
  std::ranges::replace_if(detail, absl::ascii_iscntrl, ' ');
  return {CodeFor(response.code),
          absl::StrCat("HTTP ", response.code, detail.empty() ? "" : ", ",
                       detail.substr(0, kLongestDetail))};
}

IoOptions RemoteObject::ForCleanup(const IoOptions& io) {
  if (!io.Check().ok()) return {absl::Now() + absl::Milliseconds(50)};
  return {std::min(io.deadline, absl::Now() + absl::Seconds(5)), io.stop};
}

std::shared_ptr<FileSystem> MakeObjectStore(ObjectFactory factory) {
  return std::make_shared<ObjectStore>(factory);
}

bool IsPlainName(absl::string_view name) {
  return !name.empty() && absl::ascii_isalnum(name[0]) &&
         std::ranges::all_of(name, [](char c) {
           return absl::ascii_isalnum(c) || absl::StrContains(".-_", c);
         });
}

}  // namespace pardev::internal
