// Started transfers that fail while one end is stopped.

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdint>
#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "tests/processes/children.h"

namespace pardev::testing {
namespace {

class StoppedTransferTest : public ::testing::Test {
 protected:
  using Ints = std::vector<int32_t>;
  static constexpr int kCount = 1 << 20;

  void StopUntilWoken() const {
    *stopped_ = getpid();
    raise(SIGSTOP);
  }

  void AwaitStop() const {
    Await([&] {
      std::string stat;
      std::getline(
          std::ifstream(absl::StrCat("/proc/", stopped_->load(), "/stat")),
          stat);
      return absl::StrContains(stat, ") T ");
    });
  }

  void Wake() const { kill(*stopped_, SIGCONT); }

  const TensorSpec spec_ = {DType::kInt32, {kCount}};

 private:
  const Shared<std::atomic<pid_t>> stopped_;
};

TEST_F(StoppedTransferTest, AWithdrawnSendIsNotReplacedByTheNext) {
  const Job job(2, [&](const ProcessGroup& processes) {
    const auto peers = Connect(processes);
    Ints first(kCount, peers->rank() == 0 ? 1 : 0);
    if (peers->rank() == 1) {
      const Request receive = peers->StartReceive(first.data(), spec_, 0);
      StopUntilWoken();
      EXPECT_ERROR(receive.Wait(), kCancelled);
      EXPECT_EQ(first[0], 0);
      return;
    }
    const Ints second(kCount, 2);
    AwaitStop();
    const Request withdrawn = peers->StartSend(first.data(), spec_, 1);
    const Request next = peers->StartSend(second.data(), spec_, 1);
    withdrawn.Cancel();
    EXPECT_ERROR(withdrawn.Wait(), kCancelled);
    Wake();
    absl::SleepFor(absl::Milliseconds(100));  // The acceptance arrives.
    EXPECT_ERROR(next.Wait(), kCancelled);
  });
}

TEST_F(StoppedTransferTest, ABufferIsFreeOnceWaitForIsTrue) {
  const Job job(2, [&](const ProcessGroup& processes) {
    const auto peers = Connect(processes);
    Ints data(kCount, peers->rank() == 0 ? 1 : 0);
    if (peers->rank() == 0) {
      const Request send = peers->StartSend(data.data(), spec_, 1);
      StopUntilWoken();
      EXPECT_ERROR(send.Wait(), kCancelled);
      return;
    }
    AwaitStop();
    const Request receive = peers->StartReceive(data.data(), spec_, 0);
    EXPECT_FALSE(receive.WaitFor(absl::Milliseconds(10)));
    receive.Cancel();
    EXPECT_TRUE(receive.WaitFor(absl::ZeroDuration()));
    Wake();
    EXPECT_ERROR(receive.Wait(), kCancelled);
    EXPECT_EQ(data[0], 0);
  });
}

}  // namespace
}  // namespace pardev::testing
