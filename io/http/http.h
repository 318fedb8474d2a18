// One HTTP request, through libcurl, which is loaded on first use.

#ifndef PARDEV_IO_HTTP_HTTP_H_
#define PARDEV_IO_HTTP_HTTP_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "pardev/io/file_system.h"

namespace pardev::internal {

struct HttpRequest {
  std::string method;
  std::string url;
  std::map<std::string, std::string> headers;
  // Of a PUT or a POST. Not owned.
  std::vector<absl::Span<const std::byte>> body;
  // If not empty, takes the body of a successful response.
  ReadBuffers destination;

  // With a region, the request is signed for S3.
  std::string aws_region;
  std::string aws_key;
  std::string aws_secret;
  // Unless empty, replaces the system's certificates.
  std::string ca_file;
};

struct HttpResponse {
  // Empty if it is absent. `name` is in lower case.
  std::string Header(const std::string& name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? "" : found->second;
  }

  int64_t code = 0;
  std::map<std::string, std::string> headers;
  std::string body;
  uint64_t delivered = 0;  // How many bytes went to the destination instead.
};

// Blocks, and returns any whole response, whatever its code. UNAVAILABLE if the
// connection fails, or nothing moves for `stall`. TLS is verified, no redirect
// is followed, and an error shows no more of the request than its host.
absl::StatusOr<HttpResponse> SendHttp(const HttpRequest& request,
                                      absl::Duration stall,
                                      const IoOptions& io);

// Escapes all but the unreserved characters of RFC 3986, and those in `kept`.
std::string PercentEncode(absl::string_view text, absl::string_view kept = "");

}  // namespace pardev::internal

#endif  // PARDEV_IO_HTTP_HTTP_H_
