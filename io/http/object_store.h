// What S3 and GCS have in common: a file system over one service's requests.

#ifndef PARDEV_IO_HTTP_OBJECT_STORE_H_
#define PARDEV_IO_HTTP_OBJECT_STORE_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "io/checksum.h"
#include "io/http/http.h"
#include "io/transfer.h"
#include "pardev/io/file_system.h"

namespace pardev::internal {

struct ObjectAddress {
  std::string bucket;
  std::string key;  // Or the prefix of a listing.
  TransferSettings settings;
};

struct ObjectInfo {
  FileInfo file;
  std::string nonce;  // That of its upload, if pardev wrote it.
};

struct Upload {
  struct Part {
    std::vector<absl::Span<const std::byte>> buffers;
    Crc32c crc;
  };

  WriteBuffers contents;
  std::vector<Part> parts;  // The same, cut into 1 to 10,000.
  Crc32c crc;
  // Kept with the object, so that a writer knows its own after a lost reply.
  std::string nonce;
  std::optional<std::string> if_version;
};

// One object of a store, with the endpoint and the keys that the environment
// had when this was made. Thread-safe. Its calls block.
class RemoteObject {
 public:
  explicit RemoteObject(ObjectAddress address) : address_(std::move(address)) {}
  virtual ~RemoteObject() = default;

  const ObjectAddress& address() const { return address_; }

  virtual absl::StatusOr<ObjectInfo> Stat(const IoOptions& io) = 0;
  // A GET of that version, and the version in a response if it says.
  virtual HttpRequest Download(const std::string& version) const = 0;
  virtual std::string VersionIn(const HttpResponse& response) const = 0;
  // Returns the version. DATA_LOSS means that the upload must begin again.
  virtual absl::StatusOr<std::string> Put(const Upload& upload,
                                          const IoOptions& io) = 0;
  // Begins an upload, and drops it.
  virtual absl::Status Probe(const IoOptions& io) = 0;
  virtual absl::Status Delete(const IoOptions& io) = 0;
  // Appends whole keys and prefixes. Returns the next page's token, or nothing.
  virtual absl::StatusOr<std::string> ListPage(const std::string& token,
                                               std::vector<std::string>& keys,
                                               const IoOptions& io) = 0;

  // One attempt, with credentials. A response that is a failure becomes one.
  virtual absl::StatusOr<HttpResponse> SendOnce(const HttpRequest& request,
                                                const IoOptions& io) = 0;
  // The same, until it is not UNAVAILABLE.
  absl::StatusOr<HttpResponse> Send(const HttpRequest& request,
                                    const IoOptions& io);

 protected:
  absl::Duration stall() const {
    return absl::Milliseconds(address_.settings.stall_ms);
  }

  // The error for a response's code. `detail` is the server's, and is shown
  // without `secrets`.
  static absl::Status ErrorFor(const HttpResponse& response, std::string detail,
                               absl::Span<const std::string> secrets);

  // How long to try to drop an upload, even after `io` has ended the call.
  static IoOptions ForCleanup(const IoOptions& io);

 private:
  ObjectAddress address_;
};

using ObjectFactory =
    absl::StatusOr<std::unique_ptr<RemoteObject>> (*)(ObjectAddress);

std::shared_ptr<FileSystem> MakeObjectStore(ObjectFactory factory);

// Whether `name` is fit for a host's name: a bucket's, or a region's.
bool IsPlainName(absl::string_view name);

}  // namespace pardev::internal

#endif  // PARDEV_IO_HTTP_OBJECT_STORE_H_
