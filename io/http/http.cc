#include "io/http/http.h"

#include <curl/curl.h>
#include <fcntl.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "device_thread/errors.h"
#include "device_thread/shared_library.h"
#include "io/buffers.h"
#include "io/per_process.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/io/file_system.h"

namespace pardev::internal {
namespace {

// The first that signs as S3 requires, and can abandon a name's lookup.
constexpr unsigned kOldestCurl = 0x075700;
constexpr int64_t kSocketBuffer = 256 << 10;
constexpr size_t kLongestBody = size_t{64} << 20;
constexpr size_t kIdleConnections = 64;
constexpr int kPollMs = 20;

// clang-format off
#define PARDEV_CURL_FUNCTIONS(X)                                       \
  X(easy_cleanup) X(easy_getinfo) X(easy_init) X(easy_reset)           \
  X(easy_setopt) X(easy_strerror) X(global_init) X(multi_add_handle)   \
  X(multi_cleanup) X(multi_info_read) X(multi_init) X(multi_perform)   \
  X(multi_poll) X(multi_remove_handle) X(multi_wakeup) X(slist_append) \
  X(slist_free_all) X(version_info)
// clang-format on

struct Curl {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it is a declaration.
#define PARDEV_CURL_MEMBER(name) decltype(&curl_##name) name;
  PARDEV_CURL_FUNCTIONS(PARDEV_CURL_MEMBER)
#undef PARDEV_CURL_MEMBER
};

absl::StatusOr<Curl> LoadCurl() {
  constexpr char kVariable[] = "PARDEV_CURL_LIBRARY";
  PARDEV_ASSIGN_OR_RETURN(const SharedLibrary library,
                          SharedLibrary::Open("libcurl.so.4", kVariable));
  Curl curl = {};
#define PARDEV_CURL_FIND(name) \
  PARDEV_RETURN_IF_ERROR(library.Find("curl_" #name, curl.name));
  PARDEV_CURL_FUNCTIONS(PARDEV_CURL_FIND)
#undef PARDEV_CURL_FIND
  if (curl.global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK) {
    return absl::FailedPreconditionError("libcurl cannot start");
  }
  const curl_version_info_data& about = *curl.version_info(CURLVERSION_FIRST);
  if (about.version_num >= kOldestCurl) return curl;
  return absl::FailedPreconditionError(absl::StrCat(
      "libcurl is ", about.version, "; install 7.87 or later, or set ",
      kVariable, " to the path of one"));
}

// Keeps its socket open between requests.
struct Connection {
  explicit Connection(const Curl& curl)
      : multi(curl.multi_init(), curl.multi_cleanup),
        easy(curl.easy_init(), curl.easy_cleanup) {}

  std::unique_ptr<CURLM, decltype(Curl::multi_cleanup)> multi;
  std::unique_ptr<CURL, decltype(Curl::easy_cleanup)> easy;
};

class ConnectionPool {
 public:
  Connection Take(const Curl& curl) {
    const std::scoped_lock lock(mutex_);
    if (idle_.empty()) return Connection(curl);
    Connection connection = std::move(idle_.back());
    idle_.pop_back();
    return connection;
  }

  void Return(Connection connection) {
    const std::scoped_lock lock(mutex_);
    if (idle_.size() < kIdleConnections) idle_.push_back(std::move(connection));
  }

 private:
  std::mutex mutex_;
  std::vector<Connection> idle_;
};

// Without the user, the path or the query, any of which may be a secret.
absl::string_view HostOf(absl::string_view url) {
  if (const size_t end = url.find("://"); end != absl::string_view::npos) {
    url.remove_prefix(end + 3);
  }
  url = url.substr(0, url.find_first_of("/?#"));
  return url.substr(url.rfind('@') + 1);
}

// One request on one connection.
class Exchange {
 public:
  Exchange(const Curl& curl, const Connection& connection,
           const HttpRequest& request)
      : curl_(curl),
        multi_(connection.multi.get()),
        easy_(connection.easy.get()),
        request_(request),
        source_(request.body),
        destination_(request.destination) {}
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  ~Exchange() {
    curl_.multi_remove_handle(multi_, easy_);
    curl_.easy_reset(easy_);
    curl_.slist_free_all(headers_);
  }

  absl::StatusOr<HttpResponse> Run(absl::Duration stall, const IoOptions& io) {
    PARDEV_RETURN_IF_ERROR(Prepare());
    const std::stop_callback wake(io.stop,
                                  [this] { curl_.multi_wakeup(multi_); });
    CURLMcode code = curl_.multi_add_handle(multi_, easy_);
    int running = 1;
    while (code == CURLM_OK) {
      PARDEV_RETURN_IF_ERROR(io.Check());
      code = curl_.multi_perform(multi_, &running);
      if (code != CURLM_OK || running == 0) break;
      if (absl::FromChrono(Clock::now() - moved_) > stall) {
        return Failure(absl::StatusCode::kUnavailable,
                       "nothing moved for " + absl::FormatDuration(stall));
      }
      code = curl_.multi_poll(multi_, nullptr, 0, kPollMs, nullptr);
    }
    PARDEV_RETURN_IF_ERROR(error_);
    const CURLMsg* const done = curl_.multi_info_read(multi_, &running);
    PARDEV_RETURN_IF_ERROR(
        StatusOf(done != nullptr ? done->data.result : CURLE_FAILED_INIT));
    curl_.easy_getinfo(easy_, CURLINFO_RESPONSE_CODE, &response_.code);
    return std::move(response_);
  }

 private:
  using Clock = std::chrono::steady_clock;

  absl::Status Prepare() {
    for (const auto& [name, value] : request_.headers) {
      if (std::ranges::any_of(value, absl::ascii_iscntrl)) {
        return absl::InvalidArgumentError(
            absl::StrCat("the value for ", name, " has a control character"));
      }
      curl_slist* const longer =
          curl_.slist_append(headers_, absl::StrCat(name, ": ", value).c_str());
      if (longer == nullptr) return StatusOf(CURLE_OUT_OF_MEMORY);
      headers_ = longer;
    }
    CURLcode code = CURLE_OK;
    const auto set = [&](CURLoption option, auto value) {
      if (code == CURLE_OK) code = curl_.easy_setopt(easy_, option, value);
    };
    set(CURLOPT_URL, request_.url.c_str());
    set(CURLOPT_PROTOCOLS_STR, "http,https");
    set(CURLOPT_PATH_AS_IS, 1L);  // A key may hold "..".
    set(CURLOPT_CUSTOMREQUEST, request_.method.c_str());
    set(CURLOPT_HTTPHEADER, headers_);
    set(CURLOPT_USERAGENT, "pardev");
    set(CURLOPT_HTTP_VERSION, int64_t{CURL_HTTP_VERSION_1_1});
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_QUICK_EXIT, 1L);
    set(CURLOPT_BUFFERSIZE, kSocketBuffer);
    set(CURLOPT_UPLOAD_BUFFERSIZE, kSocketBuffer);
    set(CURLOPT_SOCKOPTFUNCTION, &CloseOnExec);
    set(CURLOPT_HEADERFUNCTION, &Forward<&Exchange::OnHeader>);
    set(CURLOPT_WRITEFUNCTION, &Forward<&Exchange::OnBody>);
    set(CURLOPT_READFUNCTION, &Forward<&Exchange::OnUpload>);
    for (const CURLoption option :
         {CURLOPT_HEADERDATA, CURLOPT_WRITEDATA, CURLOPT_READDATA}) {
      set(option, this);
    }
    if (request_.method == "HEAD") set(CURLOPT_NOBODY, 1L);
    if (request_.method == "PUT" || request_.method == "POST") {
      set(CURLOPT_UPLOAD, 1L);
      set(CURLOPT_INFILESIZE_LARGE, TotalSize(request_.body));
      // Removing the Expect header would spoil the signature before curl 8.3.
      set(CURLOPT_EXPECT_100_TIMEOUT_MS, 0L);
    }
    if (!request_.ca_file.empty()) {
      set(CURLOPT_CAINFO, request_.ca_file.c_str());
    }
    if (!request_.aws_region.empty()) {
      set(CURLOPT_AWS_SIGV4,
          absl::StrCat("aws:amz:", request_.aws_region, ":s3").c_str());
      set(CURLOPT_USERNAME, request_.aws_key.c_str());
      set(CURLOPT_PASSWORD, request_.aws_secret.c_str());
    }
    return StatusOf(code);
  }

  static int CloseOnExec(void* /*self*/, curl_socket_t socket,
                         curlsocktype /*purpose*/) {
    fcntl(socket, F_SETFD, FD_CLOEXEC);
    return CURL_SOCKOPT_OK;
  }

  template <absl::StatusOr<size_t> (Exchange::*kMethod)(char*, size_t)>
  static size_t Forward(char* data, size_t size, size_t count, void* pointer) {
    Exchange& self = *static_cast<Exchange*>(pointer);
    self.moved_ = Clock::now();
    const absl::StatusOr<size_t> done =
        CatchExceptions([&] { return (self.*kMethod)(data, size * count); });
    self.error_.Update(done.status());
    return done.value_or(CURL_READFUNC_ABORT);  // That ends a download too.
  }

  absl::StatusOr<size_t> OnHeader(char* data, size_t size) {
    const absl::string_view line(data, size);
    // The headers so far were a proxy's, or those of an interim response.
    if (absl::StartsWith(line, "HTTP/")) response_.headers.clear();
    const std::pair<absl::string_view, absl::string_view> field =
        absl::StrSplit(line, absl::MaxSplits(':', 1));
    response_.headers[absl::AsciiStrToLower(field.first)] =
        std::string(absl::StripAsciiWhitespace(field.second));
    return size;
  }

  absl::StatusOr<size_t> OnBody(char* data, size_t size) {
    curl_.easy_getinfo(easy_, CURLINFO_RESPONSE_CODE, &response_.code);
    if (request_.destination.empty() || response_.code / 100 != 2) {
      if (response_.body.append(data, size).size() <= kLongestBody) return size;
    } else if (destination_.Fill(AsBytes({data, size}))) {
      response_.delivered += size;
      return size;
    }
    return Failure(absl::StatusCode::kFailedPrecondition,
                   "it sent more than was asked for");
  }

  absl::StatusOr<size_t> OnUpload(char* data, size_t room) {
    size_t filled = 0;
    for (const auto piece : source_.Take(room)) {
      std::ranges::copy(piece, reinterpret_cast<std::byte*>(data + filled));
      filled += piece.size();
    }
    return filled;
  }

  absl::Status Failure(absl::StatusCode code, absl::string_view cause) const {
    return {code, absl::StrCat(HostOf(request_.url), ": ", cause)};
  }

  absl::Status StatusOf(CURLcode code) const {
    const char* const cause = curl_.easy_strerror(code);
    switch (code) {
      case CURLE_OK:
        return absl::OkStatus();
      case CURLE_OUT_OF_MEMORY:
        return Failure(absl::StatusCode::kResourceExhausted, cause);
      case CURLE_PEER_FAILED_VERIFICATION:
      case CURLE_SSL_CACERT_BADFILE:
        return Failure(absl::StatusCode::kFailedPrecondition,
                       absl::StrCat(cause,
                                    "; for a private certificate "
                                    "authority, set SSL_CERT_FILE"));
      case CURLE_NOT_BUILT_IN:
      case CURLE_UNKNOWN_OPTION:
      case CURLE_UNSUPPORTED_PROTOCOL:
      case CURLE_URL_MALFORMAT:
        return Failure(absl::StatusCode::kInvalidArgument, cause);
      default:
        return Failure(absl::StatusCode::kUnavailable, cause);
    }
  }

  const Curl& curl_;
  CURLM* multi_;
  CURL* easy_;
  const HttpRequest& request_;
  BufferCursor<const std::byte> source_;
  BufferCursor<std::byte> destination_;
  curl_slist* headers_ = nullptr;
  Clock::time_point moved_ = Clock::now();
  absl::Status error_;  // Of a callback.
  HttpResponse response_;
};

}  // namespace

absl::StatusOr<HttpResponse> SendHttp(const HttpRequest& request,
                                      absl::Duration stall,
                                      const IoOptions& io) {
  // Never destroyed, since a transfer may be under way at exit.
  static const auto& curl = *new absl::StatusOr<Curl>(LoadCurl());
  static auto& pool = *new PerProcess<ConnectionPool>();
  PARDEV_RETURN_IF_ERROR(curl.status());
  Connection connection = pool.Get().Take(*curl);
  if (connection.multi == nullptr || connection.easy == nullptr) {
    return absl::ResourceExhaustedError("libcurl cannot open a connection");
  }
  absl::StatusOr<HttpResponse> response =
      Exchange(*curl, connection, request).Run(stall, io);
  if (response.ok()) pool.Get().Return(std::move(connection));
  return response;
}

std::string PercentEncode(absl::string_view text, absl::string_view kept) {
  constexpr char kDigits[] = "0123456789ABCDEF";
  std::string encoded;
  for (const char c : text) {
    if (absl::ascii_isalnum(c) || absl::StrContains("-._~", c) ||
        absl::StrContains(kept, c)) {
      encoded += c;
    } else {
      encoded += {'%', kDigits[(c >> 4) & 15], kDigits[c & 15]};
    }
  }
  return encoded;
}

}  // namespace pardev::internal
