// Seeded random programs, with faults, on a network with random delays.

#include <cstdint>
#include <random>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "gtest/gtest.h"
#include "tests/distributed/fixture.h"
#include "tests/parallel_device/random_program.h"
#include "tests/support/status_matchers.h"

namespace pardev::internal::distributed {
namespace {

enum class Fault : uint8_t {
  kNone,
  kError,
  kCancel,
  kMismatch,
  kEarlyReturn,
  kCutOff
};

struct Program {
  Program(std::mt19937_64& random, int ranks) : steps(1 + (random() % 4)) {
    for (uint64_t& step : steps) step = random() % 3000;
    fault = static_cast<Fault>(random() % 5);
    if (random() % 60 == 0) fault = Fault::kCutOff;  // It takes a second.
    fault_step = random() % steps.size();
    fault_rank = static_cast<int>(random() % ranks);
    delay = absl::Microseconds(random() % 300);
  }

  std::vector<uint64_t> steps;  // Each picks a call and its values.
  Fault fault;
  size_t fault_step;
  int fault_rank;
  absl::Duration delay;  // Before the fault.
};

absl::Status RunStep(Replica& replica, uint64_t step) {
  const auto salt = static_cast<int64_t>(step);
  if (step % 3 == 0) return GatherUnevenly(replica, salt);
  return step % 3 == 1 ? PassRound(replica, salt)
                       : Sum(replica, salt, salt % 7);
}

int ProcessOf(int rank) { return (2 * (rank / 3)) + (rank % 3 == 0 ? 0 : 1); }

absl::Status RunProgram(Cluster& cluster, const Program& program,
                        Replica& replica) {
  for (size_t i = 0; i < program.steps.size(); ++i) {
    const bool strikes =
        i == program.fault_step && replica.rank() == program.fault_rank;
    if (strikes) absl::SleepFor(program.delay);
    const int process = ProcessOf(replica.rank());
    switch (strikes ? program.fault : Fault::kNone) {
      case Fault::kError:
        return absl::DataLossError("injected");
      case Fault::kEarlyReturn:
        return absl::OkStatus();
      case Fault::kMismatch:
        return Sum(replica, 0, 99);
      case Fault::kCancel:
        cluster.device(process)->CancelAll();
        break;
      case Fault::kCutOff:
        cluster.network().SetCutOff(process, true);
        break;
      case Fault::kNone:
        break;
    }
    PARDEV_RETURN_IF_ERROR(RunStep(replica, program.steps[i]));
  }
  // Or a rank whose last transfer succeeded would return, which is a second
  // cause.
  return Sum(replica);
}

class ScheduleTest : public ::testing::TestWithParam<int> {
 protected:
  std::mt19937_64 random_{static_cast<uint64_t>(GetParam())};
  const int size_ = 2 + (GetParam() % 5);
  Cluster cluster_{size_, absl::Microseconds(random_() % 400), random_()};
  const int ranks_ = cluster_.device(0)->global_size();
};

INSTANTIATE_TEST_SUITE_P(Seeds, ScheduleTest, ::testing::Range(0, 10));

TEST_P(ScheduleTest, EveryProcessGetsTheCauseAndTheNextRunWorks) {
  using absl::StatusCode;
  constexpr StatusCode kExpected[] = {StatusCode::kOk,
                                      StatusCode::kDataLoss,
                                      StatusCode::kCancelled,
                                      StatusCode::kInvalidArgument,
                                      StatusCode::kFailedPrecondition,
                                      StatusCode::kDeadlineExceeded};
  for (int i = 0; i < 40; ++i) {
    const Program program(random_, ranks_);
    CallOptions options;
    if (program.fault == Fault::kCutOff)
      options.timeout = absl::Milliseconds(300);
    for (const absl::Status& result : cluster_.Run(
             [&](Replica& replica) {
               return RunProgram(cluster_, program, replica);
             },
             options)) {
      ASSERT_EQ(result.code(), kExpected[static_cast<int>(program.fault)])
          << "program " << i << ": " << result;
    }
    cluster_.network().SetCutOff(ProcessOf(program.fault_rank), false);
  }
  ExpectWorks(cluster_);
}

TEST_P(ScheduleTest, GroupsAndStartedCallsGetTheCause) {
  for (int i = 0; i < 10; ++i) {
    const testing::RandomProgram program(random_());
    for (const absl::Status& result : cluster_.Run(program)) {
      ASSERT_EQ(result.code(), program.outcome())
          << "program " << i << ": " << result;
    }
  }
  ExpectWorks(cluster_);
}

TEST_P(ScheduleTest, ADeathAtAnyMessageReachesEverySurvivor) {
  const int victim = static_cast<int>(random_() % size_);
  cluster_.network().KillAfter(victim, 1 + static_cast<int>(random_() % 40));
  const std::vector<absl::Status> results = cluster_.Run(
      [](Replica& replica) -> absl::Status {
        for (uint64_t step = 0;; ++step)
          PARDEV_RETURN_IF_ERROR(RunStep(replica, step));
      },
      {.timeout = absl::InfiniteDuration()});
  for (int process = 0; process < size_; ++process) {
    if (process == victim) continue;
    EXPECT_ERROR(results[process], kUnavailable,
                 absl::StrCat("process ", victim), "has died");
  }
}

}  // namespace
}  // namespace pardev::internal::distributed
