// Processes that are killed, stopped or end early, and memory that is damaged.
// --gtest_random_seed varies the victims and the moments.

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <random>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "tests/processes/children.h"

namespace pardev::testing {
namespace {

// Raised once, when this process is about to hand over a new group's memory.
std::atomic<int> signal_at_hand_over = 0;

// NOLINTBEGIN(*-reserved-identifier,*-identifier-naming): the linker's names.
extern "C" int __real_accept4(int, sockaddr*, socklen_t*, int);
extern "C" int __wrap_accept4(int listener, sockaddr* address, socklen_t* size,
                              int flags) {
  if (const int signal = signal_at_hand_over.exchange(0)) {
    // Lets the process's other thread say that all is well.
    absl::SleepFor(absl::Milliseconds(30));
    raise(signal);
  }
  return __real_accept4(listener, address, size, flags);
}
// NOLINTEND(*-reserved-identifier,*-identifier-naming)

constexpr int kSeveralPieces = 300000;

enum class Work { kSmall, kLarge, kRing, kStarted, kGroups, kCount };

absl::Status PassRound(Communicator& peers, int count, int salt, bool started) {
  const int to = (peers.rank() + 1) % peers.size();
  const int from = (peers.rank() + peers.size() - 1) % peers.size();
  const TensorSpec spec = {DType::kInt32, {count}};
  const std::vector own(count, peers.rank() + salt);
  std::vector data(count, -1);
  if (started) {
    const Request send = peers.StartSend(own.data(), spec, to);
    // Any process's death ends a wait for any source, so not in the first
    // steps.
    const int source = salt < 4 || salt % 2 == 0 ? from : kAnySource;
    PARDEV_RETURN_IF_ERROR(
        peers.StartReceive(data.data(), spec, source).Wait());
    PARDEV_RETURN_IF_ERROR(send.Wait());
  } else {
    PARDEV_RETURN_IF_ERROR(
        peers.SendReceive(own.data(), spec, to, data.data(), spec, from));
  }
  EXPECT_TRUE(data == std::vector(count, from + salt)) << "a wrong message";
  return absl::OkStatus();
}

absl::Status DoStep(Work work, Communicator& peers, int step) {
  const int count = step % 3 == 0 ? kSeveralPieces : 9;
  if (work == Work::kSmall) return Sum(peers, 9, step);
  if (work == Work::kLarge) return Sum(peers, kSeveralPieces, step);
  if (work == Work::kGroups) {
    PARDEV_ASSIGN_OR_RETURN(const auto half,
                            peers.Split((peers.rank() + (step % 2)) / 2));
    PARDEV_RETURN_IF_ERROR(Sum(*half, count, step));
    return PassRound(*half, 9, step, /*started=*/false);
  }
  return PassRound(peers, count, step, work == Work::kStarted);
}

// A job that works until it fails. Successive numbers cross the sizes with the
// kinds of work.
struct Trial {
  explicit Trial(int number)
      : size(2 + (number % 4)),
        work(static_cast<Work>(number % static_cast<int>(Work::kCount))),
        random((1000 * GTEST_FLAG_GET(random_seed)) + number),
        victim(static_cast<int>(random() % size)) {}

  absl::Status WorkForEver(Communicator& peers) const {
    for (int step = 0;; ++step) {
      PARDEV_RETURN_IF_ERROR(DoStep(work, peers, step));
      if (step == 0) ++*working;
    }
  }
  absl::Status WorkForEver(ParallelDevice& device,
                           const CallOptions& options = {}) const {
    return device.Run(
        [&](Replica& replica) {
          return WorkForEver(*replica.communicator().value());
        },
        options);
  }

  void AwaitARandomMoment() {
    Await([&] { return *working == size; });
    absl::SleepFor(absl::Microseconds(random() % 5000));
  }

  const int size;
  const Work work;
  std::mt19937 random;
  const int victim;
  Shared<std::atomic<int>> working;
  Shared<std::atomic<int>> failed;
};

TEST(FaultsTest, AKillReachesEverySurvivor) {
  std::vector<absl::Duration> delays;
  for (int number = 0; number < 40; ++number) {
    SCOPED_TRACE(absl::StrCat("trial ", number));
    Trial trial(number);
    const bool has_child = trial.random() % 2 == 0;
    const Shared<std::array<absl::Time, 5>> noticed;
    absl::Time killed;
    {
      Job job(trial.size, [&](const ProcessGroup& all) {
        const auto peers = number < 20 ? Connect(all) : nullptr;
        const auto device = number < 20 ? nullptr : DeviceOver(all);
        // It inherits every descriptor, and outlives the survivors' errors.
        if (all.index() == trial.victim && has_child && fork() == 0) {
          alarm(120);
          while (*trial.failed < trial.size - 1) usleep(10000);
          _exit(0);
        }
        const absl::Status status =
            peers ? trial.WorkForEver(*peers) : trial.WorkForEver(*device);
        noticed->at(all.index()) = absl::Now();
        ++*trial.failed;
        EXPECT_ERROR(status, kUnavailable,
                     absl::StrCat("rank ", trial.victim, ") has died"));
        if (device != nullptr) {
          EXPECT_ERROR(device->Barrier(), kUnavailable,
                       absl::StrCat("rank ", trial.victim, ") has died"));
        }
      });
      trial.AwaitARandomMoment();
      killed = absl::Now();
      job.Signal(trial.victim, SIGKILL);
    }
    ASSERT_FALSE(HasFailure());
    delays.push_back(std::ranges::max(*noticed) - killed);
  }
  std::ranges::sort(delays);
  std::cout << "From SIGKILL to the last survivor's error: median "
            << delays[delays.size() / 2] << ", 90% "
            << delays[delays.size() * 9 / 10] << ", most " << delays.back()
            << "\n";
}

using StopTest = ::testing::TestWithParam<int>;
INSTANTIATE_TEST_SUITE_P(Trials, StopTest,
                         ::testing::Range(0, static_cast<int>(Work::kCount)));

TEST_P(StopTest, AStoppedProcessIsNamedAndCanCarryOn) {
  Trial trial(GetParam() + (5 * (GTEST_FLAG_GET(random_seed) % 4)));
  Job job(trial.size, [&](const ProcessGroup& all) {
    const auto device = DeviceOver(all);
    const absl::Status status =
        trial.WorkForEver(*device, {.timeout = absl::Seconds(1)});
    ++*trial.failed;
    EXPECT_ERROR(status, kDeadlineExceeded,
                 absl::StrCat("process ", trial.victim));
    EXPECT_OK(device->Run([&](Replica& replica) {
      Communicator& peers = *replica.communicator().value();
      PARDEV_RETURN_IF_ERROR(DoStep(trial.work, peers, 3000));
      return Sum(peers, kSeveralPieces);
    }));
  });
  trial.AwaitARandomMoment();
  job.Signal(trial.victim, SIGSTOP);
  Await([&] { return *trial.failed >= trial.size - 1; });
  job.Signal(trial.victim, SIGCONT);
}

// Process 1 leads a group with process 2, and process 0 only waits for them.
absl::Status SplitWithASignal(ParallelDevice& device, int signal) {
  return device.Run(
      [&](Replica& replica) {
        Communicator& peers = *replica.communicator().value();
        if (peers.rank() == 1) signal_at_hand_over = signal;
        return peers.Split(peers.rank() == 0 ? 0 : 1).status();
      },
      {.timeout = absl::Seconds(2)});
}

TEST(FaultsTest, AProcessThatStopsBeforeItHandsOverAGroupIsNamed) {
  const Shared<std::atomic<int>> failed;
  Job job(3, [&](const ProcessGroup& all) {
    const auto device = DeviceOver(all);
    const absl::Status status = SplitWithASignal(*device, SIGSTOP);
    ++*failed;
    EXPECT_ERROR(status, kDeadlineExceeded, "waiting for process 1");
    EXPECT_THAT(status.message(),
                ::testing::Not(::testing::HasSubstr("process 2")));
    EXPECT_OK(SplitWithASignal(*device, 0));
  });
  Await([&] { return *failed >= 2; });
  job.Signal(1, SIGCONT);
}

TEST(FaultsTest, AProcessThatDiesBeforeItHandsOverAGroupIsNamed) {
  const Shared<std::atomic<int>> failed;
  Job job(3, [&](const ProcessGroup& all) {
    EXPECT_ERROR(SplitWithASignal(*DeviceOver(all), SIGKILL), kUnavailable,
                 "rank 1) has died");
    ++*failed;
  });
  Await([&] { return *failed >= 2; });
  job.Signal(1, SIGKILL);  // So that its end is expected.
}

TEST(FaultsTest, AnEndRightAfterTheLastCallFailsNoCall) {
  for (int number = 0; number < 20 && !HasFailure(); ++number) {
    const Trial trial(number);
    const Job job(trial.size, [&](const ProcessGroup& all) {
      if (number % 3 == 0) {
        const auto device = DeviceOver(all);
        EXPECT_OK(device->Run([&](Replica& r) {
          return DoStep(trial.work, *r.communicator().value(), 0);
        }));
        Children::Leave();
      }
      const auto peers = Connect(all);
      EXPECT_OK(DoStep(trial.work, *peers, number / 5)) << "trial " << number;
      Children::Leave();
    });
  }
}

TEST(FaultsTest, AnExitWithALiveDeviceIsNoDeath) {
  const Job job(3, [](const ProcessGroup& all) {
    const auto device = DeviceOver(all);
    ASSERT_OK(device->Barrier());
    if (all.index() == 1) std::exit(0);
    EXPECT_ERROR(device->Barrier(), kFailedPrecondition, "process 1", "exited");
  });
}

// Overwrites one in so many words of the pages in use. That
// is a race on purpose.
[[gnu::no_sanitize("thread")]] void Scribble(std::mt19937& random,
                                             unsigned one_in) {
  const size_t page = getpagesize();
  for (const absl::Span<std::byte> mapping : Mappings()) {
    std::vector<unsigned char> resident(mapping.size() / page);
    mincore(mapping.data(), mapping.size(), resident.data());
    auto* const words = reinterpret_cast<volatile uint32_t*>(mapping.data());
    for (size_t i = 0; i < resident.size(); ++i) {
      for (size_t j = 0; (resident[i] & 1) != 0 && j < page / 4; ++j) {
        if (random() % one_in == 0)
          words[(i * page / 4) + j] = random() >> (random() % 4 * 9);
      }
    }
  }
}

// Damage that hits only data, or nothing in use, may go unnoticed.
TEST(FaultsTest, ADamagedMappingGivesAnErrorAndNoCrash) {
  std::vector<std::unique_ptr<Trial>> trials;
  std::vector<std::unique_ptr<Job>> jobs;  // They mostly wait, so side by side.
  for (int number = 0; number < 12; ++number) {
    Trial& trial = *trials.emplace_back(std::make_unique<Trial>(number));
    const unsigned one_in = 1U << (number / 4 * 3);
    jobs.push_back(
        std::make_unique<Job>(2 + (number % 2), [&](const ProcessGroup& all) {
          const auto device = DeviceOver(all);
          const auto steps = [&](Replica& replica) {
            Communicator& peers = *replica.communicator().value();
            std::vector<float> data(40000);
            for (int step = 0; step < 12; ++step) {
              if (step == 6 && all.index() == 0) Scribble(trial.random, one_in);
              const TensorSpec spec = {DType::kFloat32,
                                       {step % 2 == 0 ? 5 : 20000}};
              PARDEV_RETURN_IF_ERROR(
                  peers.AllReduce(data.data(), data.data(), spec));
              PARDEV_RETURN_IF_ERROR(peers.SendReceive(
                  data.data(), spec, (peers.rank() + 1) % peers.size(),
                  &data[20000], spec,
                  (peers.rank() + peers.size() - 1) % peers.size()));
            }
            return absl::OkStatus();
          };
          ASSERT_OK(device->Barrier());
          ASSERT_FALSE(Mappings().empty());
          ++*trial.working;
          for (int run = 0; run < 2; ++run) {
            const bool ok =
                device->Run(steps, {.timeout = absl::Milliseconds(500)}).ok();
            EXPECT_FALSE(ok && run == 0 && one_in == 1) << "trial " << number;
          }
        }));
    Await([&] { return *trial.working >= 2; });
  }
}

}  // namespace
}  // namespace pardev::testing
