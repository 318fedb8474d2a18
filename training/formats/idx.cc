#include "pardev/training/idx.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "io/gzip_reader.h"
#include "io/input_file.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/io/file_system.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/tensor.h"
#include "training/formats/tensor_bytes.h"

namespace pardev {
namespace {

using internal::GzipReader;
using Bytes = std::vector<std::byte>;
using Piece = absl::Span<const std::byte>;

constexpr size_t kWordSize = 4;
constexpr size_t kPieceSize = size_t{128} << 10;

// Passes the rest of the stream to `use` in pieces, and counts its bytes. Stops
// once there are more than `limit`; reaching the end checks the CRC.
absl::StatusOr<size_t> Scan(GzipReader& stream, size_t limit,
                            absl::FunctionRef<void(Piece)> use) {
  Bytes buffer(std::min(kPieceSize, limit + 1));
  size_t total = 0;
  while (total <= limit) {
    PARDEV_ASSIGN_OR_RETURN(const size_t got,
                            stream.Read(absl::MakeSpan(buffer)));
    use({buffer.data(), got});
    total += got;
    if (got < buffer.size()) break;
  }
  return total;
}

absl::StatusOr<uint32_t> ReadHeaderWord(GzipReader& stream) {
  std::byte bytes[kWordSize];
  PARDEV_ASSIGN_OR_RETURN(const size_t got, stream.Read(absl::MakeSpan(bytes)));
  if (got < kWordSize) {
    return absl::DataLossError("truncated: the file ends within its header");
  }
  uint32_t word = 0;
  for (const std::byte byte : bytes) {
    word = (word << 8) | std::to_integer<uint32_t>(byte);
  }
  return word;
}

// The magic number is two zero bytes, the element type and the rank.
absl::StatusOr<DType> ElementType(uint32_t magic) {
  switch (magic >> 8) {
    case 0x08:
      return DType::kUint8;
    case 0x09:
      return DType::kInt8;
    case 0x0B:
      return DType::kInt16;
    case 0x0C:
      return DType::kInt32;
    case 0x0D:
      return DType::kFloat32;
    case 0x0E:
      return DType::kFloat64;
    default:
      return absl::InvalidArgumentError(
          absl::StrCat("not an IDX file: its magic number is 0x",
                       absl::Hex(magic, absl::kZeroPad8)));
  }
}

struct Header {
  TensorSpec spec;
  size_t data_offset = 0;
  size_t data_size = 0;

  // DATA_LOSS unless `held` is the number of bytes that it claims.
  absl::Status Check(size_t held) const {
    if (held == data_size) return absl::OkStatus();
    const bool truncated = held < data_size;
    return absl::DataLossError(absl::StrCat(
        truncated ? "truncated" : "corrupt", ": the header says ",
        spec.ToString(), ", which is ", data_size, " bytes, but ",
        truncated ? absl::StrCat("only ", held) : "more", " follow it"));
  }
};

absl::StatusOr<Header> ReadHeader(GzipReader& stream) {
  PARDEV_ASSIGN_OR_RETURN(const uint32_t magic, ReadHeaderWord(stream));
  TensorSpec spec;
  PARDEV_ASSIGN_OR_RETURN(spec.dtype, ElementType(magic));
  spec.shape.resize(magic & 0xFF);
  for (int64_t& dimension : spec.shape) {
    PARDEV_ASSIGN_OR_RETURN(dimension, ReadHeaderWord(stream));
  }
  const absl::StatusOr<size_t> size = spec.ByteSize();
  if (!size.ok()) {
    return absl::DataLossError(
        absl::StrCat("corrupt header: ", size.status().message()));
  }
  return Header{.spec = spec,
                .data_offset = kWordSize * (1 + spec.shape.size()),
                .data_size = *size};
}

void FromBigEndian(absl::Span<std::byte> bytes, size_t element_size) {
  if (std::endian::native == std::endian::big || element_size == 1) return;
  for (size_t offset = 0; offset < bytes.size(); offset += element_size) {
    std::reverse(bytes.data() + offset, bytes.data() + offset + element_size);
  }
}

// A pipe can be read only once, so its buffer grows as the bytes arrive.
absl::StatusOr<Tensor> ReadPipe(GzipReader& stream, const Header& header,
                                Device& device) {
  Bytes bytes;
  const auto keep = [&](Piece piece) {
    bytes.insert(bytes.end(), piece.begin(), piece.end());
  };
  PARDEV_ASSIGN_OR_RETURN(const size_t held,
                          Scan(stream, header.data_size, keep));
  PARDEV_RETURN_IF_ERROR(header.Check(held));
  FromBigEndian(absl::MakeSpan(bytes), ElementSize(header.spec.dtype));
  return device.CopyFromHost(header.spec, bytes);
}

// Checks the header's claim without moving the stream. A gzip trailer has a
// size too, but of one member and modulo 2^32, and it is only another claim.
absl::Status CheckClaim(GzipReader& stream, const Header& header,
                        size_t file_size) {
  if (!stream.is_packed()) {
    return header.Check(file_size - std::min(file_size, header.data_offset));
  }
  PARDEV_ASSIGN_OR_RETURN(const size_t held,
                          Scan(stream, header.data_size, [](Piece) {}));
  PARDEV_RETURN_IF_ERROR(header.Check(held));
  stream.Rewind();
  return ReadHeader(stream).status();
}

absl::StatusOr<Tensor> ReadTensor(const std::filesystem::path& file,
                                  Device& device, const IoOptions& io) {
  PARDEV_ASSIGN_OR_RETURN(const std::unique_ptr<GzipReader> stream,
                          GzipReader::Open(file, io));
  PARDEV_ASSIGN_OR_RETURN(const Header header, ReadHeader(*stream));

  if (!stream->size()) return ReadPipe(*stream, header, device);
  PARDEV_RETURN_IF_ERROR(CheckClaim(*stream, header, *stream->size()));
  return internal::TensorFromBytes(
      device, header.spec, [&](absl::Span<std::byte> bytes) -> absl::Status {
        PARDEV_ASSIGN_OR_RETURN(const size_t got,
                                stream->Read(bytes));
        PARDEV_RETURN_IF_ERROR(header.Check(got));
        FromBigEndian(bytes, ElementSize(header.spec.dtype));
        return absl::OkStatus();
      });
}

}  // namespace

absl::StatusOr<Tensor> ReadIdx(const std::filesystem::path& file,
                               Device& device) {
  return ReadIdx(file, device, {});
}

absl::StatusOr<Tensor> ReadIdx(const std::filesystem::path& file,
                               Device& device, const IoOptions& io) {
  return internal::NamingFile(file,
                              [&] { return ReadTensor(file, device, io); });
}

}  // namespace pardev
