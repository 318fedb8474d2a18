#include "pardev/training/idx.h"

#include <zlib.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <system_error>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/errors.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {
namespace {

using Bytes = std::vector<std::byte>;

constexpr size_t kWordSize = 4;
constexpr size_t kReadSize = size_t{1} << 20;

absl::Status StreamStatus(gzFile stream) {
  const int system_error = errno;
  int code = Z_OK;
  gzerror(stream, &code);
  switch (code) {
    case Z_OK:
      return absl::OkStatus();
    case Z_ERRNO:
      return absl::ErrnoToStatus(system_error, "cannot read");
    case Z_MEM_ERROR:
      return absl::ResourceExhaustedError("out of memory");
    case Z_BUF_ERROR:
      return absl::DataLossError("truncated: the gzip stream ends early");
    default:
      return absl::DataLossError("corrupt: the gzip stream is damaged");
  }
}

// Reads `limit` bytes, or fewer if the stream ends. The buffer grows only as
// they arrive.
absl::StatusOr<Bytes> ReadUpTo(gzFile stream, size_t limit) {
  Bytes bytes;
  while (bytes.size() < limit) {
    const size_t offset = bytes.size();
    const size_t wanted = std::min(kReadSize, limit - offset);
    bytes.resize(offset + wanted);
    // Having seen the end of the file, zlib would stop without noticing that
    // the gzip trailer is cut off.
    gzclearerr(stream);
    const size_t got = gzfread(bytes.data() + offset, 1, wanted, stream);
    PARDEV_RETURN_IF_ERROR(StreamStatus(stream));
    bytes.resize(offset + got);
    if (got == 0) break;
  }
  return bytes;
}

absl::StatusOr<uint32_t> ReadHeaderWord(gzFile stream) {
  PARDEV_ASSIGN_OR_RETURN(const Bytes bytes, ReadUpTo(stream, kWordSize));
  if (bytes.size() < kWordSize) {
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

absl::StatusOr<TensorSpec> ReadHeader(gzFile stream) {
  PARDEV_ASSIGN_OR_RETURN(const uint32_t magic, ReadHeaderWord(stream));
  TensorSpec spec;
  PARDEV_ASSIGN_OR_RETURN(spec.dtype, ElementType(magic));
  spec.shape.resize(magic & 0xFF);
  for (int64_t& dimension : spec.shape) {
    PARDEV_ASSIGN_OR_RETURN(dimension, ReadHeaderWord(stream));
  }
  return spec;
}

void FromBigEndian(Bytes& bytes, size_t element_size) {
  if (std::endian::native == std::endian::big || element_size == 1) return;
  for (size_t offset = 0; offset < bytes.size(); offset += element_size) {
    std::reverse(bytes.data() + offset, bytes.data() + offset + element_size);
  }
}

absl::StatusOr<Tensor> ReadTensor(const std::filesystem::path& file,
                                  Device& device) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> stream(
      gzopen(file.c_str(), "rbe"), gzclose);
  if (stream == nullptr) return absl::ErrnoToStatus(errno, "cannot open");

  PARDEV_ASSIGN_OR_RETURN(const TensorSpec spec, ReadHeader(stream.get()));
  const absl::StatusOr<size_t> size = spec.ByteSize();
  if (!size.ok()) {
    return absl::DataLossError(
        absl::StrCat("corrupt header: ", size.status().message()));
  }
  // Asking for one byte more finds excess data, and makes zlib check the CRC.
  PARDEV_ASSIGN_OR_RETURN(Bytes bytes, ReadUpTo(stream.get(), *size + 1));
  if (bytes.size() != *size) {
    const bool truncated = bytes.size() < *size;
    return absl::DataLossError(
        absl::StrCat(truncated ? "truncated" : "corrupt", ": the header says ",
                     spec.ToString(), ", which is ", *size, " bytes, but ",
                     truncated ? absl::StrCat("only ", bytes.size()) : "more",
                     " follow it"));
  }
  FromBigEndian(bytes, ElementSize(spec.dtype));
  return device.CopyFromHost(spec, bytes);
}

}  // namespace

absl::StatusOr<Tensor> ReadIdx(const std::filesystem::path& file,
                               Device& device) {
  absl::StatusOr<Tensor> tensor =
      internal::CatchExceptions([&] { return ReadTensor(file, device); });
  if (!tensor.ok())
    return internal::WithContext(tensor.status(), file.string());
  return tensor;
}

absl::StatusOr<std::filesystem::path> FindIdx(
    const std::filesystem::path& folder, absl::string_view name) {
  std::error_code error;
  if (!std::filesystem::is_directory(folder, error)) {
    return absl::ErrnoToStatus(
        error ? error.value() : ENOTDIR,
        absl::StrCat("cannot look for ", name, " in ", folder.string()));
  }
  for (const std::string& spelling :
       {std::string(name), absl::StrReplaceAll(name, {{"-idx", ".idx"}})}) {
    for (const char* suffix : {"", ".gz"}) {
      std::filesystem::path file = folder / (spelling + suffix);
      // Some archives unpack to a folder of the file's name, beside the file.
      const std::filesystem::file_type type =
          std::filesystem::status(file, error).type();
      if (type != std::filesystem::file_type::not_found &&
          type != std::filesystem::file_type::directory) {
        return file;
      }
    }
  }
  return absl::NotFoundError(absl::StrCat((folder / std::string(name)).string(),
                                          " is missing, and so is its .gz"));
}

}  // namespace pardev
