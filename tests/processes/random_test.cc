// Random programs with faults, several pending at a time. Every process draws
// the same ones, which --gtest_random_seed varies.

#include <cstddef>
#include <cstdint>
#include <random>
#include <stop_token>
#include <vector>

#include "absl/status/status.h"
#include "pardev/collectives/communicator.h"
#include "tests/parallel_device/fixture.h"
#include "tests/processes/world.h"

namespace pardev::testing {
namespace {

enum class Kind { kSum, kBroadcast, kGather, kRing, kPair, kCount };
enum class Fault { kNone, kError, kReturn, kShape, kCancel, kCount };

struct Step {
  Kind kind;
  int64_t count;
  int peer;
};

struct Program {
  absl::StatusCode Outcome() const {
    using enum absl::StatusCode;
    if (fault == Fault::kError) return kDataLoss;
    if (fault == Fault::kReturn) return kFailedPrecondition;
    if (fault == Fault::kShape) return kInvalidArgument;
    return fault == Fault::kCancel ? kCancelled : kOk;
  }

  std::vector<Step> steps;
  Fault fault;
  int culprit;
  size_t faulty_step;
  int32_t salt;  // So that another program's data cannot pass.
  std::stop_source stop;
};

Program Draw(std::mt19937& random, int size) {
  const auto below = [&](auto limit) {
    return random() % static_cast<int>(limit);
  };
  constexpr int64_t kCounts[] = {0, 1, 300, 2000, 20000, 300000};
  Program program = {.steps = std::vector<Step>(1 + below(4)),
                     .fault = static_cast<Fault>(below(Fault::kCount)),
                     .culprit = static_cast<int>(below(size)),
                     .salt = static_cast<int32_t>(below(1000))};
  for (Step& step : program.steps) {
    step = {static_cast<Kind>(below(Kind::kCount)),
            kCounts[below(below(8) == 0 ? 6 : 5)],
            1 + static_cast<int>(below(size - 1))};
  }
  program.faulty_step = below(program.steps.size());
  Step& faulty = program.steps[program.faulty_step];
  if (faulty.kind == Kind::kPair)
    faulty.kind = Kind::kRing;  // It has every rank.
  return program;
}

absl::Status RunStep(const Step& step, int32_t salt, Communicator& peers) {
  const int rank = peers.rank();
  const int size = peers.size();
  const TensorSpec spec = {DType::kInt32, {step.count}};
  const std::vector<int32_t> input(step.count, salt + rank);
  std::vector<int32_t> output(step.count, -1);
  std::vector<int32_t> expected(step.count, salt + step.peer);
  absl::Status status;
  if (step.kind == Kind::kSum) {
    status = peers.AllReduce(input.data(), output.data(), spec);
    expected.assign(step.count, (salt * size) + (size * (size - 1) / 2));
  } else if (step.kind == Kind::kBroadcast) {
    status = peers.Broadcast(input.data(), output.data(), spec, step.peer);
  } else if (step.kind == Kind::kGather) {
    output.resize(step.count * size);
    status = peers.AllGather(input.data(), output.data(), spec);
    expected.clear();
    for (int i = 0; i < size; ++i) {
      expected.insert(expected.end(), step.count, salt + i);
    }
  } else if (step.kind == Kind::kRing) {
    const int from = (rank + size - step.peer) % size;
    status = peers.SendReceive(input.data(), spec, (rank + step.peer) % size,
                               output.data(), spec, from);
    expected.assign(step.count, salt + from);
  } else if (rank == 0) {
    status = peers.Receive(output.data(), spec, step.peer);
  } else {
    return rank == step.peer ? peers.Send(input.data(), spec, 0) : status;
  }
  EXPECT_TRUE(!status.ok() || output == expected) << "a wrong value";
  return status;
}

absl::Status RunProgram(const Program& program, Replica& replica) {
  PARDEV_ASSIGN_OR_RETURN(Communicator* const peers, replica.communicator());
  for (size_t i = 0; i < program.steps.size(); ++i) {
    Step step = program.steps[i];
    if (i == program.faulty_step && replica.rank() == program.culprit) {
      if (program.fault == Fault::kError) return absl::DataLossError("drawn");
      if (program.fault == Fault::kReturn) return absl::OkStatus();
      if (program.fault == Fault::kShape) ++step.count;
      if (program.fault == Fault::kCancel) program.stop.request_stop();
    }
    PARDEV_RETURN_IF_ERROR(RunStep(step, program.salt, *peers));
  }
  return absl::OkStatus();
}

using RandomTest = ParallelDeviceTest;

TEST_F(RandomTest, EveryProcessGetsTheFaultThatWasDrawn) {
  constexpr int kPending = 3;
  const auto device = MakeDevice(1 + (World().index() % 2), Spanning());
  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  for (int batch = 0; batch < 30; ++batch) {
    std::vector<Program> programs(kPending);
    std::vector<Execution> executions;
    for (Program& program : programs) {
      program = Draw(random, device->global_size());
      executions.push_back(device->StartRun(
          [&program](Replica& replica) { return RunProgram(program, replica); },
          {.stop_token = program.stop.get_token()}));
    }
    for (int i = 0; i < kPending; ++i) {
      const absl::Status status = executions[i].Join().status();
      EXPECT_EQ(status.code(), programs[i].Outcome())
          << "in batch " << batch << ": " << status;
    }
  }
}

}  // namespace
}  // namespace pardev::testing
