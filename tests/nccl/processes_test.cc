// Ranks in separate processes, through failures and recoveries. NCCL refuses
// two ranks on one GPU of one host, so each process claims to be a host of its
// own, and they talk over loopback. The double has threads in their place.

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "gtest/gtest.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/nccl_communicator.h"
#include "tests/collectives/gpu_buffer.h"
#include "tests/gpu_double/control.h"
#include "tests/nccl/fixture.h"
#include "tests/support/status_matchers.h"

namespace pardev::test {
namespace {

using Ids = std::array<NcclId, 5>;

// With several GPUs, a rank for each.
int Ranks() { return std::max(gpu_double::GpuCount(), 2); }

void CheckEveryCollective(Communicator& me) {
  const int size = me.size();
  const auto mine = static_cast<float>(me.rank());
  ExpectSumWorks(me);
  // Our kernel computes this one.
  EXPECT_EQ(AllReduce(me, Floats(1000003, mine), Reduction::kMax).value(),
            Floats(1000003, size - 1.0F));

  Floats ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0.0F);
  const GpuFloats one({mine});
  const GpuFloats other({-1});
  const GpuFloats all(Floats(size, mine));
  ASSERT_OK(me.AllToAll(all.data(), all.data(), all.spec));
  EXPECT_EQ(all.Read().value(), ranks);
  ASSERT_OK(me.ReduceScatter(all.data(), other.data(), all.spec));
  EXPECT_EQ(other.Read().value(), Floats{mine * size});
  const GpuFloats gathered(Floats(size, -1));
  ASSERT_OK(me.AllGather(one.data(), gathered.data(), one.spec));
  EXPECT_EQ(gathered.Read().value(), ranks);
  ASSERT_OK(me.Broadcast(one.data(), other.data(), one.spec, 1));
  EXPECT_EQ(other.Read().value(), Floats{1});
  ASSERT_OK(
      me.Reduce(other.data(), other.data(), one.spec, Reduction::kSum, 0));
  EXPECT_EQ(other.Read().value(), Floats{me.rank() == 0 ? size : 1.0F});
  const int left = (me.rank() + size - 1) % size;
  ASSERT_OK(me.SendReceive(one.data(), one.spec, (me.rank() + 1) % size,
                           other.data(), other.spec, left));
  EXPECT_EQ(other.Read().value(), Floats{ranks[left]});
  EXPECT_OK(me.Barrier());
}

void RunRank(const Ids& ids, int rank) {
  this_threads_gpu = rank % gpu_double::GpuCount();
  const absl::Duration brief = absl::Seconds(gpu_double::IsActive() ? 2 : 12);
  std::unique_ptr<Communicator> me;
  size_t next_id = 0;
  const auto join = [&](absl::Duration timeout) {
    return CreateNcclCommunicator(ids.at(next_id++), rank, Ranks(),
                                  this_threads_gpu,
                                  {.communicator = {.timeout = timeout}});
  };
  const auto rebuild = [&](absl::Duration timeout) {
    me.reset();
    ASSERT_OK_AND_ASSIGN(me, join(timeout));
    ExpectSumWorks(*me);
  };

  ASSERT_NO_FATAL_FAILURE(rebuild(absl::Seconds(40)));
  ASSERT_NO_FATAL_FAILURE(CheckEveryCollective(*me));
  EXPECT_ERROR(AllReduce(*me, Floats(rank == 0 ? 2 : 3)), kInvalidArgument,
               "float32[2]", "float32[3]");

  // Rank 1 stays away, and waits for the others in the next group.
  ASSERT_NO_FATAL_FAILURE(rebuild(brief));
  if (rank != 1) {
    EXPECT_FALSE(AllReduce(*me, {1}).ok());
    EXPECT_FALSE(me->status().ok());
    me.reset();
  }
  ASSERT_OK_AND_ASSIGN(me, join(absl::Seconds(40)));
  ExpectSumWorks(*me);

  // Rank 1 stays away again, and another thread cancels each of the others.
  if (rank != 1) {
    std::jthread canceller([&] {
      absl::SleepFor(absl::Milliseconds(200));
      me->Abort();
    });
    EXPECT_ERROR(AllReduce(*me, {1}), kCancelled);
    canceller.join();
    me.reset();
  }
  ASSERT_OK_AND_ASSIGN(me, join(absl::Seconds(40)));
  ExpectSumWorks(*me);

  // Rank 1 dies without a word.
  ASSERT_NO_FATAL_FAILURE(rebuild(brief));
  if (rank == 1) {
    if (gpu_double::IsActive()) return;
    absl::SleepFor(absl::Seconds(1));  // Lets the others end their sum.
    _exit(::testing::Test::HasFailure() ? 1 : 0);
  }
  EXPECT_FALSE(AllReduce(*me, {1}).ok());
}

// What each child process runs.
TEST(NcclProcessesTest, DISABLED_OneRank) {
  const char* rank = std::getenv("PARDEV_TEST_RANK");
  const char* hex = std::getenv("PARDEV_TEST_IDS");
  ASSERT_TRUE(rank != nullptr && hex != nullptr);
  Ids ids;
  absl::HexStringToBytes(hex).copy(reinterpret_cast<char*>(&ids), sizeof(ids));
  RunRank(ids, std::stoi(rank));
}

// Returns the process id, or -1.
pid_t StartRank(const Ids& ids, int rank) {
  std::vector<std::string> settings = {
      absl::StrCat("PARDEV_TEST_RANK=", rank),
      absl::StrCat("PARDEV_TEST_IDS=",
                   absl::BytesToHexString(
                       {reinterpret_cast<const char*>(&ids), sizeof(ids)}))};
  if (gpu_double::GpuCount() == 1) {
    settings.insert(settings.end(), {absl::StrCat("NCCL_HOSTID=rank", rank),
                                     "NCCL_P2P_DISABLE=1", "NCCL_SHM_DISABLE=1",
                                     "NCCL_MAX_CTAS=2"});
  }
  std::vector<char*> environment;
  environment.reserve(settings.size());
  for (std::string& setting : settings) environment.push_back(setting.data());
  for (char** old = environ; *old != nullptr; ++old) {
    environment.push_back(*old);
  }
  environment.push_back(nullptr);
  char program[] = "/proc/self/exe";
  char filter[] = "--gtest_filter=*OneRank";
  char disabled[] = "--gtest_also_run_disabled_tests";
  char* arguments[] = {program, filter, disabled, nullptr};
  pid_t child = -1;
  const int error = posix_spawn(&child, program, nullptr, nullptr, arguments,
                                environment.data());
  return error == 0 ? child : -1;
}

void ExpectSuccess(pid_t child, absl::Time deadline) {
  ASSERT_GT(child, 0);
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (absl::Now() > deadline) kill(child, SIGKILL);
    absl::SleepFor(absl::Milliseconds(20));
  }
  EXPECT_TRUE(WIFEXITED(status) && WEXITSTATUS(status) == 0)
      << "a rank ended with wait status " << status;
}

TEST(NcclProcessesTest, RanksFailAndRecover) {
  PARDEV_REQUIRE_GPUS(1);
  setenv("NCCL_NET", "Socket", /*replace=*/1);
  setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/1);
  setenv("NCCL_RAS_ENABLE", "0", /*replace=*/1);
  Ids ids;
  for (NcclId& id : ids) {
    ASSERT_OK_AND_ASSIGN(id, CreateNcclId());
  }
  if (gpu_double::IsActive()) {
    gpu_double::TreatRanksAsProcesses();
    OnGpus(Ranks(), [&](int rank) { RunRank(ids, rank); });
    return;
  }
  std::vector<pid_t> children(Ranks());
  for (int rank = 0; rank < Ranks(); ++rank) {
    children[rank] = StartRank(ids, rank);
  }
  const absl::Time deadline = absl::Now() + absl::Seconds(80);
  for (const pid_t child : children) ExpectSuccess(child, deadline);
}

}  // namespace
}  // namespace pardev::test
