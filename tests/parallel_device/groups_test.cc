// Split: who is in which group, and how a failure in one reaches the others.
// Ranks share no variable, so these run across processes too.

#include <cstdint>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "tests/parallel_device/failure_fixture.h"
#include "tests/parallel_device/fixture.h"
#include "tests/parallel_device/random_program.h"

namespace pardev::testing {
namespace {

class GroupsTest : public FailureTest {
 protected:
  using Ints = std::vector<int32_t>;

  static Tensor Of(Replica& r, const Ints& values) {
    return MakeTensor<int32_t>(r.device(), values).value();
  }
  static Ints Read(const absl::StatusOr<Tensor>& tensor) {
    return ToVector<int32_t>(tensor.value()).value();
  }

  // Checks that `group` consists of these ranks of `r`'s, in this order.
  static void ExpectMembers(Replica& r, Replica& group, const Ints& ranks) {
    EXPECT_EQ(Read(group.AllGather(Of(r, {r.rank()}))), ranks);
    EXPECT_EQ(group.size(), ranks.size());
    EXPECT_EQ(ranks.at(group.rank()), r.rank());
    EXPECT_EQ(group.local_rank(), r.local_rank());
  }

  // On a 2x2 mesh, rank 3 does `fault` with its row. Rank 2 waits for it there,
  // rank 1 in their column, and rank 0 for rank 1.
  absl::Status RunMeshWith(const Part& fault, const CallOptions& options = {}) {
    const Part part = [&](Replica& r) {
      PARDEV_ASSIGN_OR_RETURN(Replica* const row, r.Split(r.rank() / 2));
      PARDEV_ASSIGN_OR_RETURN(Replica* const column, r.Split(r.rank() % 2));
      if (r.rank() == 3) return fault(*row);
      absl::Status status = (r.rank() == 1 ? column : row)->Barrier();
      EXPECT_FALSE(status.ok());
      return status;
    };
    return RunParts(std::vector(4, part), options);
  }
};

TEST_P(GroupsTest, AMeshOfRowsAndColumns) {
  EXPECT_OK(RunParts(std::vector<Part>(4, [](Replica& r) {
    const int y = r.rank() / 2;
    const int x = r.rank() % 2;
    Replica& row = *r.Split(y).value();
    Replica& column = *r.Split(x).value();
    ExpectMembers(r, row, {2 * y, (2 * y) + 1});
    ExpectMembers(r, column, {x, x + 2});
    for (const int count : {1, 70000}) {
      const Tensor own = Of(r, Ints(count, 1 << r.rank()));
      EXPECT_TRUE(Read(column.AllReduce(row.AllReduce(own).value())) ==
                  Ints(count, 15));
      EXPECT_TRUE(Read(column.SendReceive(own, 1 - y, 1 - y)) ==
                  Ints(count, 1 << (r.rank() ^ 2)));
    }
    // The rows need not make the same calls.
    return y == 0 ? row.Barrier() : absl::OkStatus();
  })));
}

TEST_P(GroupsTest, KeysNegativeColorsAndNesting) {
  EXPECT_OK(RunParts(std::vector<Part>(4, [](Replica& r) {
    Replica& reversed = *r.Split(7, -r.rank()).value();
    ExpectMembers(r, reversed, {3, 2, 1, 0});
    ExpectMembers(r, *r.Split(0, r.rank() < 2 ? 1 : 0).value(), {2, 3, 0, 1});
    ExpectMembers(r, *r.Split(r.rank()).value(), {r.rank()});
    EXPECT_EQ(r.Split(-1).value(), nullptr);

    Replica* const three = reversed.Split(r.rank() == 1 ? -5 : 0).value();
    EXPECT_EQ(three == nullptr, r.rank() == 1);
    if (three != nullptr) {
      ExpectMembers(r, *three, {3, 2, 0});
      ExpectMembers(r, *three->Split(three->rank() % 2).value(),
                    r.rank() == 2 ? Ints{2} : Ints{3, 0});
    }
    return r.Barrier();
  })));
}

TEST_P(GroupsTest, AProcessesRanksMustBeConsecutive) {
  const absl::Status status = RunParts(std::vector<Part>(4, [](Replica& r) {
    PARDEV_ASSIGN_OR_RETURN(Replica* const mixed, r.Split(0, r.rank() % 2));
    ExpectMembers(r, *mixed, {0, 2, 1, 3});
    return absl::OkStatus();
  }));
  const auto device = MakeDevice(4);
  if (device->size() == 4 || device->options().processes.size() == 4) {
    EXPECT_OK(status);
  } else {
    EXPECT_ERROR(status, kInvalidArgument,
                 "keep each process's ranks together");
  }
}

TEST_P(GroupsTest, MovesOfTensorsInAGroupAndInTheWhole) {
  EXPECT_OK(RunParts(std::vector<Part>(3, [](Replica& whole) {
    for (Replica* r : {&whole, whole.Split(0, -whole.rank()).value()}) {
      const int rank = r->rank();
      const Tensor own = Of(*r, Ints(rank, rank));
      EXPECT_EQ(Read(r->Gather(own, 1)),
                (rank == 1 ? Ints{1, 2, 2} : Read(own)));
      const Tensor four = Of(*r, {rank, 10, 20, 30});
      EXPECT_EQ(Read(r->Scatter(four, 2)), (Values{{2, 10}, {20}, {30}}[rank]));
      EXPECT_EQ(
          Read(r->AllToAllUneven(four, {rank, 0, 4 - rank})),
          (Values{{1, 2, 10}, {}, {0, 10, 20, 30, 10, 20, 30, 20, 30}}[rank]));
      const Tensors list = {four, Of(*r, {-rank})};
      const Tensors sums = r->AllReduceMany(list).value();
      EXPECT_EQ(Read(sums.at(0)), (Ints{3, 30, 60, 90}));
      EXPECT_EQ(Read(sums.at(1)), Ints{-3});
      EXPECT_EQ(Read(r->BroadcastMany(list, 2).value().at(1)), Ints{-2});
    }
    return absl::OkStatus();
  })));
}

TEST_P(GroupsTest, AFailureInOneGroupReachesEveryWaiter) {
  EXPECT_ERROR(
      RunMeshWith([](Replica&) { return absl::DataLossError("the cause"); }),
      kDataLoss, "the cause", "rank 3");
  const absl::Status early = RunMeshWith(DoNothing);
  EXPECT_ERROR(early, kFailedPrecondition, "without joining");
  // Another process names the one that has the rank.
  EXPECT_THAT(std::string(early.message()),
              ::testing::ContainsRegex("rank 3|ranks 2 to 3"));
  EXPECT_ERROR(RunMeshWith([](Replica& row) {
                 return row.AllReduce(Of(row, {1})).status();
               }),
               kInvalidArgument, "all_reduce", "barrier");
  EXPECT_ERROR(
      RunMeshWith([](Replica& row) {
        row.communicator().value()->Abort(absl::DataLossError("enough"));
        return AwaitStop(row);
      }),
      kDataLoss, "enough");
  const std::stop_source source;
  EXPECT_ERROR(RunMeshWith(
                   [&](Replica& row) {
                     source.request_stop();
                     return AwaitStop(row);
                   },
                   {.stop_token = source.get_token()}),
               kCancelled);
}

// The first to time out may be rank 0, which knows only that it lacks rank 1.
TEST_P(GroupsTest, ATimeoutInOneGroupReachesEveryWaiter) {
  const absl::Status status =
      RunMeshWith(AwaitStop, {.timeout = absl::Seconds(1)});
  EXPECT_ERROR(status, kDeadlineExceeded, "barrier");
  EXPECT_THAT(std::string(status.message()),
              ::testing::ContainsRegex(
                  "waiting for rank 1 .rank [13] before the split"));
}

TEST_P(GroupsTest, ASplitIsACollective) {
  const Part split = [](Replica& r) { return r.Split(0).status(); };
  EXPECT_ERROR(RunParts({split, &Replica::Barrier}), kInvalidArgument, "split",
               "barrier");
  EXPECT_ERROR(RunParts({split, DoNothing}), kFailedPrecondition,
               Named("rank 1 ($1) returned without"));
}

TEST_P(GroupsTest, RandomProgramsGetTheFaultThatWasDrawn) {
  const auto device = MakeDevice(4);
  for (int i = 0; i < 36; ++i) {
    const int seed = (36 * GTEST_FLAG_GET(random_seed)) + i;
    const RandomProgram program(seed);
    const absl::Status status = device->Run(program);
    EXPECT_EQ(status.code(), program.outcome())
        << "seed " << seed << ": " << status;
  }
}

INSTANTIATE_TEST_SUITE_P(On, GroupsTest, ::testing::ValuesIn(Layouts()),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace pardev::testing
