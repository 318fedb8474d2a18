// Reads each input as it is, and again inside a sound gzip stream, since few
// mutations of one would pass its CRC.

#include <zlib.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/idx.h"
#include "tests/fuzz/harness.h"

namespace pardev::testing {
namespace {

std::string Gzip(std::string bytes) {
  constexpr int kSmallGzipWindow = 16 + 9;
  z_stream stream = {};
  deflateInit2(&stream, Z_BEST_SPEED, Z_DEFLATED, kSmallGzipWindow, 1,
               Z_DEFAULT_STRATEGY);
  std::string packed((2 * bytes.size()) + 64, '\0');
  stream.next_in = reinterpret_cast<Bytef*>(bytes.data());
  stream.avail_in = bytes.size();
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = packed.size();
  Require(deflate(&stream, Z_FINISH) == Z_STREAM_END, "the input is packed");
  packed.resize(stream.total_out);
  deflateEnd(&stream);
  return packed;
}

absl::StatusOr<Tensor> Read(const std::string& bytes) {
  const auto device = std::make_shared<CountingDevice>();
  absl::StatusOr<Tensor> tensor = ReadIdx(FileWith(bytes), *device);
  if (!tensor.ok()) RequireCleanRefusal(tensor.status(), *device);
  return tensor;
}

void Check(const std::string& input) {
  const absl::StatusOr<Tensor> plain = Read(input);
  if (input.starts_with("\x1F\x8B")) return;
  const absl::StatusOr<Tensor> packed = Read(Gzip(input));
  Require(plain.status() == packed.status(), "gzip changes no error");
  if (!plain.ok()) return;
  Require(*(*plain)->spec() == *(*packed)->spec() &&
              BytesOf(*plain) == BytesOf(*packed),
          "gzip changes no value");
  Require((4 * (1 + (*plain)->shape()->size())) + BytesOf(*plain).size() ==
              input.size(),
          "the header and the tensor are the whole file");
}

}  // namespace
}  // namespace pardev::testing

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  pardev::testing::Check({reinterpret_cast<const char*>(data), size});
  return 0;
}
