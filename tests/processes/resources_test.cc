// What a group of processes takes from the system, and gives back.

#include <sched.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <iterator>
#include <vector>

#include "tests/processes/children.h"
#include "tests/support/process_state.h"

namespace pardev::testing {
namespace {

ptrdiff_t EntriesIn(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

// Whichever process has touched them.
size_t ResidentSharedBytes() {
  size_t pages = 0;
  for (const absl::Span<std::byte> mapping : Mappings()) {
    std::vector<unsigned char> resident(mapping.size() / getpagesize());
    EXPECT_EQ(mincore(mapping.data(), mapping.size(), resident.data()), 0);
    for (const unsigned char page : resident) pages += page & 1;
  }
  return pages * getpagesize();
}

size_t PeakBytes() {
  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss << 10;
}

TEST(ResourcesTest, ASmallDevShmDoesNotMatter) {
  const Shared<bool> mounted;
  const auto use = [](const ProcessGroup& all) {
    const auto peers = Connect(all);
    EXPECT_OK(Sum(*peers, 2 << 20));
    EXPECT_EQ(EntriesIn("/dev/shm"), 0);
    Children::Leave();
  };
  {
    const Children child(1, [&](int) {
      // The folder is replaced for this child alone.
      *mounted =
          unshare(CLONE_NEWNS) == 0 &&
          mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
          mount("tmpfs", "/dev/shm", "tmpfs", 0, "size=1m") == 0;
      if (!*mounted) return;
      {
        const Job job(3, use);
      }
      EXPECT_EQ(EntriesIn("/dev/shm"), 0);
    });
  }
  if (!*mounted) GTEST_SKIP() << "needs the right to mount";
}

TEST(ResourcesTest, StagingIsBoundedWhateverTheCallsSize) {
  const Job job(2, [](const ProcessGroup& all) {
    constexpr size_t kLimit = 2 * (8 << 20);
    constexpr int64_t kBytes = (kSanitized ? 32 : 128) << 20;
    const auto peers = Connect(all);
    std::vector<char> data(kBytes, 1);
    const TensorSpec spec = {DType::kUint8, {kBytes}};
    const size_t before = PeakBytes();
    ASSERT_OK(peers->AllReduce(data.data(), data.data(), spec));
    ASSERT_OK(peers->AllToAll(data.data(), data.data(), spec));
    for (const int sender : {0, 1}) {
      ASSERT_OK(all.index() == sender
                    ? peers->Send(data.data(), spec, 1 - sender)
                    : peers->Receive(data.data(), spec, sender));
    }
    EXPECT_EQ(data.back(), 2);
    EXPECT_THAT(ResidentSharedBytes(),
                ::testing::AllOf(::testing::Gt(0), ::testing::Le(kLimit)));
    if (!kSanitized) {
      EXPECT_LE(PeakBytes() - before, kLimit);
    }
  });
}

TEST(ResourcesTest, ManyDevicesAndGroupsLeaveNothing) {
  const Job job(3, [](const ProcessGroup& all) {
    const auto use = [](ParallelDevice& device, bool mismatch) {
      EXPECT_EQ(
          device
              .Run([&](Replica& replica) {
                Communicator& half = *replica.Split(replica.rank() / 2)
                                          .value()
                                          ->communicator()
                                          .value();
                int own = 0;
                int theirs = 0;
                const int peer = half.size() - 1 - half.rank();
                const Request send =
                    half.StartSend(&own, {DType::kInt32}, peer);
                EXPECT_OK(
                    half.StartReceive(&theirs, {DType::kInt32}, peer).Wait());
                EXPECT_OK(send.Wait());
                EXPECT_OK(replica.Barrier());
                return half
                    .Start([&](Communicator& same) {
                      return Sum(same, 5000 + (mismatch ? same.rank() : 0));
                    })
                    .Wait();
              })
              .ok(),
          !mismatch);
    };
    const auto count = [] {
      return std::vector{EntriesIn("/proc/self/task"),
                         EntriesIn("/proc/self/fd"), std::ssize(Mappings())};
    };
    const auto expect_flat = [&](const std::function<void(bool)>& round) {
      for (int i = 0; i < 4; ++i) round(i % 2 == 0);
      const auto before = count();
      for (int i = 0; i < 40; ++i) round(i % 2 == 0);
      // A few may still be on their way out.
      const auto after = count();
      for (int i = 0; i < 3; ++i)
        EXPECT_LT(after[i], before[i] + 8)
            << "of threads, descriptors and mappings, number " << i;
    };
    expect_flat([&](bool mismatch) { use(*DeviceOver(all), mismatch); });
    const auto device = DeviceOver(all);
    expect_flat([&](bool mismatch) { use(*device, mismatch); });
  });
}

}  // namespace
}  // namespace pardev::testing
