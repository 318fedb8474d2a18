#ifndef PARDEV_IO_BUFFERS_H_
#define PARDEV_IO_BUFFERS_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace pardev::internal {

inline absl::Span<const std::byte> AsBytes(absl::string_view text) {
  return {reinterpret_cast<const std::byte*>(text.data()), text.size()};
}

template <typename Buffers>
uint64_t TotalSize(const Buffers& buffers) {
  uint64_t total = 0;
  for (const auto& buffer : buffers) total += buffer.size();
  return total;
}

// Walks through pieces of memory as if they were one. It owns nothing.
template <typename Byte>
class BufferCursor {
 public:
  using Piece = absl::Span<Byte>;

  explicit BufferCursor(absl::Span<const Piece> buffers) : rest_(buffers) {}

  // The next piece of at most `limit` bytes. Empty only at the end, or for 0.
  Piece Next(uint64_t limit) {
    while (piece_.empty() && !rest_.empty()) {
      piece_ = rest_.front();
      rest_.remove_prefix(1);
    }
    const Piece next = piece_.subspan(0, limit);
    piece_.remove_prefix(next.size());
    return next;
  }

  // The next `count` bytes, or all that are left.
  std::vector<Piece> Take(uint64_t count) {
    std::vector<Piece> pieces;
    for (Piece next; !(next = Next(count)).empty(); count -= next.size()) {
      pieces.push_back(next);
    }
    return pieces;
  }

  // Copies `bytes` in, and returns whether all found room.
  bool Fill(absl::Span<const std::byte> bytes) {
    for (const Piece next : Take(bytes.size())) {
      std::copy_n(bytes.data(), next.size(), next.data());
      bytes.remove_prefix(next.size());
    }
    return bytes.empty();
  }

 private:
  Piece piece_;
  absl::Span<const Piece> rest_;
};

}  // namespace pardev::internal

#endif  // PARDEV_IO_BUFFERS_H_
