#include "tests/fault_model/trial.h"

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <future>
#include <iostream>
#include <iterator>
#include <stdexcept>
#include <stop_token>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "pardev/hosts/eager/ops.h"
#include "tests/fault_model/kernels.h"
#include "tests/support/process_state.h"

namespace pardev::fault_model {
namespace {

using absl::StatusCode;

constexpr absl::Duration kTimeoutWhenStopped = absl::Seconds(1);

// Where a mismatch or a stall strikes, the other ranks sum a tensor of this
// spec, which no step uses.
TensorSpec ProbeSpec() { return {DType::kUint16, {7}}; }

absl::Status Probe(Replica& replica, const TensorSpec& spec = ProbeSpec(),
                   Reduction reduction = Reduction::kSum) {
  PARDEV_ASSIGN_OR_RETURN(Communicator* const peers, replica.communicator());
  uint16_t values[8] = {};
  return peers->AllReduce(values, values, spec, reduction);
}

void AwaitStop(const std::stop_token& token) {
  std::promise<void> stopped;
  const std::stop_callback on_stop(token, [&] { stopped.set_value(); });
  stopped.get_future().wait();
}

Tensor Pack(ParallelDevice& device, const State& state) {
  Tensors replicas;
  for (size_t rank = 0; rank < state.size(); ++rank) {
    replicas.push_back(
        MakeTensor<int64_t>(*device.replica_devices()[rank], state[rank])
            .value());
  }
  const Tensor flat = ParallelTensor::Create(device, replicas).value();
  return device.Pack(device.Unpack(flat).value()).value();  // Through the nest.
}

}  // namespace

Trial::Trial(ParallelDevice& device, ParallelDevice& inner, Program program,
             std::string label)
    : device_(device),
      inner_(inner),
      program_(std::move(program)),
      label_(std::move(label)),
      input_(Pack(device, program_.states[0])),
      successes_(program_.steps.size()) {}

CallOptions Trial::Options() const {
  CallOptions options = {.stop_token = stop_.get_token()};
  if (fault() == FaultKind::kStall) options.timeout = absl::Milliseconds(2);
  if (program_.stops_process) options.timeout = kTimeoutWhenStopped;
  return options;
}

void Trial::Run() {
  CheckOutcome(device_.RunAndPack(
      [this](Replica& replica) { return RunReplica(replica); }, Options()));
}

void Trial::Start() {
  execution_ = device_.StartRunAndPack(
      [this](Replica& replica) { return RunReplica(replica); }, Options());
}

void Trial::Cancel() {
  AllowCancellation();
  execution_->Cancel();
}

void Trial::Join() { CheckOutcome(execution_->Join()); }

void Trial::Drop() {
  execution_.reset();
  CheckAllOrNone();
}

void Trial::RunOpByOp() {
  if (fault() != FaultKind::kNone) program_.fault = FaultKind::kFailedOp;
  Tensor x = input_;
  for (int i = 0; i <= std::ssize(program_.steps); ++i) {
    CheckValues(x, program_.states[i]);
    if (fault() != FaultKind::kNone && i == program_.fault_step) {
      Tensors flags;
      for (const auto& replica : device_.replica_devices()) {
        flags.push_back(
            MakeScalar(*replica, std::ssize(flags) != program_.fault_rank)
                .value());
      }
      CheckOutcome(device_.Execute(
          {"Assert"}, {ParallelTensor::Create(device_, flags).value()}));
    }
    if (i == std::ssize(program_.steps)) break;
    const absl::StatusOr<Tensor> next = RunStepOnDevice(program_.steps[i], x);
    Require(next.ok(), "a sound step failed", next.status());
    x = *next;
  }
}

absl::StatusOr<Tensor> Trial::RunStepOnDevice(const Step& step,
                                              const Tensor& x) {
  switch (step.kind) {
    case StepKind::kAddRank: {
      PARDEV_ASSIGN_OR_RETURN(Tensor ranks, device_.DeviceIds());
      PARDEV_ASSIGN_OR_RETURN(ranks, ops::Cast(device_, ranks, DType::kInt64));
      PARDEV_ASSIGN_OR_RETURN(const Tensor sum, ops::Add(device_, x, ranks));
      Device& plain = *inner_.components()[0];
      return ops::Add(device_, sum,
                      MakeScalar<int64_t>(plain, step.root).value());
    }
    case StepKind::kAllReduce:
      return device_.AllReduce(x, step.reduction);
    case StepKind::kReduce:
      return device_.Reduce(x, step.reduction, step.root);
    case StepKind::kBroadcast:
      return device_.Broadcast(x, step.root);
    case StepKind::kAllGather:
      return device_.AllGather(x);
    case StepKind::kReduceScatter:
      return device_.ReduceScatter(x, step.reduction);
    case StepKind::kAllToAll:
      return device_.AllToAll(x);
    default: {
      PARDEV_ASSIGN_OR_RETURN(
          const Tensors results,
          device_.RunAndPack([&](Replica& replica) -> absl::StatusOr<Tensors> {
            PARDEV_ASSIGN_OR_RETURN(
                Tensor y, RunStep(replica, step, replica.Local(x).value()));
            return Tensors{std::move(y)};
          }));
      return results[0];
    }
  }
}

absl::StatusOr<Tensor> Trial::RunStep(Replica& replica, const Step& step,
                                      const Tensor& x) {
  const int rank = replica.rank();
  const int size = replica.size();
  switch (step.kind) {
    case StepKind::kAddRank:
      return ops::Add(
          replica, x,
          MakeScalar<int64_t>(replica.device(), rank + step.root).value());
    case StepKind::kInnerLaunch: {
      PARDEV_ASSIGN_OR_RETURN(const Tensor doubled, inner_.AllReduce(x));
      return replica.Local(doubled);
    }
    case StepKind::kKernels:
      PARDEV_RETURN_IF_ERROR(CheckKernels(replica));
      return x;
    case StepKind::kFloatSum:
      PARDEV_RETURN_IF_ERROR(CheckFloatSum(replica));
      return x;
    case StepKind::kRing:
      return replica.SendReceive(x, (rank + 1) % size,
                                 (rank + size - 1) % size);
    case StepKind::kAllReduce:
      return replica.AllReduce(x, step.reduction);
    case StepKind::kRawAllReduce: {
      PARDEV_ASSIGN_OR_RETURN(Communicator* const peers,
                              replica.communicator());
      const Vector before = ToVector<int64_t>(x).value();
      Vector values = before;
      const absl::Status status = peers->AllReduce(
          values.data(), values.data(), x->spec().value(), step.reduction);
      Require(status.ok() || values == before, "a failed call wrote", status);
      PARDEV_RETURN_IF_ERROR(status);
      return MakeTensor<int64_t>(replica.device(), values);
    }
    case StepKind::kReduce:
      return replica.Reduce(x, step.reduction, step.root);
    case StepKind::kBroadcast:
      return replica.Broadcast(x, step.root);
    case StepKind::kAllGather:
      return replica.AllGather(x);
    case StepKind::kReduceScatter:
      return replica.ReduceScatter(x, step.reduction);
    case StepKind::kAllToAll:
      return replica.AllToAll(x);
    default:
      PARDEV_RETURN_IF_ERROR(replica.Barrier());
      return x;
  }
}

absl::StatusOr<Tensors> Trial::RunReplica(Replica& replica) {
  const int rank = replica.rank();
  Tensor x = replica.Local(input_).value();
  for (int i = 0; i <= std::ssize(program_.steps); ++i) {
    if (i == program_.delay_step && rank == program_.delay_rank) {
      std::this_thread::sleep_for(
          std::chrono::microseconds(program_.delay_micros));
      if (program_.stops_process) {
        testing::StopProcessFor(1.2 * kTimeoutWhenStopped);
        stopped_process_ = true;
      }
    }
    if (fault() != FaultKind::kNone && i == program_.fault_step) {
      if (fault() == FaultKind::kEarlyReturn && rank == program_.fault_rank)
        break;
      absl::Status struck = Record(Strike(replica));
      // Only the library's own failures are sure to outlive being ignored.
      if (!struck.ok() &&
          (!program_.careless || fault() < FaultKind::kFailedAllocation)) {
        return struck;
      }
    }
    if (i == std::ssize(program_.steps)) break;

    const Vector& expected = program_.states[i + 1][rank];
    absl::StatusOr<Tensor> next = RunStep(replica, program_.steps[i], x);
    if (Record(next.status()).ok()) {
      if (ToVector<int64_t>(*next).value() != expected) {
        Require(false,
                absl::StrCat("wrong value of step ", i, " on rank ", rank));
      }
      ++successes_[i];
      x = *std::move(next);
    } else if (program_.careless) {
      x = MakeTensor<int64_t>(replica.device(), expected).value();
    } else {
      return next.status();
    }
  }
  return Tensors{x};
}

// What every rank does at the fault's step.
absl::Status Trial::Strike(Replica& replica) {
  if (replica.rank() != program_.fault_rank) {
    return fault() >= FaultKind::kStall ? Probe(replica) : absl::OkStatus();
  }
  const int next_rank = (replica.rank() + 1) % replica.size();
  switch (fault()) {
    case FaultKind::kError:
      return absl::DataLossError(label_);
    case FaultKind::kException:
      saw_real_error_ = true;
      throw std::runtime_error(label_);
    case FaultKind::kFailedOp:
      return replica
          .Execute({"Assert"}, {MakeScalar(replica.device(), false).value()})
          .status();
    case FaultKind::kFailedAllocation:
      return replica.Receive({DType::kFloat64, {kMaxElements}}, next_rank)
          .status();
    case FaultKind::kCancelFromInside:
      stop_.request_stop();
      AwaitStop(replica.stop_token());
      return absl::OkStatus();
    case FaultKind::kStall:
      AwaitStop(replica.stop_token());
      return Probe(replica);
    case FaultKind::kWrongShape:
      return Probe(replica, {DType::kUint16, {8}});
    case FaultKind::kWrongDType:
      return Probe(replica, {DType::kInt16, {7}});
    case FaultKind::kWrongReduction:
      return Probe(replica, ProbeSpec(), Reduction::kMax);
    case FaultKind::kWrongCollective:
      return replica.Barrier();
    default:
      return replica.Send(input_, next_rank);
  }
}

absl::Status Trial::Record(absl::Status status) {
  if (!status.ok() && !absl::IsCancelled(status)) saw_real_error_ = true;
  return status;
}

void Trial::CheckOutcome(const absl::StatusOr<Tensors>& result) {
  CheckAllOrNone();
  CheckValues(input_, program_.states[0]);
  failed_ = !result.ok();
  cancelled_ = absl::IsCancelled(result.status());
  if (result.ok()) {
    Require(fault() == FaultKind::kNone, "a fault went unreported");
    CheckValues(result->at(0), program_.states.back());
  } else if (cancelled_) {
    Require(may_be_cancelled_ || fault() == FaultKind::kCancelFromInside,
            "cancelled, though nobody asked", result.status());
    Require(!saw_real_error_, "CANCELLED hid a cause", result.status());
  } else {
    CheckCause(result.status());
  }
}

void Trial::CheckCause(const absl::Status& status) const {
  const auto expect = [&](StatusCode code, const std::string& phrase) {
    Require(
        status.code() == code && absl::StrContains(status.message(), phrase),
        absl::StrCat("expected ", absl::StatusCodeToString(code), " with \"",
                     phrase, "\""),
        status);
  };
  const std::string culprit =
      absl::StrCat("rank ", program_.fault_rank, " (",
                   device_.replica_devices()[program_.fault_rank]->name(), ")");
  const auto expect_mismatch = [&](const char* call) {
    expect(StatusCode::kInvalidArgument,
           absl::StrCat(culprit, " called ", call));
    expect(StatusCode::kInvalidArgument, "all_reduce(uint16[7], sum)");
  };
  switch (fault()) {
    case FaultKind::kError:
      return expect(StatusCode::kDataLoss, culprit + ": " + label_);
    case FaultKind::kException:
      return expect(StatusCode::kUnknown, culprit + ": exception: " + label_);
    case FaultKind::kFailedOp:
      expect(StatusCode::kInvalidArgument, culprit);
      return expect(StatusCode::kInvalidArgument, "assertion failed");
    case FaultKind::kFailedAllocation:
      return expect(StatusCode::kResourceExhausted, culprit);
    case FaultKind::kStall:
      // So short a timeout may also end an earlier step, or the wait to start.
      return expect(
          StatusCode::kDeadlineExceeded,
          absl::StrContains(status.message(), "uint16[7]") ? culprit : "2ms");
    case FaultKind::kEarlyReturn:
      return expect(StatusCode::kFailedPrecondition,
                    culprit + " returned without");
    case FaultKind::kWrongShape:
      return expect_mismatch("all_reduce(uint16[8], sum)");
    case FaultKind::kWrongDType:
      return expect_mismatch("all_reduce(int16[7], sum)");
    case FaultKind::kWrongReduction:
      return expect_mismatch("all_reduce(uint16[7], max)");
    case FaultKind::kWrongCollective:
      return expect_mismatch("barrier()");
    case FaultKind::kStraySend:
      return expect_mismatch("send(");
    default:
      Require(false, "an error without a fault", status);
  }
}

void Trial::CheckAllOrNone() const {
  for (size_t i = 0; i < successes_.size(); ++i) {
    const int ranks = successes_[i];
    Require(program_.steps[i].kind < StepKind::kAllReduce || ranks == 0 ||
                ranks == device_.size(),
            absl::StrCat("step ", i, " succeeded on ", ranks, " ranks only"));
  }
}

void Trial::CheckValues(const Tensor& tensor, const State& expected) const {
  State actual;
  for (const Tensor& replica : ParallelTensor::From(tensor)->replicas()) {
    actual.push_back(ToVector<int64_t>(replica).value());
  }
  Require(actual == expected, "wrong values");
}

void Trial::Require(bool condition, const std::string& what,
                    const absl::Status& status) const {
  if (condition) return;
  std::cerr << label_ << " (" << program_.ToString() << "): " << what << ": "
            << status << '\n';
  std::_Exit(EXIT_FAILURE);
}

}  // namespace pardev::fault_model
