// What processes tell each other beside the data of collectives.

#ifndef PARDEV_COLLECTIVES_DISTRIBUTED_MESSAGE_H_
#define PARDEV_COLLECTIVES_DISTRIBUTED_MESSAGE_H_

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/strings/string_view.h"
#include "collectives/call.h"
#include "pardev/collectives/tensor_spec.h"

namespace pardev::internal::distributed {

// Raise it with any change to a message, a record of membership.h, the order in
// which they are sent, or the layout of shared memory.
inline constexpr uint32_t kProtocolVersion = 3;

// The most data that may travel with a vote.
inline constexpr size_t kInlinePayloadBytes = 3072;

// The longest text in a vote. Others may have kInlinePayloadBytes.
inline constexpr size_t kNameBytes = 64;

enum class MessageType : uint8_t {
  kVote,        // The sender's ranks have all made call `number`.
  kNotice,      // The round has failed, and call `number` will not happen.
  kQuestion,    // Has the receiver got to call `number`?
  kAnswer,      // The text names the sender's ranks that have not.
  kOffer,       // A rank has begun a send or a receive, after `number` calls.
  kAcceptance,  // A receive has matched, and its data goes on channel `number`.
  kProbe,       // A rank waits for a transfer, perhaps in a cycle.
  // The rest never leave a transport.
  kGoodbye,     // The sender will send nothing more.
  kPiece,       // The sender's buffer `value` has data for channel `number`.
  kPieceTaken,  // That buffer is free again.
};

// Plain bytes, of which only the first size() are sent. It is small enough that
// a transport sends it without waiting for the receiver. The body has a
// signature, a text and an inline payload, each optional, and set in that
// order.
class Message {
 public:
  static constexpr size_t kMaxBodyBytes =
      ((1 + kMaxRank) * sizeof(int64_t)) + kNameBytes + kInlinePayloadBytes;

  struct Header {
    uint64_t round = 0;
    uint64_t number = 0;
    uint32_t nonce = 0;  // For the transport, which sets the next too.
    int32_t source = 0;  // A process.
    // A vote's generation, a notice's code, or a transfer's tag.
    int32_t value = 0;
    int32_t from = 0;  // About a transfer: the sender of this message,
    int32_t to = 0;    // and the rank at the other end.
    MessageType type = MessageType::kVote;
    // In a notice: some process may be out of reach.
    uint8_t peer_suspected = 0;
    uint8_t blocking = 0;  // In an offer: as in PendingTransfer.
  };

  // Empties the body.
  void Reset(const Header& new_header) {
    header = new_header;
    lengths_ = {};
  }

  void SetSignature(const Signature& signature);
  // Cuts `text` to `limit` bytes.
  void SetText(absl::string_view text, size_t limit = kInlinePayloadBytes);
  void SetInlinePayloadSize(size_t bytes) {
    lengths_.inline_payload_bytes = bytes;
  }

  size_t inline_payload_size() const { return lengths_.inline_payload_bytes; }

  bool has_signature() const { return lengths_.signature_words != 0; }
  // These refer to the message.
  Signature signature() const;
  absl::string_view text() const {
    return {reinterpret_cast<const char*>(words_ + lengths_.signature_words),
            lengths_.text_bytes};
  }
  std::byte* inline_payload() {
    return reinterpret_cast<std::byte*>(words_ + InlinePayloadWord());
  }

  const std::byte* inline_payload() const {
    return reinterpret_cast<const std::byte*>(words_ + InlinePayloadWord());
  }

  // The body as plain bytes, for a transport that packs the rest more tightly.
  struct Lengths {
    uint16_t signature_words = 0;
    uint16_t text_bytes = 0;
    uint32_t inline_payload_bytes = 0;
  };
  const Lengths& lengths() const { return lengths_; }
  size_t body_size() const {
    return (InlinePayloadWord() * sizeof(int64_t)) +
           lengths_.inline_payload_bytes;
  }
  const std::byte* body() const {
    return reinterpret_cast<const std::byte*>(words_);
  }
  std::byte* body() { return reinterpret_cast<std::byte*>(words_); }
  // For `lengths` and a header that cannot be trusted. False unless they make a
  // message on which all other calls are safe, whatever its body.
  bool SetLengths(const Lengths& lengths);

  // Whether the signatures and the texts are the very same.
  bool SaysTheSameAs(const Message& other) const {
    bool same = lengths_.signature_words == other.lengths_.signature_words &&
                lengths_.text_bytes == other.lengths_.text_bytes;
    for (size_t i = 0; same && i < InlinePayloadWord(); ++i)
      same = words_[i] == other.words_[i];
    return same;
  }

  size_t size() const { return sizeof(Message) - sizeof(words_) + body_size(); }

  Header header;

 private:
  size_t InlinePayloadWord() const {
    return lengths_.signature_words + ((lengths_.text_bytes + 7) / 8);
  }

  Lengths lengths_;
  int64_t words_[kMaxBodyBytes / sizeof(int64_t)];
};

using MessagePtr = std::unique_ptr<Message>;

}  // namespace pardev::internal::distributed

#endif  // PARDEV_COLLECTIVES_DISTRIBUTED_MESSAGE_H_
