// Started collectives and transfers. Ranks share no variable, so these run
// across processes too.

#include <cstdint>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "tests/parallel_device/failure_fixture.h"
#include "tests/parallel_device/fixture.h"

namespace pardev::testing {
namespace {

class StartedTest : public FailureTest {
 protected:
  using Ints = std::vector<int32_t>;

  struct Me {
    Replica& replica;
    Communicator& peers;  // Over host memory: on GPUs, a group from Split.
    Communicator& side;   // The same ranks, to order their steps.
    int rank;
  };

  static constexpr int kLarge = 700001;  // Several pieces between processes.

  static TensorSpec SpecOf(const Ints& data) {
    return {DType::kInt32, {std::ssize(data)}};
  }
  static Request Sum(Communicator& peers, Ints& data) {
    return peers.StartAllReduce(data.data(), data.data(), SpecOf(data));
  }
  static Request Send(Me& me, const Ints& data, int to, int tag = 0) {
    return me.peers.StartSend(data.data(), SpecOf(data), to, tag);
  }
  static Request Receive(Me& me, Ints& data, int from, int tag = 0) {
    return me.peers.StartReceive(data.data(), SpecOf(data), from, tag);
  }

  absl::Status OnRanks(int size, const std::function<absl::Status(Me&)>& body,
                       const CallOptions& options = {}) {
    const Part part = [&](Replica& r) {
      PARDEV_ASSIGN_OR_RETURN(Communicator* peers, r.communicator());
      if (peers->uses_gpu_memory()) peers = *r.Split(0).value()->communicator();
      PARDEV_ASSIGN_OR_RETURN(Replica* const side, r.Split(0));
      Me me = {r, *peers, **side->communicator(), r.rank()};
      return body(me);
    };
    return RunParts(std::vector(size, part), options);
  }
};

TEST_P(StartedTest, CallsRunInOrderAndABlockingOneComesAfter) {
  EXPECT_OK(OnRanks(3, [](Me& me) {
    Ints data(5000, me.rank);
    std::vector<Request> requests;
    requests.reserve(305);
    for (int i = 0; i < 5; ++i) requests.push_back(Sum(me.peers, data));
    // More than the queue holds.
    Ints order;
    for (int i = 0; i < 300; ++i) {
      requests.push_back(me.peers.Start([&order, i](Communicator&) {
        EXPECT_EQ(order.size(), i);
        order.push_back(i);
        return absl::OkStatus();
      }));
    }
    EXPECT_OK(me.peers.AllReduce(data.data(), data.data(), SpecOf(data)));
    for (const Request& request : requests) {
      EXPECT_TRUE(request.WaitFor(absl::ZeroDuration()));
      EXPECT_OK(request.Wait());
      request.Cancel();  // Too late to matter.
    }
    EXPECT_EQ(data, Ints(5000, 729));
    return me.peers.Barrier();
  }));
}

TEST_P(StartedTest, TheCallerGoesOnAndAnyThreadMayWait) {
  EXPECT_OK(OnRanks(2, [](Me& me) {
    Ints data(kLarge, me.rank + 1);
    if (me.rank == 1) {
      PARDEV_RETURN_IF_ERROR(me.side.Barrier());
      PARDEV_RETURN_IF_ERROR(
          me.peers.AllReduce(data.data(), data.data(), SpecOf(data)));
      return me.side.Barrier();
    }
    const Request request = Sum(me.peers, data);
    const std::jthread waiter([&] { EXPECT_OK(request.Wait()); });
    EXPECT_FALSE(request.WaitFor(absl::ZeroDuration()));
    EXPECT_FALSE(request.WaitFor(absl::Milliseconds(5)));
    EXPECT_OK(me.side.Barrier());
    EXPECT_OK(me.side.Barrier());  // The peer has its result by now.
    WaitUntil([&] { return request.WaitFor(absl::ZeroDuration()); });
    EXPECT_TRUE(data == Ints(kLarge, 3));
    return request.Wait();
  }));
}

TEST_P(StartedTest, CancellingOrDroppingFailsEveryRank) {
  for (int way = 0; way < 6; ++way) {
    EXPECT_ERROR(OnRanks(2,
                         [&](Me& me) {
                           if (me.rank == 1) return me.side.Barrier();
                           Ints data(3000);
                           const Request request =
                               way % 3 == 0   ? Sum(me.peers, data)
                               : way % 3 == 1 ? Send(me, data, 1)
                                              : Receive(me, data, kAnySource);
                           if (way < 3) return absl::OkStatus();
                           request.Cancel();
                           EXPECT_ERROR(request.Wait(), kCancelled);
                           EXPECT_ERROR(Sum(me.peers, data).Wait(), kCancelled);
                           return absl::OkStatus();
                         }),
                 kCancelled, "cancelled, or dropped")
        << "way " << way;
  }
}

TEST_P(StartedTest, AReturnWaitsForWhatWasStarted) {
  // Each rank's outlive its closure.
  Ints sums[2] = {Ints(kLarge, 1), Ints(kLarge, 2)};
  Ints messages[2] = {Ints(kLarge, 5), Ints(kLarge, 0)};
  std::vector<Request> requests[2];
  EXPECT_OK(OnRanks(2, [&](Me& me) {
    Ints& message = messages[me.rank];
    requests[me.rank].push_back(Sum(me.peers, sums[me.rank]));
    requests[me.rank].push_back(me.rank == 0 ? Send(me, message, 1)
                                             : Receive(me, message, 0));
    return absl::OkStatus();
  }));
  for (int rank = 0; rank < 2; ++rank) {
    for (const Request& request : requests[rank]) {
      EXPECT_TRUE(request.WaitFor(absl::ZeroDuration()));
      EXPECT_OK(request.Wait());
      EXPECT_TRUE(sums[rank] == Ints(kLarge, 3) &&
                  messages[rank] == Ints(kLarge, 5));
    }
  }
}

TEST_P(StartedTest, AnErrorInStartedWorkFailsWhatFollows) {
  EXPECT_ERROR(OnRanks(2,
                       [](Me& me) {
                         Ints data = {1};
                         if (me.rank == 0) return Sum(me.peers, data).Wait();
                         const Request broken =
                             me.peers.Start([](Communicator&) {
                               return absl::DataLossError("the cause");
                             });
                         EXPECT_ERROR(Sum(me.peers, data).Wait(), kDataLoss,
                                      "the cause");
                         return absl::OkStatus();
                       }),
               kDataLoss, "the cause");
  EXPECT_ERROR(OnRanks(2,
                       [](Me& me) {
                         Ints data(me.rank + 1);
                         return Sum(me.peers, data).Wait();
                       }),
               kInvalidArgument, "int32[1]", "int32[2]");
}

TEST_P(StartedTest, TagsMatchOutOfOrderAndEqualOnesInOrder) {
  EXPECT_OK(OnRanks(2, [](Me& me) {
    constexpr int kCount = 100;
    Values messages(kCount);
    std::vector<Request> requests;
    for (int i = 0; i < kCount; ++i) {
      // The receiver takes the last tag first.
      const int n = me.rank == 0 ? i : ((9 - (i / 10)) * 10) + (i % 10);
      messages[n].assign(n * n, me.rank == 0 ? n : -1);
      requests.push_back(me.rank == 0 ? Send(me, messages[n], 1, n / 10)
                                      : Receive(me, messages[n], 0, n / 10));
    }
    for (const Request& request : requests) EXPECT_OK(request.Wait());
    for (int n = 0; n < kCount; ++n)
      EXPECT_TRUE(messages[n] == Ints(n * n, n)) << n;
    return absl::OkStatus();
  }));
}

TEST_P(StartedTest, AnySourceTakesEachSenderOnceAndItselfToo) {
  EXPECT_OK(OnRanks(4, [](Me& me) {
    const Ints own(3000, me.rank);
    const Request send = Send(me, own, 1, 7);
    int seen = 0;
    for (int i = 0; me.rank == 1 && i < 4; ++i) {
      Ints data(3000, -1);
      const Request receive = Receive(me, data, kAnySource, 7);
      PARDEV_RETURN_IF_ERROR(receive.Wait());
      EXPECT_EQ(data, Ints(3000, receive.source()));
      seen |= 1 << receive.source();
    }
    EXPECT_EQ(seen, me.rank == 1 ? 15 : 0);
    return send.Wait();
  }));
}

TEST_P(StartedTest, RingsOfLargeMessagesWithEverySendFirst) {
  for (const int size : {1, 2, 3}) {
    EXPECT_OK(OnRanks(size, [&](Me& me) {
      const int from = (me.rank + size - 1) % size;
      const Ints own(kLarge, me.rank);
      Ints data(kLarge, -1);
      const Request send = Send(me, own, (me.rank + 1) % size);
      const Request receive = Receive(me, data, from);
      EXPECT_OK(send.Wait());
      EXPECT_OK(receive.Wait());
      EXPECT_TRUE(data == Ints(kLarge, from));
      return absl::OkStatus();
    }));
  }
}

TEST_P(StartedTest, ATransferGoesOnWhileItsOwnerComputesOrIsInACollective) {
  for (int way = 0; way < 4; ++way) {
    const int owner = way % 2;
    EXPECT_ERROR(
        OnRanks(2,
                [&](Me& me) {
                  Ints data(kLarge, me.rank == 0 ? 5 : -1);
                  if (me.rank == owner) {
                    const Request request =
                        owner == 0 ? Send(me, data, 1) : Receive(me, data, 0);
                    PARDEV_RETURN_IF_ERROR(me.side.Barrier());
                    return way < 2 ? AwaitStop(me.replica) : me.peers.Barrier();
                  }
                  PARDEV_RETURN_IF_ERROR(me.side.Barrier());
                  PARDEV_RETURN_IF_ERROR(
                      owner == 0
                          ? me.peers.Receive(data.data(), SpecOf(data), 0)
                          : me.peers.Send(data.data(), SpecOf(data), 1));
                  EXPECT_TRUE(data == Ints(kLarge, 5));
                  return absl::AbortedError("it has arrived");
                }),
        kAborted, "it has arrived")
        << "way " << way;
  }
}

TEST_P(StartedTest, TransfersThatCannotMatch) {
  const auto receive = [&](int from, int tag, bool peer_sends) {
    return OnRanks(2, [&](Me& me) {
      Ints data(2 + me.rank, me.rank);
      if (me.rank == 0)
        return peer_sends ? Send(me, data, 1, 4).Wait() : absl::OkStatus();
      absl::Status status = Receive(me, data, from, tag).Wait();
      EXPECT_EQ(data, Ints(3, 1));
      return status;
    });
  };
  EXPECT_ERROR(receive(0, 4, true), kInvalidArgument, "send(int32[2]",
               "receive(int32[3]", "tag 4");
  EXPECT_ERROR(receive(kAnySource, 4, true), kInvalidArgument, "int32[2]",
               "int32[3]");
  EXPECT_ERROR(receive(0, -1, true), kInvalidArgument, "tag is -1");
  EXPECT_ERROR(receive(2, 4, true), kInvalidArgument, "no rank 2");
  EXPECT_ERROR(receive(0, 4, false), kFailedPrecondition, "rank 0", "without");
}

TEST_P(StartedTest, ATransferWithAnotherTagTimesOut) {
  EXPECT_ERROR(OnRanks(2,
                       [](Me& me) {
                         Ints data = {1};
                         return me.rank == 0 ? Send(me, data, 1, 1).Wait()
                                             : Receive(me, data, 0, 2).Wait();
                       },
                       {.timeout = absl::Seconds(1)}),
               kDeadlineExceeded, "tag");
}

TEST_P(StartedTest, RequestsOwnTheirTensors) {
  EXPECT_OK(RunParts(std::vector<Part>(2, [](Replica& r) {
    const auto own = [&] {
      return MakeTensor<int32_t>(r.device(), Ints(3000, r.rank() + 1)).value();
    };
    const auto read = [](TensorRequest& request) {
      return ToVector<int32_t>(request.Wait().value().at(0)).value();
    };
    Replica& group = *r.Split(0).value();
    TensorRequest sum = r.StartAllReduce(own());
    if (r.device().traits().cuda_device) {
      EXPECT_TRUE(sum.WaitFor(absl::ZeroDuration()));
    }
    TensorRequest send = group.StartSend(own(), 1 - r.rank(), 3);
    TensorRequest receive =
        group.StartReceive({DType::kInt32, {3000}}, kAnySource, 3);
    EXPECT_EQ(read(receive), Ints(3000, 2 - r.rank()));
    EXPECT_EQ(read(receive), Ints(3000, 2 - r.rank()));
    EXPECT_EQ(receive.source(), 1 - r.rank());
    EXPECT_EQ(read(sum), Ints(3000, 3));
    EXPECT_TRUE(send.Wait().value().empty());
    return absl::OkStatus();
  })));
}

TEST_P(StartedTest, OnlyHostMemoryCanBeInAStartedTransfer) {
  const absl::Status status = RunParts(
      {[](Replica& r) {
         return r.StartSend(Zeros(r.device(), {}), 1).Wait().status();
       },
       [](Replica& r) { return r.StartReceive({}, 0).Wait().status(); }});
  if (GetParam().backend == BackendKind::kSharedMemory) {
    EXPECT_OK(status);
  } else {
    EXPECT_ERROR(status, kUnimplemented, "Split");
  }
}

INSTANTIATE_TEST_SUITE_P(On, StartedTest, ::testing::ValuesIn(Layouts()),
                         ::testing::PrintToStringParamName());

TEST_P(StartedTest, AClosuresErrorOutranksTheCallThatItDrops) {
  for (const bool fails : {true, false}) {
    const Part drop = [fails](Replica& replica) {
      PARDEV_ASSIGN_OR_RETURN(Replica* const group, replica.Split(0));
      if (replica.rank() == 1) return replica.Barrier();
      {
        const TensorRequest dropped = group->StartReceive({DType::kInt32}, 1);
      }
      absl::SleepFor(absl::Milliseconds(20));
      return fails ? absl::DataLossError("the cause") : absl::OkStatus();
    };
    EXPECT_EQ(
        RunParts({drop, drop}).code(),
        fails ? absl::StatusCode::kDataLoss : absl::StatusCode::kCancelled);
  }
}

TEST_P(StartedTest, TooManyUnmatchedTransfersAreRefused) {
  EXPECT_ERROR(
      OnRanks(2,
              [](Me& me) {
                if (me.rank == 1) return me.side.Barrier();
                Ints none;
                std::vector<Request> requests;
                while (requests.size() < 10000 && me.peers.status().ok())
                  requests.push_back(Receive(me, none, kAnySource));
                EXPECT_EQ(requests.size(), 8193);
                return me.peers.status();
              }),
      kResourceExhausted, "8192");
}

}  // namespace
}  // namespace pardev::testing
