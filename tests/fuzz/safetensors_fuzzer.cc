// Reads each input as it is, and again as "HEADER\nDATA" with the header's true
// length in front, so that a mutation of the JSON keeps the file in one piece.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/training/safetensors.h"
#include "tests/fuzz/harness.h"
#include "training/formats/safetensors_header.h"

namespace pardev::testing {
namespace {

absl::StatusOr<Safetensors> Read(const std::string& bytes) {
  const auto device = std::make_shared<CountingDevice>();
  absl::StatusOr<Safetensors> contents =
      ReadSafetensors(FileWith(bytes), *device);
  if (!contents.ok()) RequireCleanRefusal(contents.status(), *device);
  return contents;
}

void CheckRoundTrip(const Safetensors& contents) {
  std::map<std::string, TensorSpec> specs;
  for (const auto& [name, tensor] : contents.tensors) {
    specs[name] = *tensor->spec();
  }
  const auto header =
      internal::EncodeSafetensorsHeader(specs, contents.metadata);
  Require(header.ok(), "what was read can be written");
  std::string file = header->bytes;
  for (const std::string& name : header->order) {
    file += BytesOf(contents.tensors.at(name));
  }
  const absl::StatusOr<Safetensors> again = Read(file);
  Require(again.ok() && again->metadata == contents.metadata &&
              again->tensors.size() == specs.size(),
          "what was written can be read");
  for (const auto& [name, tensor] : again->tensors) {
    Require(*tensor->spec() == specs.at(name) &&
                BytesOf(tensor) == BytesOf(contents.tensors.at(name)),
            "a round trip changes no tensor");
  }
}

void Check(const std::string& input) {
  Read(input).IgnoreError();

  const uint64_t length = std::min(input.find('\n'), input.size());
  const std::string data = input.substr(std::min(length + 1, input.size()));
  const std::string file =
      std::string(reinterpret_cast<const char*>(&length), sizeof(length)) +
      input.substr(0, length) + data;
  const absl::StatusOr<Safetensors> contents = Read(file);
  if (contents.ok()) {
    size_t total = 0;
    for (const auto& [name, tensor] : contents->tensors) {
      total += BytesOf(tensor).size();
    }
    Require(total == data.size(), "the tensors are the whole data");
    CheckRoundTrip(*contents);
  }
  if (contents.ok() || absl::IsUnimplemented(contents.status())) {
    const auto device = std::make_shared<CountingDevice>();
    const auto one = ReadSafetensors(FileWith(file), *device, {"a"});
    if (!one.ok()) RequireCleanRefusal(one.status(), *device);
  }
}

}  // namespace
}  // namespace pardev::testing

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  pardev::testing::Check({reinterpret_cast<const char*>(data), size});
  return 0;
}
