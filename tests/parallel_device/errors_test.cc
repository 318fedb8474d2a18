// Mismatches and errors: each is reported with its cause, and the device works
// afterwards. The default timeout outlasts the test's, so none of these can
// pass by timing out.

#include <atomic>
#include <cstdint>
#include <functional>
#include <new>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "tests/parallel_device/failure_fixture.h"
#include "tests/parallel_device/fixture.h"

namespace pardev::testing {
namespace {

class ErrorsTest : public FailureTest {
 protected:
  static Part AllReduce(const TensorSpec& spec,
                        Reduction reduction = Reduction::kSum) {
    return [=](Replica& r) {
      return r.AllReduce(Zeros(r.device(), spec), reduction).status();
    };
  }
  static Part AllGather(const TensorSpec& spec) {
    return [=](Replica& r) {
      return r.AllGather(Zeros(r.device(), spec)).status();
    };
  }
  static Part Broadcast(int root) {
    return [=](Replica& r) {
      return r.Broadcast(Zeros(r.device(), Floats({2})), root).status();
    };
  }
  static Part Send(int to) {
    return
        [=](Replica& r) { return r.Send(Zeros(r.device(), Floats({2})), to); };
  }
  static Part Receive(int from, const TensorSpec& spec = Floats({2})) {
    return [=](Replica& r) { return r.Receive(spec, from).status(); };
  }
  static TensorSpec Floats(const Shape& shape) {
    return {DType::kFloat32, shape};
  }
};

TEST_P(ErrorsTest, ShapesThatDiffer) {
  for (const auto& [a, b] : {std::pair<Shape, Shape>{{409600}, {409598}},
                             {{2, 3}, {3, 2}},
                             {{0}, {1}},
                             {{}, {1}},
                             {{1}, {409600}}}) {
    EXPECT_ERROR(RunParts({AllReduce(Floats(a)), AllReduce(Floats(b))}),
                 kInvalidArgument, "shape", ShapeString(a), ShapeString(b),
                 Named("$0"), Named("$1"));
  }
  EXPECT_ERROR(RunParts({AllGather(Floats({2, 3})), AllGather(Floats({2, 4}))}),
               kInvalidArgument, "[2, 3]", "[2, 4]");
  EXPECT_ERROR(RunParts({Send(1), Receive(0, Floats({3}))}), kInvalidArgument,
               Named("($0) called send(float32[2]"),
               Named("($1) called receive(float32[3]"));
}

TEST_P(ErrorsTest, TypesThatDiffer) {
  EXPECT_ERROR(
      RunParts({AllReduce({DType::kFloat32}), AllReduce({DType::kInt32})}),
      kInvalidArgument, "dtype", "(float32", "(int32");
  EXPECT_ERROR(
      RunParts({AllReduce({DType::kFloat16}), AllReduce({DType::kBFloat16})}),
      kInvalidArgument, "dtype", "(float16", "(bfloat16");
}

TEST_P(ErrorsTest, CallsThatDiffer) {
  const Part sum = AllReduce(Floats({2}));
  EXPECT_ERROR(RunParts({sum, AllReduce(Floats({2}), Reduction::kMax)}),
               kInvalidArgument, "sum", "max");
  EXPECT_ERROR(RunParts({Broadcast(0), Broadcast(1)}), kInvalidArgument,
               "root 0", "root 1");
  EXPECT_ERROR(RunParts({sum, sum, Broadcast(0), sum}), kInvalidArgument,
               "all_reduce", Named("rank 2 ($2) called broadcast"));
  EXPECT_ERROR(RunParts({sum, Send(0)}), kInvalidArgument, "all_reduce",
               "send");
  EXPECT_ERROR(RunParts({Receive(1), sum}), kInvalidArgument, "all_reduce",
               "receive");
}

TEST_P(ErrorsTest, GathersAndScattersThatDiffer) {
  const auto gather = [](const Shape& shape, int root) -> Part {
    return [=](Replica& r) {
      return r.Gather(Zeros(r.device(), Floats(shape)), root).status();
    };
  };
  const auto scatter = [](const Shape& shape, int root) -> Part {
    return [=](Replica& r) {
      return r.Scatter(Zeros(r.device(), Floats(shape)), root).status();
    };
  };
  EXPECT_ERROR(RunParts({gather({2}, 0), gather({2}, 1)}), kInvalidArgument,
               "gather", "root 0", "root 1");
  EXPECT_ERROR(RunParts({gather({1, 2}, 0), gather({1, 3}, 0)}),
               kInvalidArgument, "[1, 2]", "[1, 3]");
  EXPECT_ERROR(RunParts({gather({2}, 0), AllGather(Floats({2}))}),
               kInvalidArgument, "called gather", "called all_gather");
  EXPECT_ERROR(RunParts({scatter({2}, 0), scatter({2}, 1)}), kInvalidArgument,
               "scatter", "root 0", "root 1");
  EXPECT_ERROR(RunParts({scatter({4}, 0), scatter({2}, 0)}), kInvalidArgument,
               "[4]", "[2]");
  EXPECT_ERROR(RunParts({scatter({2}, 0), scatter({}, 0)}), kInvalidArgument,
               "scalar", Named("$1"));
}

TEST_P(ErrorsTest, UnevenRowsThatDoNotFit) {
  using Rows = std::vector<int64_t>;
  const auto sends = [](const Shape& shape, const Rows& rows) -> Part {
    return [=](Replica& r) {
      return r.AllToAllUneven(Zeros(r.device(), Floats(shape)), rows).status();
    };
  };
  const Part good = sends({3, 2}, {1, 2});
  EXPECT_ERROR(RunParts({good, sends({3, 2}, {1, 1})}), kInvalidArgument,
               "adds up to 2", Named("$1"));
  EXPECT_ERROR(RunParts({good, sends({3, 2}, {3})}), kInvalidArgument,
               "2 ranks");
  EXPECT_ERROR(RunParts({good, sends({3, 2}, {4, -1})}), kInvalidArgument,
               "-1");
  EXPECT_ERROR(RunParts({good, sends({3, 5}, {1, 2})}), kInvalidArgument,
               "[3, 2]", "[3, 5]");

  // Each sends one row to each.
  const auto expects = [&](const Rows& rows) -> Part {
    return [&, rows](Replica& r) {
      const Tensor input = RawBuffer(r.rank(), {7, 7});
      const Tensor output = RawBuffer(r.rank(), {-1, -1, -1});
      absl::Status status = r.communicator().value()->AllToAllUneven(
          input->data(), Writable(output), {DType::kInt32, {2}}, {1, 1}, rows);
      EXPECT_EQ(ToVector<int32_t>(output).value(), std::vector(3, -1));
      return status;
    };
  };
  EXPECT_ERROR(RunParts({expects({1, 1}), expects({2, 1})}), kInvalidArgument,
               "sends 1", "expects 2", "AllToAllRows");
}

TEST_P(ErrorsTest, ListsThatDifferWriteNothing) {
  // All lists begin with the same tensor. A root makes it a broadcast.
  const auto list = [&](const std::vector<Operand>& rest,
                        int root = -1) -> Part {
    return [&, rest, root](Replica& r) {
      const std::vector<int32_t> before(4, r.rank() + 1);
      const Tensor data = RawBuffer(r.rank(), before);
      auto* const first = static_cast<int32_t*>(Writable(data));
      std::vector<Operand> operands = {{first, first, {DType::kInt32}}};
      for (const Operand& other : rest) {
        operands.push_back({first + 1, first + 1, other.spec, other.name});
      }
      Communicator& peers = *r.communicator().value();
      absl::Status status = root < 0 ? peers.AllReduceMany(operands)
                                     : peers.BroadcastMany(operands, root);
      EXPECT_EQ(ToVector<int32_t>(data).value(), before);
      return status;
    };
  };
  const Operand bias = {.spec = Floats({2}), .name = "bias"};
  for (const Operand& other :
       {Operand{.spec = Floats({3}), .name = "bias"},
        Operand{.spec = {DType::kInt32, {2}}, .name = "bias"},
        Operand{.spec = Floats({2}), .name = "gain"}}) {
    EXPECT_ERROR(RunParts({list({bias}), list({other})}), kInvalidArgument,
                 "disagree on tensor 1");
  }
  EXPECT_ERROR(RunParts({list({bias}), list({})}), kInvalidArgument,
               "2 tensors", "1 tensor");
  EXPECT_ERROR(
      RunParts({list({bias}), list({{.spec = Floats({-1}), .name = "gain"}})}),
      kInvalidArgument, "tensor 1 (gain)");
  EXPECT_ERROR(RunParts({list({bias}, 0), list({bias}, 1)}), kInvalidArgument,
               "root");
  EXPECT_ERROR(RunParts({list({bias}), list({bias}, 1)}), kInvalidArgument,
               "all_reduce", "broadcast");
}

TEST_P(ErrorsTest, TransfersThatWaitForEachOther) {
  EXPECT_ERROR(RunParts({Send(1), Send(2), Send(0)}), kInvalidArgument,
               "deadlock", "SendReceive");
  EXPECT_ERROR(RunParts({Receive(1), Receive(0)}), kInvalidArgument,
               "deadlock");
  EXPECT_ERROR(RunParts({Send(0)}), kInvalidArgument, "deadlock");
}

TEST_P(ErrorsTest, ABadArgumentOnOneReplica) {
  const Part sum = AllReduce(Floats({2}));
  EXPECT_ERROR(RunParts({sum, AllReduce(Floats({2}), Reduction::kXor)}),
               kInvalidArgument, "xor", "float32", Named("$1"));
  EXPECT_ERROR(RunParts({Broadcast(2), Broadcast(0)}), kInvalidArgument,
               "no rank 2", Named("$0"));
  float data[4] = {};
  const auto raw = [](const void* input, void* output) -> Part {
    return [=](Replica& r) {
      return r.communicator().value()->AllReduce(input, output, Floats({2}));
    };
  };
  EXPECT_ERROR(RunParts({sum, raw(nullptr, data)}), kInvalidArgument, "null");
  EXPECT_ERROR(RunParts({sum, raw(data, data + 1)}), kInvalidArgument,
               "overlap");
  EXPECT_ERROR(RunParts({sum, raw(reinterpret_cast<char*>(data) + 1, data)}),
               kInvalidArgument, "aligned");
}

TEST_P(ErrorsTest, AnAllGatherWithTheWrongRowsWritesNothing) {
  const Tensor outputs[2] = {RawBuffer(0, std::vector(4, -1)),
                             RawBuffer(1, std::vector(4, -1))};
  const Part gather = [&](Replica& r) {
    const Tensor input = RawBuffer(r.rank(), {7, 7});
    return r.communicator().value()->AllGather(input->data(),
                                               Writable(outputs[r.rank()]),
                                               {DType::kInt32, {r.rank() + 1}});
  };
  EXPECT_ERROR(RunParts({gather, gather}), kInvalidArgument, "int32[1]",
               "int32[2]", "AllGatherRows");
  for (const Tensor& output : outputs) {
    EXPECT_EQ(ToVector<int32_t>(output).value(), std::vector(4, -1));
  }
}

TEST_P(ErrorsTest, AFailedInPlaceCallLeavesItsInput) {
  const TensorSpec spec = {DType::kInt32, {100000}};
  const Tensor data = RawBuffer(0, std::vector(100000, 1));
  const Part in_place = [&](Replica& r) {
    return r.communicator().value()->AllReduce(data->data(), Writable(data),
                                               spec);
  };
  EXPECT_ERROR(RunParts({in_place, AllReduce(spec, Reduction::kMin)}),
               kInvalidArgument, "reduction");
  EXPECT_EQ(ToVector<int32_t>(data).value(), std::vector(100000, 1));
}

TEST_P(ErrorsTest, EachDeviceInTurnFailsAnAssertion) {
  for (int culprit = 0; culprit < 4; ++culprit) {
    std::atomic<int> waiting = 0;
    std::vector<Part> parts(4, [&](Replica& r) {
      ++waiting;
      return r.Barrier();
    });
    parts[culprit] = [&](Replica& r) {
      WaitUntil([&] { return waiting == 3; });
      return r.Execute({"Assert"}, {MakeScalar(r.device(), false).value()})
          .status();
    };
    const absl::Status status = RunParts(parts);
    EXPECT_ERROR(status, kInvalidArgument, "assertion failed");
    EXPECT_THAT(
        std::string(status.message()),
        ::testing::StartsWith(absl::StrCat("Run on rank ", culprit, " (",
                                           Component(culprit)->name(), ")")));
  }
}

TEST_P(ErrorsTest, ClosuresThatThrow) {
  const Part thrower = [](Replica&) -> absl::Status {
    throw std::runtime_error("out of cheese");
  };
  EXPECT_ERROR(RunParts({AllReduce(Floats({2})), thrower}), kUnknown,
               "out of cheese", Named("$1"));
  EXPECT_ERROR(RunParts({thrower, thrower, thrower}), kUnknown,
               "out of cheese");
  EXPECT_ERROR(RunParts({[](Replica&) -> absl::Status { throw 7; }}), kUnknown,
               "exception");
  EXPECT_ERROR(
      RunParts({[](Replica&) -> absl::Status { throw std::bad_alloc(); }}),
      kResourceExhausted, "memory");
}

TEST_P(ErrorsTest, AReplicaThatReturnsWithoutTheCall) {
  const Part sum = AllReduce(Floats({2}));
  EXPECT_ERROR(RunParts({sum, DoNothing}), kFailedPrecondition,
               Named("rank 1 ($1) returned without"));
  // A slow replica of lower rank does not delay the error.
  EXPECT_ERROR(RunParts({sum, AwaitStop, DoNothing}), kFailedPrecondition,
               Named("rank 2 ($2) returned without"));
  EXPECT_ERROR(RunParts({DoNothing, Send(0)}), kFailedPrecondition,
               Named("rank 0 ($0) returned without"));
  EXPECT_ERROR(RunParts({Receive(1), DoNothing}), kFailedPrecondition,
               Named("rank 1 ($1) returned without"));
}

TEST_P(ErrorsTest, ASkippedCallIsNotPairedWithTheNextExecutions) {
  const auto device = MakeDevice(2);
  const Tensor x = PackValues(*device, {{1}, {2}});
  std::atomic<bool> rank_0_moved_on = false;
  Execution first = device->StartRun([&](Replica& r) {
    if (r.rank() == 0) return absl::OkStatus();
    WaitUntil([&] { return rank_0_moved_on.load(); });
    return r.AllReduce(x).status();
  });
  Execution second =
      device->StartRunAndPack([&](Replica& r) -> absl::StatusOr<Tensors> {
        rank_0_moved_on = true;
        return Tensors{r.AllReduce(x).value()};
      });
  EXPECT_ERROR(first.Join(), kFailedPrecondition,
               Named("($0) returned without"));
  EXPECT_EQ(ValuesOf(second.Join().value()[0]), Values(2, {3}));
}

TEST_P(ErrorsTest, IgnoringAFailedCallDoesNotHideIt) {
  const auto careless = [](const Part& first) -> Part {
    return [=](Replica& r) {
      EXPECT_FALSE(first(r).ok());
      EXPECT_FALSE(r.Barrier().ok());
      return absl::OkStatus();
    };
  };
  EXPECT_ERROR(RunParts({careless(Broadcast(0)), careless(Broadcast(1))}),
               kInvalidArgument, "root");
  // This one fails before it reaches the communicator.
  const Part too_large = Receive(0, {DType::kFloat64, {kMaxElements}});
  EXPECT_ERROR(RunParts({careless(Broadcast(0)), careless(too_large)}),
               kResourceExhausted, Named("$1"));
}

TEST_P(ErrorsTest, AnOpThatFailsBeforeItsCollectiveIsNotPairedWithTheNext) {
  const Op sum = {"CollectiveReduce"};
  const Op bad_sum = {"CollectiveReduce", {{"group_size", 9}}};
  const Op bad_step = {"ApplyMomentum", {{"synchronized", true}}};
  const auto runs = [](const std::vector<Op>& ops) -> Part {
    return [=](Replica& r) {
      for (const Op& op : ops) {
        EXPECT_FALSE(r.Execute(op, {Zeros(r.device(), {})}).ok());
      }
      return absl::OkStatus();
    };
  };
  EXPECT_ERROR(RunParts({runs({sum}), runs({bad_sum, sum})}), kInvalidArgument,
               Named("$1"), "group_size");
  EXPECT_ERROR(RunParts({runs({sum}), runs({bad_step, sum})}), kInvalidArgument,
               Named("$1"), "ApplyMomentum");
}

TEST_P(ErrorsTest, AnOpsErrorNamesItOnce) {
  const auto device = MakeDevice(1);
  EXPECT_EQ(device->Execute({"Assert"}, {Zeros(*device, {DType::kBool})})
                .status()
                .message(),
            Named("rank 0 ($0): Assert: assertion failed"));
}

TEST_P(ErrorsTest, ARealErrorOutranksAnEarlierCancellation) {
  std::atomic<bool> started = false;
  const Part cancelled = [&](Replica&) {
    WaitUntil([&] { return started.load(); });
    return absl::CancelledError("gave up");
  };
  const Part broken = [&](Replica& r) {
    started = true;
    EXPECT_OK(AwaitStop(r));
    absl::Status error = absl::DataLossError("the real cause");
    error.SetPayload("detail", absl::Cord("kept"));
    return error;
  };
  const absl::Status status = RunParts({cancelled, broken});
  EXPECT_ERROR(status, kDataLoss, "the real cause", Named("$1"));
  EXPECT_EQ(status.GetPayload("detail"), "kept");
}

TEST_P(ErrorsTest, TheFirstRealErrorStays) {
  const Part second = [](Replica& r) {
    EXPECT_OK(AwaitStop(r));
    return absl::InternalError("a consequence");
  };
  const Part first = [](Replica&) { return absl::DataLossError("the cause"); };
  EXPECT_ERROR(RunParts({second, first}), kDataLoss, "the cause");
}

TEST(CommunicatorTest, AbortIsFinalAndADestroyedRankFailsItsPeers) {
  ASSERT_OK_AND_ASSIGN(auto aborted, CreateSharedMemoryCommunicators(2));
  aborted[0]->Abort(absl::DataLossError("enough"));
  EXPECT_ERROR(aborted[1]->Barrier(), kDataLoss, "enough");
  EXPECT_ERROR(aborted[0]->status(), kDataLoss, "enough");

  ASSERT_OK_AND_ASSIGN(
      auto pair, CreateSharedMemoryCommunicators(2, {.names = {"a", "b"}}));
  pair[1].reset();
  EXPECT_ERROR(pair[0]->Barrier(), kFailedPrecondition, "rank 1 (b)");
  EXPECT_ERROR(CreateSharedMemoryCommunicators(0), kInvalidArgument, "limit");
}

INSTANTIATE_TEST_SUITE_P(On, ErrorsTest, ::testing::ValuesIn(Layouts()),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace pardev::testing
