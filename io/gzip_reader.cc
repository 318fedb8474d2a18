#include "io/gzip_reader.h"

#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <filesystem>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "io/file.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal {
namespace {

constexpr size_t kInputBytes = size_t{64} << 10;
constexpr size_t kMostAtOnce = size_t{1} << 30;  // zlib counts in 32 bits.
constexpr int kGzipWindow = 16 + MAX_WBITS;

}  // namespace

GzipReader::GzipReader(File file)
    : file_(std::move(file)), input_(kInputBytes) {}

GzipReader::~GzipReader() { inflateEnd(&stream_); }

absl::StatusOr<std::unique_ptr<GzipReader>> GzipReader::Open(
    const std::filesystem::path& path) {
  File file(TEMP_FAILURE_RETRY(open(path.c_str(), O_RDONLY | O_CLOEXEC)));
  if (!file.is_open()) return absl::ErrnoToStatus(errno, "cannot open");
  std::unique_ptr<GzipReader> reader(new GzipReader(std::move(file)));
  if (inflateInit2(&reader->stream_, kGzipWindow) != Z_OK) {
    return absl::ResourceExhaustedError("out of memory");
  }
  return reader;
}

absl::Status GzipReader::Buffer(size_t count) {
  while (stream_.avail_in < count) {
    std::copy_n(stream_.next_in, stream_.avail_in, input_.data());
    stream_.next_in = input_.data();
    const ssize_t got =
        TEMP_FAILURE_RETRY(read(file_.descriptor(), &input_[stream_.avail_in],
                                input_.size() - stream_.avail_in));
    if (got < 0) return absl::ErrnoToStatus(errno, "cannot read");
    if (got == 0) break;
    stream_.avail_in += got;
  }
  return absl::OkStatus();
}

// As gzip does, this ignores whatever follows the last member.
absl::Status GzipReader::BeginMember() {
  PARDEV_RETURN_IF_ERROR(Buffer(2));
  if (stream_.avail_in >= 2 && stream_.next_in[0] == 0x1F &&
      stream_.next_in[1] == 0x8B) {
    inflateReset(&stream_);
    is_packed_ = true;
    state_ = State::kInMember;
  } else {
    state_ = state_ == State::kAtStart ? State::kPlain : State::kEnded;
  }
  return absl::OkStatus();
}

absl::Status GzipReader::Advance() {
  if (state_ == State::kAtStart || state_ == State::kAfterMember)
    return BeginMember();
  PARDEV_RETURN_IF_ERROR(Buffer(1));
  if (state_ == State::kPlain) {
    const uInt count = std::min(stream_.avail_in, stream_.avail_out);
    stream_.next_out = std::copy_n(stream_.next_in, count, stream_.next_out);
    stream_.next_in += count;
    stream_.avail_in -= count;
    if (count == 0) state_ = State::kEnded;
    return absl::OkStatus();
  }
  switch (inflate(&stream_, Z_NO_FLUSH)) {
    case Z_STREAM_END:
      state_ = State::kAfterMember;
      [[fallthrough]];
    case Z_OK:
      return absl::OkStatus();
    case Z_MEM_ERROR:
      return absl::ResourceExhaustedError("out of memory");
    case Z_BUF_ERROR:
      return absl::DataLossError("truncated: the gzip stream ends early");
    default:
      return absl::DataLossError("corrupt: the gzip stream is damaged");
  }
}

absl::StatusOr<size_t> GzipReader::Read(absl::Span<std::byte> bytes) {
  auto* const begin = reinterpret_cast<Bytef*>(bytes.data());
  size_t total = 0;
  while (total < bytes.size() && state_ != State::kEnded) {
    stream_.next_out = begin + total;
    stream_.avail_out = std::min(bytes.size() - total, kMostAtOnce);
    PARDEV_RETURN_IF_ERROR(Advance());
    total = stream_.next_out - begin;
  }
  return total;
}

absl::Status GzipReader::Rewind() {
  if (lseek(file_.descriptor(), 0, SEEK_SET) != 0) {
    return absl::ErrnoToStatus(errno, "cannot seek");
  }
  stream_.avail_in = 0;
  state_ = State::kAtStart;
  return absl::OkStatus();
}

}  // namespace pardev::internal
