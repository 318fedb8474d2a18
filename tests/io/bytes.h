#ifndef PARDEV_TESTS_IO_BYTES_H_
#define PARDEV_TESTS_IO_BYTES_H_

#include <cstddef>
#include <cstdint>
#include <random>
#include <string>

#include "absl/types/span.h"

namespace pardev::testing {

inline absl::Span<std::byte> Writable(std::string& text) {
  return {reinterpret_cast<std::byte*>(text.data()), text.size()};
}

// It repeats after a prime number of bytes, which is quick to make, and still
// shows a part that is out of place.
inline std::string RandomText(size_t size, uint64_t seed) {
  std::mt19937 random(seed);
  std::string text(4099, '\0');
  for (char& c : text) c = static_cast<char>(random());
  while (text.size() < size) text += text;
  text.resize(size);
  return text;
}

}  // namespace pardev::testing

#endif  // PARDEV_TESTS_IO_BYTES_H_
