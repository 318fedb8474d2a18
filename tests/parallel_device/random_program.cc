#include "tests/parallel_device/random_program.h"

#include <cstdint>
#include <deque>
#include <iterator>
#include <memory>
#include <optional>
#include <random>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "gtest/gtest.h"
#include "pardev/collectives/communicator.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::testing {
namespace {

using enum absl::StatusCode;

// One replica's groups and unfinished calls. All replicas take the same steps,
// each in its own group of that number.
class Interpreter {
 public:
  explicit Interpreter(Communicator& all) : groups_{&all} {}

  absl::Status Step(uint64_t seed, bool may_take_any_source) {
    std::mt19937_64 random(seed);
    constexpr int64_t kCounts[] = {0, 1, 7, 300, 500, 9000};
    const size_t index = random() % groups_.size();
    Communicator& peers = *groups_[index];
    const int rank = peers.rank();
    const int size = peers.size();
    const int64_t count = kCounts[random() % std::size(kCounts)];
    const auto salt = static_cast<int64_t>(random() % 1000);
    switch (random() % 6) {
      case 0: {
        PARDEV_ASSIGN_OR_RETURN(
            owned_.emplace_back(),
            peers.Split(salt % 2 == 0 ? rank % 2 : rank / 3, salt % 3 == 0 ? -rank : 0));
        groups_.push_back(owned_.back().get());
        return absl::OkStatus();
      }
      case 1:
        return Sum(peers, count, salt);
      case 2:
        calls_.emplace_back().request = peers.Start(
            [=](Communicator& same) { return Sum(same, count, salt); });
        return absl::OkStatus();
      case 3:
        return WaitForAllBut(salt % 3);
      default:
        break;
    }
    const TensorSpec spec = {DType::kInt64, {count}};
    const int distance = static_cast<int>(salt % size);
    const int from = (rank + size - distance) % size;
    const int tag = ++last_tag_;
    Call& send =
        calls_.emplace_back(std::vector(count, salt + rank), salt + rank);
    Call& receive =
        calls_.emplace_back(std::vector<int64_t>(count, -1), salt + from, from);
    send.request =
        peers.StartSend(send.data.data(), spec, (rank + distance) % size, tag);
    receive.request = peers.StartReceive(
        receive.data.data(), spec,
        may_take_any_source && salt % 2 == 0 ? kAnySource : from, tag);
    if (salt % 5 == 0) receive.request->WaitFor(absl::ZeroDuration());
    return absl::OkStatus();
  }

  absl::Status WaitForAllBut(size_t count) {
    for (; calls_.size() > count; calls_.pop_front()) {
      const Call& call = calls_.front();
      PARDEV_RETURN_IF_ERROR(call.request->Wait());
      EXPECT_TRUE(call.data == std::vector(call.data.size(), call.expected));
      if (call.source) {
        EXPECT_EQ(call.request->source(), *call.source);
      }
    }
    return absl::OkStatus();
  }

  static absl::Status Sum(Communicator& peers, int64_t count, int64_t salt) {
    const int64_t size = peers.size();
    std::vector data(count, salt + peers.rank());
    PARDEV_RETURN_IF_ERROR(
        peers.AllReduce(data.data(), data.data(), {DType::kInt64, {count}}));
    EXPECT_TRUE(data ==
                std::vector(count, (salt * size) + (size * (size - 1) / 2)));
    return absl::OkStatus();
  }

  Communicator& newest_group() { return *groups_.back(); }

 private:
  struct Call {
    std::vector<int64_t> data;
    int64_t expected = 0;
    std::optional<int> source;
    std::optional<Request> request;
  };

  std::vector<std::unique_ptr<Communicator>> owned_;
  std::vector<Communicator*> groups_;
  std::deque<Call> calls_;
  int last_tag_ = 0;
};

}  // namespace

absl::StatusCode RandomProgram::outcome() const {
  constexpr absl::StatusCode kOutcomes[] = {
      kOk, kOk, kDataLoss, kCancelled, kInvalidArgument, kFailedPrecondition};
  return kOutcomes[seed_ % std::size(kOutcomes)];
}

absl::Status RandomProgram::operator()(Replica& replica) const {
  std::mt19937_64 random(seed_);
  PARDEV_ASSIGN_OR_RETURN(Communicator* all, replica.communicator());
  if (all->uses_gpu_memory()) {
    PARDEV_ASSIGN_OR_RETURN(Replica* const on_host, replica.Split(0));
    all = *on_host->communicator();
  }
  Interpreter interpreter(*all);
  const bool is_culprit =
      static_cast<int>(random() % all->size()) == all->rank();
  const uint64_t steps = 1 + (random() % 24);
  const uint64_t faulty_step = random() % steps;
  for (uint64_t i = 0; i < steps; ++i) {
    switch (is_culprit && i == faulty_step ? outcome() : kOk) {
      case kDataLoss:
        replica.Fail(absl::DataLossError("drawn"));
        break;
      case kCancelled:
        interpreter.newest_group().Abort();
        break;
      case kFailedPrecondition:
        return interpreter.WaitForAllBut(0);
      default:
        break;
    }
    // Only a timeout ends a wait for any source, if the sender has returned.
    PARDEV_RETURN_IF_ERROR(
        interpreter.Step(random(), outcome() != kFailedPrecondition));
  }
  // A mismatch meets whatever is still under way.
  PARDEV_RETURN_IF_ERROR(Interpreter::Sum(
      *all, is_culprit && outcome() == kInvalidArgument ? 2 : 1, 0));
  return interpreter.WaitForAllBut(0);
}

}  // namespace pardev::testing
