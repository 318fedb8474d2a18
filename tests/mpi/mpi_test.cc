// What only the transport over MPI does.

#include <mpi.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "pardev/collectives/process_group.h"
#include "tests/parallel_device/fixture.h"
#include "tests/processes/world.h"

namespace {

// Whether the MPI back end gets no memory for its buffers on this thread.
thread_local bool starved = false;

// If positive, this thread stalls before that all-gather, counted from 1.
thread_local int stalls_at = 0;

// If set, this thread waits for it when the back end next wants memory. That is
// after a call's vote, and without the lock on MPI.
thread_local const absl::Notification* awaited_for_memory = nullptr;

// If set, stands in for the next MPI_Ibarrier.
std::function<int(MPI_Comm, MPI_Request*)> next_barrier;

// MPI_Test fails once for the request that is kept here.
thread_local const MPI_Request* broken_request = nullptr;

}  // namespace

// The linker's --wrap chooses these names.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" void* __real_aligned_alloc(size_t alignment, size_t size);
extern "C" void* __wrap_aligned_alloc(size_t alignment, size_t size) {
  if (const auto* const event = std::exchange(awaited_for_memory, nullptr))
    event->WaitForNotification();
  return starved ? nullptr : __real_aligned_alloc(alignment, size);
}

extern "C" int MPI_Iallgatherv(const void* sendbuf, int sendcount,
                               MPI_Datatype sendtype, void* recvbuf,
                               const int recvcounts[], const int displs[],
                               MPI_Datatype recvtype, MPI_Comm comm,
                               MPI_Request* request) {
  if (stalls_at == 1) absl::SleepFor(absl::Seconds(2));
  if (stalls_at > 0) --stalls_at;
  return PMPI_Iallgatherv(sendbuf, sendcount, sendtype, recvbuf, recvcounts,
                          displs, recvtype, comm, request);
}

extern "C" int MPI_Ibarrier(MPI_Comm comm, MPI_Request* request) {
  if (!next_barrier) return PMPI_Ibarrier(comm, request);
  return std::exchange(next_barrier, nullptr)(comm, request);
}

extern "C" int MPI_Test(MPI_Request* request, int* flag, MPI_Status* status) {
  if (request != broken_request) return PMPI_Test(request, flag, status);
  broken_request = nullptr;
  return MPI_ERR_OTHER;
}
// NOLINTEND(readability-identifier-naming)

namespace pardev::testing {
namespace {

using MpiTest = ParallelDeviceTest;
using MpiEndTest = ParallelDeviceTest;

// The application's own copy of the world. Its handle is the lowest free one.
int HandleOfANewCommunicator() {
  MPI_Comm copy = MPI_COMM_NULL;
  MPI_Comm_dup(MPI_COMM_WORLD, &copy);
  const int handle = MPI_Comm_c2f(copy);
  MPI_Comm_free(&copy);
  return handle;
}

bool IsLastProcess() { return World().index() == World().size() - 1; }

absl::Status Reverse(Replica& replica) {
  return replica.Split(0, -replica.rank()).status();
}

// As a device's first call with data, this needs memory and then a
// communicator.
absl::Status BroadcastData(Replica& replica) {
  PARDEV_ASSIGN_OR_RETURN(Communicator* const peers, replica.communicator());
  constexpr int kCount = 1 << 16;
  std::vector<int32_t> data(kCount);
  return peers->Broadcast(data.data(), data.data(), {DType::kInt32, {kCount}},
                          /*root=*/0);
}

absl::Status StarveTheLastProcess(Replica& replica) {
  starved = IsLastProcess();
  const absl::Status status = BroadcastData(replica);
  starved = false;
  return status;
}

TEST_F(MpiTest, ACommunicatorOfTheApplicationsSetsTheOrder) {
  const int index = World().index();
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, index % 2, -index, &half);
  ParallelDeviceOptions options = {
      .processes =
          ProcessGroup::FromMpiCommunicator(MPI_Comm_c2f(half)).value()};
  for (const BackendKind backend :
       {BackendKind::kSharedMemory, BackendKind::kMpi}) {
    const auto device = MakeDevice(1, options);
    EXPECT_EQ(device->global_size(), (World().size() + 1 - (index % 2)) / 2);
    EXPECT_EQ(device->first_rank(), (World().size() - 1 - index) / 2);
    EXPECT_EQ(device->backend(), backend);
    ExpectWorks(*device);
    if (device->global_size() == 1) break;
    options.backend = BackendKind::kMpi;
  }
  EXPECT_ERROR(ProcessGroup::FromMpiCommunicator(12345), kInvalidArgument,
               "12345");
}

// Nothing ends MPI_Comm_split, so nobody may enter it once a peer has given up.
TEST_F(MpiTest, AStallAtAnyStepOfASplitHangsNobody) {
  const auto device = MakeDevice(1, Spanning());
  for (int step = 1; step <= 3; ++step) {
    const auto split = [step](Replica& replica) {
      PARDEV_RETURN_IF_ERROR(replica.Barrier());
      if (replica.rank() == 0) stalls_at = step;
      const absl::Status status = Reverse(replica);
      stalls_at = 0;
      return status;
    };
    EXPECT_ERROR(device->Run(split, {.timeout = absl::Milliseconds(300)}),
                 kDeadlineExceeded);
    ExpectWorks(*device);
  }
}

// The last process is late to make a communicator, and the others give up. Open
// MPI would finish it before any split.
TEST_F(MpiTest, ASplitWaitsOutsideMpiForAnotherGroupsCommunicator) {
  const auto first = MakeDevice(1, Spanning());
  const auto second = MakeDevice(1, Spanning());
  ASSERT_OK(second->Run(Reverse));

  absl::Notification go_on;
  std::thread caller([&] {
    const auto broadcast = [&](Replica& replica) {
      if (IsLastProcess()) awaited_for_memory = &go_on;
      return BroadcastData(replica);
    };
    EXPECT_ERROR(first->Run(broadcast, {.timeout = absl::Seconds(2)}),
                 kDeadlineExceeded);
  });
  if (!IsLastProcess()) caller.join();
  EXPECT_OK(second->Run(BroadcastData));
  for (const bool is_patient : {IsLastProcess(), !IsLastProcess()}) {
    const absl::Duration timeout = absl::Seconds(is_patient ? 3600 : 2);
    EXPECT_ERROR(second->Run(Reverse, {.timeout = timeout}), kDeadlineExceeded,
                 "another group's communicator");
    EXPECT_OK(second->Run(BroadcastData));
  }

  Execution execution = second->StartRun(Reverse);
  absl::SleepFor(absl::Milliseconds(100));
  if (IsLastProcess()) execution.Cancel();
  EXPECT_ERROR(execution.Join(), kCancelled);

  go_on.Notify();
  if (IsLastProcess()) caller.join();
  EXPECT_OK(second->Run(Reverse));
  ExpectWorks(*first);
}

TEST_F(MpiTest, ACommunicatorThatIsNeverMadeHoldsUpNoSplitOfANewDevice) {
  EXPECT_ERROR(MakeDevice(1, Spanning())->Run(StarveTheLastProcess),
               kResourceExhausted);
  EXPECT_OK(MakeDevice(1, Spanning())->Run(Reverse));
}

TEST_F(MpiTest, EachCommunicatorThatIsNeverMadeNeedsANewDevice) {
  const auto first = MakeDevice(1, Spanning());
  const auto second = MakeDevice(1, Spanning());
  const auto healthy = MakeDevice(1, Spanning());
  ASSERT_OK(healthy->Run(BroadcastData));
  EXPECT_ERROR(first->Run(StarveTheLastProcess), kResourceExhausted);
  EXPECT_ERROR(second->Run(StarveTheLastProcess), kResourceExhausted);

  const auto one_more = MakeDevice(1, Spanning());
  EXPECT_ERROR(healthy->Run(Reverse, {.timeout = absl::Seconds(2)}),
               kDeadlineExceeded, "another group's communicator");
  EXPECT_OK(MakeDevice(1, Spanning())->Run(Reverse));
  EXPECT_OK(healthy->Run(Reverse));
}

TEST_F(MpiTest, AnErrorInTheBarrierOfASplitReachesEveryProcess) {
  const auto device = MakeDevice(1, Spanning());
  if (IsLastProcess()) {
    next_barrier = [](MPI_Comm, MPI_Request* request) {
      broken_request = request;
      return MPI_SUCCESS;
    };
  }
  EXPECT_THAT(device->Run(Reverse).message(),
              ::testing::HasSubstr("MPI_ERR_OTHER"));
  EXPECT_OK(device->Run(Reverse));
}

// The others pass the barrier before they could hear a goodbye. This ends the
// program, so it runs alone.
TEST_F(MpiEndTest, AProcessThatEndsInASplitHangsNobody) {
  const auto device = MakeDevice(1, Spanning());
  absl::Notification entered;
  next_barrier = [&](MPI_Comm comm, MPI_Request* request) {
    if (!IsLastProcess()) absl::SleepFor(absl::Seconds(1));
    const int result = PMPI_Ibarrier(comm, request);
    entered.Notify();
    for (int done = 0; !IsLastProcess() && done == 0;)
      MPI_Request_get_status(*request, &done, MPI_STATUS_IGNORE);
    return result;
  };
  Execution execution = device->StartRun([](Replica& replica) {
    const absl::Status status = Reverse(replica);
    if (IsLastProcess()) absl::SleepFor(absl::InfiniteDuration());
    return status;
  });
  entered.WaitForNotification();
  if (!IsLastProcess()) {
    EXPECT_ERROR(execution.Join(), kFailedPrecondition);
  }
  MPI_Finalize();
  std::_Exit(HasFailure() ? 1 : 0);
}

TEST_F(MpiTest, TooLittleSupportForThreadsIsAWarning) {
  int level = 0;
  MPI_Query_thread(&level);
  ASSERT_LT(level, MPI_THREAD_SERIALIZED);  // main() asks for none.
  EXPECT_THAT(
      MakeDevice(1, Spanning())->warnings(),
      ::testing::Contains(::testing::HasSubstr("MPI_THREAD_SERIALIZED")));
}

TEST_F(MpiTest, MpiReducesWhereItKeepsTheRules) {
  ASSERT_OK_AND_ASSIGN(const auto ends, CreateMpiCommunicators(World()));
  Communicator& me = *ends[0];
  const auto is_native = [&](DType dtype, Reduction reduction) {
    std::vector<double> data(1000);
    EXPECT_OK(
        me.AllReduce(data.data(), data.data(), {dtype, {2000}}, reduction));
    return me.last_algorithm() == "mpi_native";
  };
  EXPECT_EQ(is_native(DType::kFloat32, Reduction::kMean), me.size() >= 4);
  EXPECT_EQ(is_native(DType::kInt32, Reduction::kMax), me.size() >= 4);
  EXPECT_FALSE(is_native(DType::kFloat32, Reduction::kMax));
  EXPECT_FALSE(is_native(DType::kBFloat16, Reduction::kSum));
}

// The root's small message leaves it whether or not anybody receives.
TEST_F(MpiTest, DataThatFoundNoMemoryNeverReachesALaterCall) {
  const auto device = MakeDevice(World().index() == 0 ? 2 : 1, Spanning());
  const auto broadcast = [&](int count, int32_t value, bool starve) {
    return device->Run([=](Replica& replica) {
      PARDEV_ASSIGN_OR_RETURN(Communicator* const peers,
                              replica.communicator());
      std::vector<int32_t> data(count, replica.rank() == 0 ? value : 0);
      starved = starve && IsLastProcess();
      const absl::Status status = peers->Broadcast(
          data.data(), data.data(), {DType::kInt32, {count}}, /*root=*/0);
      starved = false;
      if (status.ok()) {
        EXPECT_THAT(data, ::testing::Each(value));
      }
      return status;
    });
  };
  EXPECT_OK(broadcast(1, 1, /*starve=*/false));
  EXPECT_ERROR(broadcast(60, 2, /*starve=*/true), kResourceExhausted);
  EXPECT_OK(broadcast(60, 3, /*starve=*/false));
  EXPECT_OK(broadcast(60, 4, /*starve=*/false));
}

TEST_F(MpiTest, AFirstCreateThatTimesOutBlocksNothingAndCanBeRetried) {
  const int index = World().index();
  MPI_Comm fresh = MPI_COMM_NULL;
  MPI_Comm_dup(MPI_COMM_WORLD, &fresh);
  const ProcessGroup all =
      ProcessGroup::FromMpiCommunicator(MPI_Comm_c2f(fresh)).value();
  const auto create = [&](absl::Duration timeout) {
    return CreateMpiCommunicators(all, 1, {{.timeout = timeout}});
  };
  const bool is_late = IsLastProcess();
  if (!is_late) {
    EXPECT_ERROR(create(absl::Seconds(1)), kDeadlineExceeded,
                 absl::StrCat("process ", World().size() - 1));
  }
  if (index < 2) {
    ExpectWorks(*MakeDevice(
        1, {.backend = BackendKind::kMpi, .processes = *FirstProcesses(2)}));
  }
  HandleOfANewCommunicator();
  if (is_late) {
    EXPECT_ERROR(create(absl::Minutes(1)), kDeadlineExceeded);
  }
  ASSERT_OK_AND_ASSIGN(const auto ends, create(absl::Minutes(1)));
  EXPECT_OK(ends[0]->Barrier());
}

// MPICH has room for about 2,000 communicators. --gtest_repeat=12 would use it
// up.
TEST_F(MpiTest, FailedDevicesLeaveNoCommunicators) {
  const int before = HandleOfANewCommunicator();
  for (int i = 0; i < 100; ++i) {
    EXPECT_ERROR(MakeDevice(1, Spanning())->Run([](Replica& r) {
      return r.AllReduce(Zeros(r.device(), {DType::kInt32, {r.rank()}}))
          .status();
    }),
                 kInvalidArgument, "shape");
  }
  // The last few may still wait for a goodbye.
  EXPECT_LT(std::abs(HandleOfANewCommunicator() - before), 20);
}

// Each process's two ranks enter MPI's blocking split from different groups.
TEST_F(MpiTest, SplitsOfTwoGroupsDoNotBlockEachOther) {
  EXPECT_OK(MakeDevice(2, Spanning())->Run([](Replica& replica) {
    PARDEV_ASSIGN_OR_RETURN(Replica* const column,
                            replica.Split(replica.local_rank()));
    PARDEV_ASSIGN_OR_RETURN(Communicator* const peers, column->communicator());
    for (int i = 0; i < 30; ++i) {
      PARDEV_ASSIGN_OR_RETURN(const auto pair, peers->Split(peers->rank() / 2));
      PARDEV_RETURN_IF_ERROR(pair->Barrier());
    }
    return absl::OkStatus();
  }));
}

}  // namespace
}  // namespace pardev::testing
