#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <memory>
#include <random>
#include <string>
#include <system_error>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "device_thread/poller.h"
#include "pardev/collectives/store.h"

namespace pardev {
namespace {

class FileStore final : public Store {
 public:
  explicit FileStore(std::filesystem::path folder)
      : folder_(std::move(folder)) {}

  absl::Status Set(absl::string_view key, absl::string_view value) override {
    const std::filesystem::path path = PathOf(key);
    const std::string partial =
        absl::StrCat(path.string(), ".", std::random_device()());
    std::ofstream file(partial, std::ios::binary);
    file << value;
    file.close();
    if (file && std::rename(partial.c_str(), path.c_str()) == 0)
      return absl::OkStatus();
    const int error = errno;
    std::remove(partial.c_str());
    return absl::ErrnoToStatus(
        error, absl::StrCat("cannot write in ", folder_.string()));
  }

  absl::StatusOr<std::string> Get(absl::string_view key,
                                  absl::Duration timeout) override {
    const std::filesystem::path path = PathOf(key);
    internal::Poller poller(internal::Poller::Spin::kNever);
    do {
      if (std::ifstream file(path, std::ios::binary); file) {
        return std::string(std::istreambuf_iterator<char>(file), {});
      }
      if (errno != ENOENT) {
        return absl::ErrnoToStatus(
            errno, absl::StrCat("cannot read in ", folder_.string()));
      }
    } while (poller.Pause(timeout));
    return absl::DeadlineExceededError(
        absl::StrCat("the key \"", absl::CHexEscape(key),
                     "\" was not set within ", absl::FormatDuration(timeout)));
  }

 private:
  std::filesystem::path PathOf(absl::string_view key) const {
    return folder_ / ("key_" + absl::WebSafeBase64Escape(key));
  }

  const std::filesystem::path folder_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> CreateFileStore(
    const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) {
    return absl::ErrnoToStatus(error.value(),
                               absl::StrCat("cannot make ", folder.string()));
  }
  return std::make_unique<FileStore>(folder);
}

}  // namespace pardev
