// Training through changes of generation, with threads for processes and the
// test for their launcher.

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "collectives/distributed/roster.h"
#include "collectives/distributed/roster_member.h"
#include "device_thread/poller.h"
#include "gtest/gtest.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/training/fused_optimizer.h"
#include "pardev/training/share_state.h"
#include "tests/distributed/fixture.h"
#include "tests/support/status_matchers.h"

namespace pardev::internal::distributed {
namespace {

constexpr int64_t kSteps = 60;
// So few messages per peer reach no further than step 10 of a generation.
constexpr int kLongestLife = 60;
constexpr uint32_t kFatalGenerations = 5;

std::unique_ptr<Roster> RosterOf(int size) {
  auto roster = std::make_unique<Roster>();
  roster->size = size;
  for (int rank = 0; rank < size; ++rank)
    roster->entries[rank].incarnation = rank + 1;
  return roster;
}

// One generation's part of a user's loop. Returns the weights.
absl::StatusOr<std::vector<float>> Train(const ProcessGroup& processes,
                                         KeptState& kept) {
  const auto cpu = Context::Create().value()->FindDevice("cpu:0").value();
  PARDEV_ASSIGN_OR_RETURN(
      const auto device,
      ParallelDevice::Create(
          std::vector(1 + (processes.index() % 2), cpu),
          {.timeout = absl::Seconds(60), .processes = processes}));
  PARDEV_ASSIGN_OR_RETURN(Tensor weights,
                          MakeTensor<float>(*device, {1, 2, 3}));
  PARDEV_ASSIGN_OR_RETURN(weights, ops::MakeVariable(*device, weights));
  PARDEV_ASSIGN_OR_RETURN(
      const auto adam, FusedOptimizer::Create(*device, {weights},
                                              {.kind = OptimizerKind::kAdam}));
  PARDEV_RETURN_IF_ERROR(
      ShareState(*device, {{{"w", weights}}, adam.get()}, kept));
  const int64_t first = kept.progress.step;
  EXPECT_EQ(kept.progress.notes["a\nb"], first == 0 ? "" : "c\\\n");
  std::vector<float> result;
  PARDEV_RETURN_IF_ERROR(device->Run([&](Replica& replica) -> absl::Status {
    for (int64_t step = first; step < kSteps; ++step) {
      const auto x = static_cast<float>((step * step) % (7 + replica.rank()));
      PARDEV_ASSIGN_OR_RETURN(Tensor gradient,
                              MakeTensor<float>(replica.device(), {x, -x, 1}));
      PARDEV_ASSIGN_OR_RETURN(gradient, replica.AllReduce(gradient));
      PARDEV_RETURN_IF_ERROR(adam->Apply(replica, {gradient}));
      if (replica.local_rank() == 0)
        kept.progress = {step + 1, {}, {{"a\nb", "c\\\n"}}};
    }
    PARDEV_ASSIGN_OR_RETURN(const Tensor value,
                            ops::ReadVariable(replica, weights));
    if (replica.local_rank() == 0) result = ToVector<float>(value).value();
    return absl::OkStatus();
  }));
  return result;
}

class ReplacingJob {
 public:
  // Without a seed, nobody dies.
  ReplacingJob(int size, std::optional<uint64_t> seed)
      : seed_(seed),
        roster_(RosterOf(size)),
        incarnations_(size),
        results_(size) {}

  uint32_t generation() const { return roster_->generation; }

  // Each rank's weights.
  std::vector<std::vector<float>> Run() {
    std::unique_lock lock(mutex_);
    for (int rank = 0; rank < roster_->size; ++rank) Start(rank + 1, false);
    if (seed_) Start(++incarnations_, true);
    spare_ = incarnations_;
    while (!threads_.empty()) {
      std::thread thread = std::move(threads_.front());
      threads_.pop_front();
      lock.unlock();
      thread.join();
      lock.lock();
    }
    return results_;
  }

 private:
  void Start(uint32_t incarnation, bool is_spare) {
    threads_.emplace_back([=, this] { Live(incarnation, is_spare); });
  }

  std::shared_ptr<ThreadNetwork> NetworkOf(uint32_t generation) {
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<ThreadNetwork>& network = networks_[generation];
    if (network != nullptr) return network;
    const int size = roster_->size;
    std::mt19937_64 random((seed_.value_or(0) * 100) + generation);
    network = std::make_shared<ThreadNetwork>(
        size, absl::Microseconds(seed_ ? random() % 200 : 0), random());
    network->set_liveness_check([this, generation] {
      return roster_->generation == generation
                 ? absl::OkStatus()
                 : absl::UnavailableError("superseded");
    });
    for (int victims = random() % 4 == 0 ? 2 : 1;
         seed_ && generation < kFatalGenerations && victims > 0; --victims) {
      network->KillAfter(
          static_cast<int>(random() % size),
          1 + static_cast<int>(random() % (kLongestLife * (size - 1))));
    }
    return network;
  }

  void Live(uint32_t incarnation, bool is_spare) {
    const RosterMember member =
        RosterMember::Enter(*roster_, incarnation, is_spare).value();
    const ProcessGroup world = Connector::MakeGroup(
        std::make_shared<GenerationConnector>(
            member,
            [this](uint32_t generation) { return NetworkOf(generation); }),
        member.rank(), roster_->size);
    KeptState kept;
    while (true) {
      const absl::StatusOr<std::vector<float>> result = Train(world, kept);
      if (result.ok()) {
        results_[member.rank()] = *result;
        return;
      }
      if (!NetworkOf(member.generation())->IsDead(member.rank())) {
        ASSERT_OK(member.Rejoin(result.status(), absl::Seconds(60)));
        continue;
      }
      Replace(member.rank());
      // It wakes up.
      EXPECT_ERROR(member.Rejoin(result.status(), absl::Seconds(60)), kAborted,
                   "has been replaced");
      EXPECT_ERROR(Train(world, kept).status(), kAborted, "has been replaced");
      return;
    }
  }

  void Replace(int rank) {
    const std::scoped_lock lock(mutex_);
    if (spare_ != 0) {
      roster_->Replace(rank, std::exchange(spare_, 0));
    } else {
      roster_->Replace(rank, ++incarnations_);
      Start(incarnations_, false);
    }
  }

  const std::optional<uint64_t> seed_;
  const std::unique_ptr<Roster> roster_;
  std::mutex mutex_;
  uint32_t incarnations_;
  uint32_t spare_ = 0;
  std::map<uint32_t, std::shared_ptr<ThreadNetwork>> networks_;
  std::deque<std::thread> threads_;
  std::vector<std::vector<float>> results_;
};

class GenerationsTest : public ::testing::TestWithParam<int> {};

INSTANTIATE_TEST_SUITE_P(Seeds, GenerationsTest, ::testing::Range(0, 9));

TEST_P(GenerationsTest, DeathsAtAnyMessageLeaveTheBitsOfACalmRun) {
  const int size = 3 + (GetParam() % 3);
  ReplacingJob job(size, GetParam());
  EXPECT_EQ(job.Run(), ReplacingJob(size, std::nullopt).Run());
  EXPECT_GE(job.generation(), kFatalGenerations);
}

TEST(RosterTest, OnlyAMissingProcessIsAReasonToWait) {
  const std::unique_ptr<Roster> roster = RosterOf(2);
  const RosterMember member = RosterMember::Enter(*roster, 1, false).value();
  const absl::Status own = absl::InvalidArgumentError("a mistake");
  EXPECT_EQ(member.Rejoin(own, absl::InfiniteDuration()), own);
  EXPECT_FALSE(roster->AnyAwaitsNext());

  const std::jthread launcher([&] {
    PollUntil([&] { return roster->entries[0].overdue == 1; });
    roster->is_closed = 1;
  });
  EXPECT_EQ(member.Rejoin(absl::UnavailableError(
                              "1 has died; the group can be joined again"),
                          absl::Milliseconds(5)),
            absl::UnavailableError("1 has died"));
}

TEST(RosterTest, AProcessThatWasReplacedBeforeItCameIsRefused) {
  const std::unique_ptr<Roster> roster = RosterOf(2);
  roster->Replace(1, 3);
  EXPECT_ERROR(RosterMember::Enter(*roster, 2, false).status(), kAborted,
               "has been replaced");
  EXPECT_EQ(RosterMember::Enter(*roster, 3, false).value().generation(), 1);
}

}  // namespace
}  // namespace pardev::internal::distributed
