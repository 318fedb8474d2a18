#include "collectives/local_processes/piece_pool.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <utility>

#include "absl/status/statusor.h"

namespace pardev::internal::local {

using distributed::MessageType;

class PiecePool::Sender final : public distributed::Mover {
 public:
  Sender(PiecePool& pool, const Call& call, int process, int channel)
      : pool_(pool), call_(call), process_(process), channel_(channel) {}

  ~Sender() override {
    for (Buffer& buffer : pool_.buffers_) {
      if (buffer.sender == this) buffer.sender = nullptr;
    }
  }

  bool finished() const override {
    return sent_ == call_.bytes && untaken_ == 0;
  }

  absl::StatusOr<bool> Advance() override {
    for (int i = 0; i < Segment::kBuffers && sent_ < call_.bytes &&
                    untaken_ < kMostUntaken;
         ++i) {
      if (pool_.buffers_[i].process >= 0) continue;
      distributed::Transport& transport = pool_.transport_;
      const size_t bytes = std::min(call_.bytes - sent_, Segment::kBufferBytes);
      std::memcpy(pool_.segment_.buffer(transport.index(), i),
                  call_.input + sent_, bytes);
      transport.Send(
          process_,
          transport.Compose(
              {.number = channel_, .value = i, .type = MessageType::kPiece}));
      pool_.buffers_[i] = {process_, this};
      sent_ += bytes;
      ++untaken_;
      moved_ = true;
    }
    return std::exchange(moved_, false);
  }

  void OnPieceTaken() {
    --untaken_;
    moved_ = true;
  }

 private:
  // Leaves buffers for other transfers, if this one's receiver is slow.
  static constexpr int kMostUntaken = Segment::kBuffers / 2;

  PiecePool& pool_;
  const Call& call_;
  const int process_;
  const uint64_t channel_;
  size_t sent_ = 0;
  int untaken_ = 0;
  bool moved_ = false;
};

class PiecePool::Receiver final : public distributed::Mover {
 public:
  Receiver(PiecePool& pool, const Call& call, int process, int channel)
      : pool_(pool), call_(call), process_(process), channel_(channel) {
    pool.receivers_[channel] = this;
  }

  ~Receiver() override { pool_.receivers_.erase(channel_); }

  bool finished() const override {
    return received_ == call_.bytes &&
           pool_.transport_.HasSent(MessageType::kPieceTaken);
  }

  absl::StatusOr<bool> Advance() override {
    return std::exchange(moved_, false);
  }

  // False if no such piece is due.
  bool Take(int process, std::byte* piece) {
    if (process != process_ || received_ == call_.bytes) return false;
    const size_t bytes =
        std::min(call_.bytes - received_, Segment::kBufferBytes);
    std::memcpy(call_.output + received_, piece, bytes);
    ReleaseLines(piece, bytes);
    received_ += bytes;
    moved_ = true;
    return true;
  }

 private:
  PiecePool& pool_;
  const Call& call_;
  const int process_;
  const uint64_t channel_;
  size_t received_ = 0;
  bool moved_ = false;
};

std::unique_ptr<distributed::Mover> PiecePool::CreateMover(const Call& call,
                                                           int process,
                                                           int channel) {
  if (call.kind == CallKind::kSend)
    return std::make_unique<Sender>(*this, call, process, channel);
  return std::make_unique<Receiver>(*this, call, process, channel);
}

bool PiecePool::Accept(const distributed::Message::Header& header) {
  if (header.value < 0 || header.value >= Segment::kBuffers) return false;
  if (header.type == MessageType::kPieceTaken) {
    const Buffer buffer = std::exchange(buffers_[header.value], {});
    if (buffer.process != header.source) return false;
    if (buffer.sender != nullptr) buffer.sender->OnPieceTaken();
    return true;
  }
  const auto found = receivers_.find(header.number);
  if (found != receivers_.end() &&
      !found->second->Take(header.source,
                           segment_.buffer(header.source, header.value))) {
    return false;
  }
  transport_.Send(header.source,
                  transport_.Compose({.value = header.value,
                                      .type = MessageType::kPieceTaken}));
  return true;
}

}  // namespace pardev::internal::local
