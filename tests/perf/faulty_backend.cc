// The linker puts this in the place of the shared-memory back end. It moves
// data as that one does, then spoils rank 1's float32 output as FAULT says:
// "bit" flips a bit, "in_place" does so only in place, and "stale" leaves the
// first element as it was.

#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "collectives/backend.h"
#include "collectives/call.h"
#include "pardev/collectives/dtype.h"

namespace pardev::internal {

std::unique_ptr<Backend> CreateRealBackend(int size) asm(
    "__real__ZN6pardev8internal25CreateSharedMemoryBackendEi");
std::unique_ptr<Backend> CreateFaultyBackend(int size) asm(
    "__wrap__ZN6pardev8internal25CreateSharedMemoryBackendEi");

namespace {

class FaultyBackend final : public Backend, public LocalTransfers {
 public:
  explicit FaultyBackend(int size) : real_(CreateRealBackend(size)) {}

  absl::string_view name() const override { return "faulty"; }

  absl::Status Prepare(const Call& call, std::byte* payload) override {
    Remember(call);
    return real_->Prepare(call, payload);
  }

  absl::Status Move(const Call& call, CallContext& context) override {
    absl::Status status = real_->Move(call, context);
    if (context.rank() == 1) Spoil(call);
    return status;
  }

  bool moves_every_kind() const override { return real_->moves_every_kind(); }

  LocalTransfers* local_transfers() override { return this; }

  absl::Status Receive(const Call& send, const Call& receive) override {
    Remember(receive);
    absl::Status status = real_->local_transfers()->Receive(send, receive);
    if (send.peer == 1) Spoil(receive);
    return status;
  }

 private:
  static bool IsTarget(const Call& call) {
    return call.dtype == DType::kFloat32 && call.output != nullptr;
  }

  void Remember(const Call& call) {
    if (IsTarget(call)) std::memcpy(&before_, call.output, sizeof(before_));
  }

  void Spoil(const Call& call) const {
    if (!IsTarget(call)) return;
    if (fault_ == "stale") {
      std::memcpy(call.output, &before_, sizeof(before_));
    } else if (fault_ == "bit" || call.input == call.output) {
      *call.output ^= std::byte{1};
    }
  }

  std::unique_ptr<Backend> real_;
  std::string fault_ = std::getenv("FAULT");
  float before_ = 0;
};

}  // namespace

std::unique_ptr<Backend> CreateFaultyBackend(int size) {
  return std::make_unique<FaultyBackend>(size);
}

}  // namespace pardev::internal
