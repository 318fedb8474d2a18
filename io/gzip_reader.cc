#include "io/gzip_reader.h"

#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <system_error>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "device_thread/descriptor.h"
#include "io/input_file.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/io/file_system.h"

namespace pardev::internal {
namespace {

constexpr size_t kPipeBuffer = size_t{64} << 10;
// Enough for a parallel fetch.
constexpr size_t kFileBuffer = size_t{64} << 20;
constexpr size_t kMostAtOnce = size_t{1} << 30;  // zlib counts in 32 bits.
constexpr int kGzipWindow = 16 + MAX_WBITS;

}  // namespace

GzipReader::~GzipReader() { inflateEnd(&stream_); }

absl::StatusOr<std::unique_ptr<GzipReader>> GzipReader::Open(
    const std::string& url, const IoOptions& io) {
  std::unique_ptr<GzipReader> reader(new GzipReader());
  if (std::error_code absent; std::filesystem::is_other(url, absent)) {
    const auto pipe = std::make_shared<Descriptor>(
        TEMP_FAILURE_RETRY(open(url.c_str(), O_RDONLY | O_CLOEXEC)));
    if (!pipe->is_open()) return absl::ErrnoToStatus(errno, "cannot open");
    reader->capacity_ = kPipeBuffer;
    reader->source_ =
        [pipe](uint64_t /*offset*/,
               absl::Span<std::byte> bytes) -> absl::StatusOr<size_t> {
      const ssize_t got = TEMP_FAILURE_RETRY(
          read(pipe->descriptor(), bytes.data(), bytes.size()));
      if (got < 0) return absl::ErrnoToStatus(errno, "cannot read");
      return got;
    };
  } else {
    const auto file = std::make_shared<InputFile>();
    PARDEV_ASSIGN_OR_RETURN(*file, InputFile::Open(url, io));
    reader->size_ = file->size();
    reader->capacity_ = std::min(kFileBuffer, file->size() + 2);
    reader->source_ =
        [file, io](uint64_t offset,
                   absl::Span<std::byte> bytes) -> absl::StatusOr<size_t> {
      bytes = bytes.subspan(0, file->size() - offset);
      PARDEV_RETURN_IF_ERROR(file->Read({{offset, bytes}}, io));
      return bytes.size();
    };
  }
  reader->input_ = std::make_unique_for_overwrite<Bytef[]>(reader->capacity_);
  reader->Rewind();
  if (inflateInit2(&reader->stream_, kGzipWindow) != Z_OK) {
    return absl::ResourceExhaustedError("out of memory");
  }
  return reader;
}

absl::Status GzipReader::Buffer(size_t count) {
  while (stream_.avail_in < count) {
    if (held_ == capacity_) {
      std::copy_n(stream_.next_in, stream_.avail_in, input_.get());
      stream_.next_in = input_.get();
      held_ = stream_.avail_in;
    }
    PARDEV_ASSIGN_OR_RETURN(
        const size_t got,
        source_(fetched_, {reinterpret_cast<std::byte*>(&input_[held_]),
                           capacity_ - held_}));
    if (got == 0) break;
    fetched_ += got;
    held_ += got;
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

void GzipReader::Rewind() {
  if (held_ != fetched_) fetched_ = held_ = 0;
  stream_.next_in = input_.get();
  stream_.avail_in = held_;
  state_ = State::kAtStart;
}

}  // namespace pardev::internal
