// The failure rules across processes, with no MPI.

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tests/distributed/fixture.h"
#include "tests/support/status_matchers.h"

namespace pardev::internal::distributed {
namespace {

// From five processes on, a vote takes two steps.
class ProtocolTest : public ::testing::TestWithParam<int> {
 protected:
  // Of the last process.
  int last() const { return cluster_.size() - 1; }
  int last_rank() { return cluster_.device(0)->global_size() - 1; }

  Cluster cluster_{GetParam(), absl::Microseconds(200)};
};

INSTANTIATE_TEST_SUITE_P(Processes, ProtocolTest, ::testing::Values(2, 3, 6));

TEST_P(ProtocolTest, AMismatchFailsEveryProcess) {
  for (const absl::Status& result : cluster_.Run([&](Replica& replica) {
         return Sum(replica, 0, replica.rank() == 0 ? 2 : 3);
       })) {
    EXPECT_ERROR(result, kInvalidArgument, "int64[2]", "int64[3]", "rank 0");
  }
  ExpectWorks(cluster_);
}

TEST_P(ProtocolTest, OneReplicasErrorReachesAll) {
  const int culprit = last_rank();
  for (const absl::Status& result : cluster_.Run([&](Replica& replica) {
         return replica.rank() == culprit ? absl::DataLossError("bad batch")
                                          : Sum(replica);
       })) {
    EXPECT_ERROR(result, kDataLoss, "bad batch",
                 absl::StrCat("rank ", culprit));
  }
  ExpectWorks(cluster_);
}

TEST_P(ProtocolTest, AReplicaThatReturnsEarlyIsNamed) {
  for (const absl::Status& result : cluster_.Run([](Replica& replica) {
         return replica.rank() == 0 ? absl::OkStatus() : Sum(replica);
       })) {
    EXPECT_ERROR(result, kFailedPrecondition, "rank 0", "returned without");
  }
  ExpectWorks(cluster_);
}

TEST_P(ProtocolTest, ALateReplicaIsNamed) {
  for (const absl::Status& result : cluster_.Run(
           [](Replica& replica) {
             return replica.rank() == 0 ? AwaitStop(replica) : Sum(replica);
           },
           {.timeout = absl::Milliseconds(500)})) {
    EXPECT_ERROR(result, kDeadlineExceeded, "waiting for rank 0");
  }
  ExpectWorks(cluster_);
}

TEST_P(ProtocolTest, ACancellationInOneProcessReachesAll) {
  for (const absl::Status& result : cluster_.Run([&](Replica& replica) {
         if (replica.rank() == 0) cluster_.device(0)->CancelAll();
         return Sum(replica);
       })) {
    EXPECT_ERROR(result, kCancelled, "process 0");
  }
  ExpectWorks(cluster_);
}

TEST_P(ProtocolTest, SendsInACycleAreADeadlock) {
  for (const absl::Status& result : cluster_.Run([](Replica& replica) {
         PARDEV_ASSIGN_OR_RETURN(Communicator* const peers,
                                 replica.communicator());
         const float value = 0;
         return peers->Send(&value, {}, (replica.rank() + 1) % replica.size());
       })) {
    EXPECT_ERROR(result, kInvalidArgument, "deadlock");
  }
  ExpectWorks(cluster_);
}

TEST_P(ProtocolTest, DifferentExecutionsDoNotPair) {
  InThreads(cluster_.size(), [&](int process) {
    ParallelDevice& device = *cluster_.device(process);
    EXPECT_ERROR(
        process == 0 ? device.Barrier() : device.Run([](Replica& replica) {
          return replica.Barrier();
        }),
        kInvalidArgument, "disagree on the execution");
  });
  ExpectWorks(cluster_);
}

TEST_P(ProtocolTest, AProcessThatHasClosedIsNamed) {
  cluster_.device(last()).reset();
  const std::vector<absl::Status> results =
      cluster_.Run([](Replica& replica) { return Sum(replica); });
  for (int process = 0; process < last(); ++process) {
    EXPECT_ERROR(results[process], kFailedPrecondition,
                 absl::StrCat("process ", last()), "has destroyed");
  }
}

TEST_P(ProtocolTest, ADeathIsAnEventRatherThanATimeout) {
  cluster_.network().KillAfter(last(), 0);
  const CallOptions patient = {.timeout = absl::InfiniteDuration()};
  // In a collective, in a transfer, and in the user's own code.
  for (const auto& work :
       {+[](Replica& replica) { return Sum(replica); },
        +[](Replica& replica) { return PassRound(replica, 0); }, &AwaitStop}) {
    cluster_.device(last()).reset();
    const std::vector<absl::Status> results = cluster_.Run(work, patient);
    for (int process = 0; process < last(); ++process) {
      EXPECT_ERROR(results[process], kUnavailable,
                   absl::StrCat("process ", last()), "has died");
    }
  }
}

TEST_P(ProtocolTest, ASilentProcessIsNamedAndMayComeBack) {
  cluster_.network().SetCutOff(last(), true);
  const std::vector<absl::Status> results =
      cluster_.Run([](Replica& replica) { return Sum(replica); },
                   {.timeout = absl::Milliseconds(300)});
  for (const absl::Status& result : results) {
    EXPECT_ERROR(result, kDeadlineExceeded, "no answer");
  }
  EXPECT_ERROR(results[0], kDeadlineExceeded, absl::StrCat("process ", last()));
  cluster_.network().SetCutOff(last(), false);
  ExpectWorks(cluster_);
}

TEST(JoinTest, AnotherVersionOfTheProtocolIsRefused) {
  ThreadNetwork network(3);
  network.SetVersion(2, 77);
  InThreads(3, [&](int process) {
    EXPECT_ERROR(JoinWith(network, process, 1), kFailedPrecondition,
                 "process 2 has version 77", "same release");
  });
}

TEST(JoinTest, OneProcessesBadOptionFailsAll) {
  ThreadNetwork network(3);
  InThreads(3, [&](int process) {
    EXPECT_ERROR(
        JoinWith(network, process, 1, {.max_pending = process == 1 ? 0 : 8}),
        kInvalidArgument, "process 1", "max_pending");
  });
}

}  // namespace
}  // namespace pardev::internal::distributed
