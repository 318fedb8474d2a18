// gs://, by the JSON API of Google Cloud Storage. Its XML API uploads in
// parallel, but then takes no preconditions.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "io/buffers.h"
#include "io/built_in.h"
#include "io/checksum.h"
#include "io/http/credentials.h"
#include "io/http/http.h"
#include "io/http/object_store.h"
#include "io/transfer.h"
#include "nlohmann/json.hpp"
#include "pardev/device_thread/status_macros.h"
#include "pardev/io/file_system.h"

namespace pardev::internal {
namespace {

using Json = nlohmann::json;

constexpr char kNonce[] = "pardev-nonce";
// A multiple of 256 KiB, as it must be. Each has its own count of attempts.
constexpr uint64_t kChunkBytes = uint64_t{64} << 20;
constexpr int kResumeIncomplete = 308;

Json Parse(const HttpResponse& response) {
  return Json::parse(response.body, nullptr, /*allow_exceptions=*/false);
}

// Null if it is absent.
const Json& Member(const Json& object, const char* name) {
  static const Json& null = *new Json();
  const auto found = object.find(name);
  return found != object.end() ? *found : null;
}

// Emulators write as numbers what the service writes as strings.
std::string Text(const Json& value) {
  if (value.is_number()) return value.dump();
  return value.is_string() ? value.get<std::string>() : "";
}

absl::Status NotGcs() {
  return absl::FailedPreconditionError(
      "the server's reply is not one of Cloud Storage's");
}

absl::StatusOr<ObjectInfo> InfoIn(const HttpResponse& response) {
  const Json object = Parse(response);
  ObjectInfo info = {
      {.version = Text(Member(object, "generation")),
       .crc32c = Crc32c::FromBase64(Text(Member(object, "crc32c")))},
      Text(Member(Member(object, "metadata"), kNonce))};
  if (info.file.version.empty() ||
      !absl::SimpleAtoi(Text(Member(object, "size")), &info.file.size)) {
    return NotGcs();
  }
  return info;
}

// How much of an upload the server has, by its "bytes=0-LAST".
uint64_t Persisted(const HttpResponse& response) {
  const std::string range = response.Header("range");
  uint64_t last = 0;
  return absl::SimpleAtoi(absl::StripPrefix(range, "bytes=0-"), &last)
             ? last + 1
             : 0;
}

class GcsObject final : public RemoteObject {
 public:
  explicit GcsObject(ObjectAddress address) : RemoteObject(std::move(address)) {
    std::string base = emulator_;
    if (base.empty()) {
      base = FirstVariable({"CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE"});
    }
    if (base.empty()) base = "storage.googleapis.com";
    const char* const scheme = emulator_.empty() ? "https://" : "http://";
    endpoint_ = absl::StrCat(
        absl::StrContains(base, "://") ? "" : scheme,
        absl::StripSuffix(absl::StripSuffix(base, "/"), "/storage/v1"));
  }

  static absl::StatusOr<std::unique_ptr<RemoteObject>> Create(
      ObjectAddress address) {
    return std::make_unique<GcsObject>(std::move(address));
  }

  absl::StatusOr<ObjectInfo> Stat(const IoOptions& io) override {
    PARDEV_ASSIGN_OR_RETURN(const HttpResponse response,
                            Send({"GET", Url()}, io));
    return InfoIn(response);
  }

  // An object with Content-Encoding: gzip would otherwise be unpacked, and its
  // range ignored.
  HttpRequest Download(const std::string& version) const override {
    return {"GET",
            Url() + "?alt=media&generation=" + PercentEncode(version),
            {{"Accept-Encoding", "gzip"}}};
  }

  std::string VersionIn(const HttpResponse& response) const override {
    return response.Header("x-goog-generation");
  }

  absl::StatusOr<std::string> Put(const Upload& upload,
                                  const IoOptions& io) override {
    PARDEV_ASSIGN_OR_RETURN(const std::string session, Begin(upload, io));
    absl::Cleanup cancel = [&] { Cancel(session, io); };
    HttpResponse response;
    for (uint64_t sent = 0;;) {
      const uint64_t before = sent;
      bool unsure = false;
      const auto attempt = [&]() -> absl::Status {
        if (std::exchange(unsure, true)) {
          PARDEV_ASSIGN_OR_RETURN(response,
                                  PutChunk(session, upload, 0, 0, io));
          if (response.code != kResumeIncomplete) return absl::OkStatus();
          sent = Persisted(response);
        }
        PARDEV_ASSIGN_OR_RETURN(
            response, PutChunk(session, upload, sent, kChunkBytes, io));
        return absl::OkStatus();
      };
      PARDEV_RETURN_IF_ERROR(Retry(address().settings.attempts, io, attempt));
      if (response.code != kResumeIncomplete) break;
      sent = Persisted(response);
      if (sent <= before) {
        return absl::DataLossError("the server keeps none of what is sent");
      }
    }
    std::move(cancel).Cancel();
    const absl::StatusOr<ObjectInfo> info = InfoIn(response);
    if (!info.ok()) return absl::DataLossError(info.status().message());
    return info->file.version;
  }

  absl::Status Probe(const IoOptions& io) override {
    PARDEV_ASSIGN_OR_RETURN(const std::string session, Begin({}, io));
    Cancel(session, io);
    return absl::OkStatus();
  }

  absl::Status Delete(const IoOptions& io) override {
    return Send({"DELETE", Url()}, io).status();
  }

  absl::StatusOr<std::string> ListPage(const std::string& token,
                                       std::vector<std::string>& keys,
                                       const IoOptions& io) override {
    const std::string url = absl::StrCat(
        Objects(), "?delimiter=%2F&prefix=", PercentEncode(address().key),
        token.empty() ? "" : "&pageToken=", PercentEncode(token));
    PARDEV_ASSIGN_OR_RETURN(const HttpResponse response,
                            Send({"GET", url}, io));
    const Json page = Parse(response);
    if (!page.is_object()) return NotGcs();
    for (const Json& item : Member(page, "items")) {
      keys.push_back(Text(Member(item, "name")));
    }
    for (const Json& prefix : Member(page, "prefixes")) {
      keys.push_back(Text(prefix));
    }
    return Text(Member(page, "nextPageToken"));
  }

  absl::StatusOr<HttpResponse> SendOnce(const HttpRequest& request,
                                        const IoOptions& io) override {
    const bool from_tool = token_.empty() && emulator_.empty();
    for (bool refused = false;; refused = true) {
      ToolOutput token = {token_};
      if (from_tool) {
        PARDEV_ASSIGN_OR_RETURN(token, AskTool(TokenCommand(), refused, io));
      }
      HttpRequest own = request;
      if (!token.text.empty()) {
        own.headers["Authorization"] = "Bearer " + token.text;
      }
      absl::StatusOr<HttpResponse> response =
          SendAsItIs(std::move(own), token.text, io);
      const absl::Status& error = response.status();
      if (absl::IsUnauthenticated(error) && from_tool && !refused) continue;
      if (token.failure.empty() || !(absl::IsUnauthenticated(error) ||
                                     absl::IsPermissionDenied(error))) {
        return response;
      }
      return absl::Status(
          error.code(),
          absl::StrCat(error.message(),
                       "; GOOGLE_OAUTH_ACCESS_TOKEN is unset, and ",
                       token.failure));
    }
  }

 private:
  std::string Objects(const char* api = "") const {
    return absl::StrCat(endpoint_, api, "/storage/v1/b/", address().bucket,
                        "/o");
  }

  std::string Url() const {
    return absl::StrCat(Objects(), "/", PercentEncode(address().key));
  }

  std::vector<std::string> TokenCommand() const {
    if (!has_key_file_) return {"gcloud", "auth", "print-access-token"};
    return {"gcloud", "auth", "application-default", "print-access-token"};
  }

  absl::StatusOr<HttpResponse> SendAsItIs(HttpRequest request,
                                          const std::string& secret,
                                          const IoOptions& io) const {
    request.ca_file = ca_file_;
    PARDEV_ASSIGN_OR_RETURN(HttpResponse response,
                            SendHttp(request, stall(), io));
    if (response.code / 100 == 2 ||
        (response.code == kResumeIncomplete && request.method == "PUT")) {
      return response;
    }
    return ErrorFor(response,
                    Text(Member(Member(Parse(response), "error"), "message")),
                    {request.url, secret});
  }

  // Returns the session's URL, which lets anyone write: a secret.
  absl::StatusOr<std::string> Begin(const Upload& upload, const IoOptions& io) {
    std::string url = absl::StrCat(
        Objects("/upload"),
        "?uploadType=resumable&name=", PercentEncode(address().key));
    if (const auto& version = upload.if_version) {
      absl::StrAppend(&url, "&ifGenerationMatch=",
                      version->empty() ? "0" : PercentEncode(*version));
    }
    // The server commits nothing that has another checksum.
    const std::string body = Json{{"crc32c", upload.crc.ToBase64()},
                                  {"metadata", {{kNonce, upload.nonce}}}}
                                 .dump();
    PARDEV_ASSIGN_OR_RETURN(
        const HttpResponse response,
        Send({"POST",
              url,
              {{"Content-Type", "application/json"},
               {"X-Upload-Content-Length", absl::StrCat(upload.crc.size())}},
              {AsBytes(body)}},
             io));
    std::string session = response.Header("location");
    if (session.empty()) return NotGcs();
    return session;
  }

  // Sends up to `limit` bytes from `offset` on. With none, it only asks how far
  // the upload has come.
  absl::StatusOr<HttpResponse> PutChunk(const std::string& session,
                                        const Upload& upload, uint64_t offset,
                                        uint64_t limit, const IoOptions& io) {
    BufferCursor cursor(upload.contents);
    cursor.Take(offset);
    HttpRequest request = {"PUT", session, {}, cursor.Take(limit)};
    const uint64_t count = TotalSize(request.body);
    request.headers["Content-Range"] = absl::StrCat(
        "bytes ",
        count == 0 ? "*" : absl::StrCat(offset, "-", offset + count - 1), "/",
        upload.crc.size());
    const std::string id = session.substr(session.rfind('=') + 1);
    absl::StatusOr<HttpResponse> response =
        SendAsItIs(std::move(request), id, io);
    // The session has expired, or its checksum was wrong.
    if (absl::IsNotFound(response.status()) ||
        absl::IsFailedPrecondition(response.status())) {
      return absl::DataLossError(response.status().message());
    }
    return response;
  }

  void Cancel(const std::string& session, const IoOptions& io) const {
    SendAsItIs({"DELETE", session, {{"Content-Length", "0"}}}, "",
               ForCleanup(io))
        .IgnoreError();
  }

  const std::string emulator_ = FirstVariable({"STORAGE_EMULATOR_HOST"});
  const std::string token_ = FirstVariable(
      {"GOOGLE_OAUTH_ACCESS_TOKEN", "CLOUDSDK_AUTH_ACCESS_TOKEN"});
  const bool has_key_file_ =
      !FirstVariable({"GOOGLE_APPLICATION_CREDENTIALS"}).empty();
  const std::string ca_file_ =
      FirstVariable({"CURL_CA_BUNDLE", "SSL_CERT_FILE"});
  std::string endpoint_;
};

}  // namespace

std::shared_ptr<FileSystem> MakeGcsFileSystem() {
  return MakeObjectStore(GcsObject::Create);
}

}  // namespace pardev::internal
