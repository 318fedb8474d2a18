// s3://, by the REST API of S3 and of the servers that imitate it.

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <pugixml.hpp>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "io/buffers.h"
#include "io/built_in.h"
#include "io/checksum.h"
#include "io/http/credentials.h"
#include "io/http/http.h"
#include "io/http/object_store.h"
#include "io/transfer.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/io/file_system.h"

namespace pardev::internal {
namespace {

using Headers = std::map<std::string, std::string>;

constexpr char kChecksum[] = "x-amz-checksum-crc32c";
// Few servers keep a checksum of the whole of an object that came in parts.
constexpr char kOwnChecksum[] = "x-amz-meta-pardev-crc32c";
constexpr char kNonce[] = "x-amz-meta-pardev-nonce";

struct AwsKeys {
  std::string id;
  std::string secret;
  std::string token;
  std::string failure;  // Why the tool gave none, or no new ones.
};

std::string Unquoted(absl::string_view etag) {
  return std::string(absl::StripSuffix(absl::StripPrefix(etag, "\""), "\""));
}

std::string Quoted(const std::string& version) {
  return absl::StrCat("\"", version, "\"");
}

absl::StatusOr<std::string> Required(std::string value, const char* name) {
  if (!value.empty()) return value;
  return absl::FailedPreconditionError(
      absl::StrCat("the server's reply has no ", name, "; is it S3?"));
}

// The root of a response's XML; null if it has none.
pugi::xml_node Parse(const HttpResponse& response, pugi::xml_document& xml) {
  if (!xml.load_buffer(response.body.data(), response.body.size())) return {};
  return xml.document_element();
}

std::string Field(const HttpResponse& response, const char* name) {
  pugi::xml_document xml;
  return Parse(response, xml).child_value(name);
}

// Undoes encoding-type=url.
std::string Decoded(absl::string_view key) {
  std::string text;
  for (size_t i = 0; i < key.size(); ++i) {
    if (key[i] == '%' && i + 2 < key.size()) {
      text += absl::HexStringToBytes(key.substr(i + 1, 2));
      i += 2;
    } else {
      text += key[i] == '+' ? ' ' : key[i];
    }
  }
  return text;
}

class S3Object final : public RemoteObject {
 public:
  using RemoteObject::RemoteObject;

  static absl::StatusOr<std::unique_ptr<RemoteObject>> Create(
      ObjectAddress address) {
    auto object = std::make_unique<S3Object>(std::move(address));
    if (object->region_.empty()) object->region_ = "us-east-1";
    if (!IsPlainName(object->region_)) {
      return absl::InvalidArgumentError("AWS_REGION is not a region's name");
    }
    if (object->keys_.id.empty() != object->keys_.secret.empty()) {
      return absl::InvalidArgumentError(
          "set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither");
    }
    return object;
  }

  absl::StatusOr<ObjectInfo> Stat(const IoOptions& io) override {
    const absl::StatusOr<HttpResponse> response =
        Send({"HEAD", Path(), {{"x-amz-checksum-mode", "ENABLED"}}}, io);
    if (absl::IsPermissionDenied(response.status()) ||
        absl::IsFailedPrecondition(response.status())) {
      // Only the reply to a GET has a body, which names the cause.
      PARDEV_RETURN_IF_ERROR(
          Send({"GET", Path(), {{"Range", "bytes=0-0"}}}, io).status());
    }
    PARDEV_RETURN_IF_ERROR(response.status());
    ObjectInfo info = {.nonce = response->Header(kNonce)};
    PARDEV_ASSIGN_OR_RETURN(info.file.version,
                            Required(VersionIn(*response), "ETag"));
    if (!absl::SimpleAtoi(response->Header("content-length"),
                          &info.file.size)) {
      return Required("", "Content-Length").status();
    }
    // The ETag of an object that came in parts ends with their count, and its
    // checksum may be one of theirs.
    const bool whole = !absl::StrContains(info.file.version, '-') ||
                       response->Header("x-amz-checksum-type") == "FULL_OBJECT";
    if (whole)
      info.file.crc32c = Crc32c::FromBase64(response->Header(kChecksum));
    if (!info.file.crc32c) {
      info.file.crc32c = Crc32c::FromBase64(response->Header(kOwnChecksum));
    }
    return info;
  }

  HttpRequest Download(const std::string& version) const override {
    return {"GET", Path(), {{"If-Match", Quoted(version)}}};
  }

  std::string VersionIn(const HttpResponse& response) const override {
    return Unquoted(response.Header("etag"));
  }

  absl::StatusOr<std::string> Put(const Upload& upload,
                                  const IoOptions& io) override {
    Headers metadata = {{kNonce, upload.nonce},
                        {kOwnChecksum, upload.crc.ToBase64()}};
    Headers condition;
    if (upload.if_version && upload.if_version->empty()) {
      condition["If-None-Match"] = "*";
    } else if (upload.if_version) {
      condition["If-Match"] = Quoted(*upload.if_version);
    }
    absl::StatusOr<std::string> version;
    if (upload.parts.size() == 1) {
      metadata.merge(condition);
      version = PutPart(Path(), std::move(metadata), upload.parts[0], io);
    } else {
      version = PutInParts(upload, metadata, condition, io);
    }
    if (absl::IsNotFound(version.status()) &&
        !upload.if_version.value_or("").empty()) {
      return absl::AbortedError(version.status().message());
    }
    return version;
  }

  absl::Status Probe(const IoOptions& io) override {
    PARDEV_ASSIGN_OR_RETURN(const std::string id, Begin({}, io));
    Abort(id, io);
    return absl::OkStatus();
  }

  absl::Status Delete(const IoOptions& io) override {
    return Send({"DELETE", Path()}, io).status();
  }

  absl::StatusOr<std::string> ListPage(const std::string& token,
                                       std::vector<std::string>& keys,
                                       const IoOptions& io) override {
    // libcurl signs a query as it stands, so it must be in order.
    const std::string query = absl::StrCat(
        "/?",
        token.empty() ? "" : "continuation-token=" + PercentEncode(token) + "&",
        "delimiter=%2F&encoding-type=url&list-type=2&prefix=",
        PercentEncode(address().key));
    PARDEV_ASSIGN_OR_RETURN(const HttpResponse response,
                            Send({"GET", query}, io));
    pugi::xml_document xml;
    const pugi::xml_node page = Parse(response, xml);
    PARDEV_ASSIGN_OR_RETURN(
        const std::string truncated,
        Required(page.child_value("IsTruncated"), "listing"));
    const bool encoded = *page.child_value("EncodingType") != '\0';
    for (const auto& [list, field] :
         {std::pair("Contents", "Key"), {"CommonPrefixes", "Prefix"}}) {
      for (const pugi::xml_node entry : page.children(list)) {
        const char* const key = entry.child_value(field);
        keys.push_back(encoded ? Decoded(key) : key);
      }
    }
    if (truncated != "true") return "";
    return Required(page.child_value("NextContinuationToken"), "next page");
  }

  // The request's URL is what follows the bucket.
  absl::StatusOr<HttpResponse> SendOnce(const HttpRequest& request,
                                        const IoOptions& io) override {
    // Once more each in the bucket's own region, and with new keys.
    for (bool moved = false, renewed = false, renew = false;;) {
      PARDEV_ASSIGN_OR_RETURN(const AwsKeys keys,
                              Keys(std::exchange(renew, false), io));
      const std::string region = Region();
      PARDEV_ASSIGN_OR_RETURN(
          HttpResponse response,
          SendHttp(Signed(request, keys, region), stall(), io));
      const std::string code = Field(response, "Code");
      // Completing an upload may fail after its 200 has been sent.
      if (response.code / 100 == 2 && code.empty()) return response;
      const std::string home = response.Header("x-amz-bucket-region");
      if (IsPlainName(home) && home != region && !std::exchange(moved, true)) {
        const std::scoped_lock lock(mutex_);
        region_ = home;
      } else if (keys_.id.empty() && !std::exchange(renewed, true) &&
                 (response.code == 400 || response.code == 403)) {
        renew = true;
      } else {
        return Explain(request, response, code, keys);
      }
    }
  }

 private:
  std::string Path() const { return "/" + PercentEncode(address().key, "/"); }

  std::string Region() {
    const std::scoped_lock lock(mutex_);
    return region_;
  }

  absl::StatusOr<AwsKeys> Keys(bool refused, const IoOptions& io) const {
    if (!keys_.id.empty()) return keys_;
    PARDEV_ASSIGN_OR_RETURN(const ToolOutput output,
                            AskTool({"aws", "configure", "export-credentials",
                                     "--format", "env-no-export"},
                                    refused, io));
    std::map<std::string, std::string> values;
    for (const absl::string_view line : absl::StrSplit(output.text, '\n')) {
      values.insert(absl::StrSplit(line, absl::MaxSplits('=', 1)));
    }
    return AwsKeys{values["AWS_ACCESS_KEY_ID"], values["AWS_SECRET_ACCESS_KEY"],
                   values["AWS_SESSION_TOKEN"], output.failure};
  }

  HttpRequest Signed(HttpRequest request, const AwsKeys& keys,
                     const std::string& region) const {
    const std::string& bucket = address().bucket;
    const std::string host =
        absl::StrCat("s3.", region, ".amazonaws.com",
                     region.starts_with("cn-") ? ".cn" : "");
    // The certificate of a bucket's own host does not cover a name with dots.
    if (!endpoint_.empty() || bucket.find_first_of("._") != std::string::npos ||
        bucket != absl::AsciiStrToLower(bucket)) {
      const std::string base = endpoint_.empty() ? host : endpoint_;
      request.url =
          absl::StrCat(absl::StrContains(base, "://") ? "" : "https://",
                       absl::StripSuffix(base, "/"), "/", bucket, request.url);
    } else {
      request.url = absl::StrCat("https://", bucket, ".", host, request.url);
    }
    request.ca_file = ca_file_;
    if (keys.id.empty()) return request;
    request.aws_region = region;
    request.aws_key = keys.id;
    request.aws_secret = keys.secret;
    // The CRC32C, which is signed, covers the body.
    request.headers["x-amz-content-sha256"] = "UNSIGNED-PAYLOAD";
    if (!keys.token.empty())
      request.headers["x-amz-security-token"] = keys.token;
    return request;
  }

  static absl::Status Explain(const HttpRequest& request,
                              const HttpResponse& response,
                              const std::string& code, const AwsKeys& keys) {
    const std::pair<std::string, std::string> upload =
        absl::StrSplit(request.url, "uploadId=");
    absl::Status error = ErrorFor(
        response,
        code.empty() ? ""
                     : absl::StrCat(code, ": ", Field(response, "Message")),
        {keys.id, keys.secret, keys.token, upload.second,
         Decoded(upload.second)});
    if (code == "PreconditionFailed")
      return absl::AbortedError(error.message());
    if (code == "ConditionalRequestConflict" || code == "NoSuchUpload" ||
        code == "InvalidPart") {
      return absl::DataLossError(error.message());
    }
    if (response.code / 100 == 2 || code == "RequestTimeout" ||
        code == "IncompleteBody" || code == "OperationAborted" ||
        code == "BadDigest" || code == "XAmzContentChecksumMismatch") {
      return absl::UnavailableError(error.message());
    }
    if (response.code != 400 && response.code != 403) return error;
    std::string hint;
    if (!keys.failure.empty()) {
      hint = "; AWS_ACCESS_KEY_ID is unset, and " + keys.failure;
    } else if (code == "AccessDenied") {
      hint = "; without s3:ListBucket, S3 says so of an absent object too";
    }
    return {error.code(), absl::StrCat(error.message(), hint)};
  }

  // Returns the ETag.
  absl::StatusOr<std::string> PutPart(std::string path, Headers headers,
                                      const Upload::Part& part,
                                      const IoOptions& io) {
    headers[kChecksum] = part.crc.ToBase64();
    PARDEV_ASSIGN_OR_RETURN(
        const HttpResponse response,
        Send({"PUT", std::move(path), std::move(headers), part.buffers}, io));
    return Required(VersionIn(response), "ETag");
  }

  // Returns the upload's part of a query.
  absl::StatusOr<std::string> Begin(Headers metadata, const IoOptions& io) {
    metadata["x-amz-checksum-algorithm"] = "CRC32C";
    PARDEV_ASSIGN_OR_RETURN(
        const HttpResponse response,
        Send({"POST", Path() + "?uploads=", std::move(metadata)}, io));
    PARDEV_ASSIGN_OR_RETURN(const std::string id,
                            Required(Field(response, "UploadId"), "UploadId"));
    return "uploadId=" + PercentEncode(id);
  }

  // Parts are billed until then.
  void Abort(const std::string& id, const IoOptions& io) {
    Send({"DELETE", absl::StrCat(Path(), "?", id)}, ForCleanup(io))
        .IgnoreError();
  }

  absl::StatusOr<std::string> PutInParts(const Upload& upload,
                                         const Headers& metadata,
                                         const Headers& condition,
                                         const IoOptions& io) {
    PARDEV_ASSIGN_OR_RETURN(const std::string id, Begin(metadata, io));
    absl::Cleanup abort = [&] { Abort(id, io); };
    std::vector<std::string> etags(upload.parts.size());
    const auto put = [&](size_t i, const IoOptions& own) -> absl::Status {
      PARDEV_ASSIGN_OR_RETURN(
          etags[i],
          PutPart(absl::StrCat(Path(), "?partNumber=", i + 1, "&", id), {},
                  upload.parts[i], own));
      return absl::OkStatus();
    };
    PARDEV_RETURN_IF_ERROR(
        ParallelFor(etags.size(), address().settings.connections, io, put));

    pugi::xml_document xml;
    pugi::xml_node list = xml.append_child("CompleteMultipartUpload");
    list.append_attribute("xmlns") = "http://s3.amazonaws.com/doc/2006-03-01/";
    for (size_t i = 0; i < etags.size(); ++i) {
      pugi::xml_node part = list.append_child("Part");
      part.append_child("PartNumber").text() = i + 1;
      part.append_child("ETag").text() = Quoted(etags[i]).c_str();
      part.append_child("ChecksumCRC32C").text() =
          upload.parts[i].crc.ToBase64().c_str();
    }
    std::ostringstream text;
    xml.save(text, "", pugi::format_raw);
    const std::string body = text.str();
    PARDEV_ASSIGN_OR_RETURN(
        const HttpResponse response,
        Send(
            {"POST", absl::StrCat(Path(), "?", id), condition, {AsBytes(body)}},
            io));
    std::string version = Unquoted(Field(response, "ETag"));
    if (version.empty()) return absl::DataLossError("the reply has no ETag");
    std::move(abort).Cancel();
    return version;
  }

  const std::string endpoint_ =
      FirstVariable({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"});
  const std::string ca_file_ =
      FirstVariable({"AWS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"});
  const AwsKeys keys_ = {FirstVariable({"AWS_ACCESS_KEY_ID"}),
                         FirstVariable({"AWS_SECRET_ACCESS_KEY"}),
                         FirstVariable({"AWS_SESSION_TOKEN"})};
  std::mutex mutex_;  // Guards region_.
  std::string region_ = FirstVariable({"AWS_REGION", "AWS_DEFAULT_REGION"});
};

}  // namespace

std::shared_ptr<FileSystem> MakeS3FileSystem() {
  return MakeObjectStore(S3Object::Create);
}

}  // namespace pardev::internal
