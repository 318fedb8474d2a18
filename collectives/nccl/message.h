// What ranks in different processes tell each other before and after a call.

#ifndef PARDEV_COLLECTIVES_NCCL_MESSAGE_H_
#define PARDEV_COLLECTIVES_NCCL_MESSAGE_H_

#include <cstdint>
#include <optional>
#include <type_traits>

#include "absl/status/status.h"
#include "collectives/call.h"
#include "collectives/nccl/nccl_factory.h"
#include "pardev/collectives/tensor_spec.h"

namespace pardev::internal::nccl {

// Plain bytes of one size, so that any two messages make a valid exchange.
class Message {
 public:
  // A collective is `first`. In a transfer, `first` is the send to the
  // addressee and `second` the receive from it. Either may be null.
  static Message Announcing(const Signature* first, const Signature* second,
                            NcclArithmetic arithmetic);

  // The sender makes no more calls, because of `cause`, whose text may be cut.
  static Message LeaveMessage(const absl::Status& cause);

  // An aborted peer may deliver anything, an old message too. So each carries
  // the number of its exchange, and a checksum.
  void Seal(uint64_t number);
  bool IsSealed(uint64_t number) const;

  // The shape points into this message.
  std::optional<Signature> first() const { return calls_[0].Read(); }
  std::optional<Signature> second() const { return calls_[1].Read(); }
  NcclArithmetic arithmetic() const {
    return static_cast<NcclArithmetic>(arithmetic_);
  }

  // OK unless it is a leave message.
  absl::Status cause() const;

 private:
  struct EncodedCall {
    void Write(const Signature& signature);
    std::optional<Signature> Read() const;

    uint8_t present;
    CallKind kind;
    DType dtype;
    Reduction reduction;
    int16_t peer;
    int16_t dimensions;
    int64_t first_row;
    int64_t total_rows;
    int64_t shape[kMaxRank];
  };

  uint64_t Checksum(uint64_t number) const;

  uint64_t checksum_ = 0;
  int32_t arithmetic_ = 0;
  int32_t code_ = 0;
  EncodedCall calls_[2] = {};
  char text_[448] = {};
};

static_assert(std::has_unique_object_representations_v<Message>);

}  // namespace pardev::internal::nccl

#endif  // PARDEV_COLLECTIVES_NCCL_MESSAGE_H_
