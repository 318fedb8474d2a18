#include "tests/fault_model/program.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "pardev/collectives/reduction.h"

namespace pardev::fault_model {
namespace {

constexpr int kStepKinds = static_cast<int>(StepKind::kBarrier) + 1;
constexpr size_t kMaxLength = 1500;

// Reductions whose results stay far from overflow.
constexpr Reduction kDrawnReductions[] = {Reduction::kSum, Reduction::kMin,
                                          Reduction::kMax, Reduction::kMean,
                                          Reduction::kXor};

Vector Reduced(const State& state, Reduction reduction) {
  Vector result = state[0];
  for (size_t i = 0; i < result.size(); ++i) {
    for (size_t rank = 1; rank < state.size(); ++rank) {
      const int64_t value = state[rank][i];
      if (reduction == Reduction::kMin) {
        result[i] = std::min(result[i], value);
      } else if (reduction == Reduction::kMax) {
        result[i] = std::max(result[i], value);
      } else if (reduction == Reduction::kXor) {
        result[i] ^= value;
      } else {
        result[i] += value;
      }
    }
    if (reduction == Reduction::kMean) result[i] /= std::ssize(state);
  }
  return result;
}

// The steps that need vectors of one length.
std::optional<State> ApplyToEven(const Step& step, const State& state) {
  const size_t ranks = state.size();
  const size_t length = state[0].size();
  const Vector reduced = Reduced(state, step.reduction);
  State next(ranks);
  switch (step.kind) {
    case StepKind::kRing:
      for (size_t r = 0; r < ranks; ++r) next[(r + 1) % ranks] = state[r];
      return next;
    case StepKind::kReduce:
      next = state;
      next[step.root] = reduced;
      return next;
    case StepKind::kBroadcast:
      return State(ranks, state[step.root]);
    case StepKind::kReduceScatter: {
      auto begin = reduced.begin();
      for (size_t r = 0; r < ranks; ++r) {
        const auto end = begin + (length + ranks - 1 - r) / ranks;
        next[r].assign(std::exchange(begin, end), end);
      }
      return next;
    }
    case StepKind::kAllToAll:
      if (length % ranks != 0) return std::nullopt;
      for (const Vector& from : state) {
        for (size_t i = 0; i < length; ++i) {
          next[i / (length / ranks)].push_back(from[i]);
        }
      }
      return next;
    default:
      return State(ranks, reduced);
  }
}

// Empty if the step does not suit the state.
std::optional<State> Apply(const Step& step, State state) {
  switch (step.kind) {
    case StepKind::kAddRank:
    case StepKind::kInnerLaunch:
      for (int64_t rank = 0; rank < std::ssize(state); ++rank) {
        for (int64_t& value : state[rank]) {
          value += step.kind == StepKind::kAddRank ? rank + step.root : value;
        }
      }
      return state;
    case StepKind::kAllGather: {
      Vector all;
      for (const Vector& part : state) {
        all.insert(all.end(), part.begin(), part.end());
      }
      if (all.size() > kMaxLength) return std::nullopt;
      return State(state.size(), all);
    }
    case StepKind::kKernels:
    case StepKind::kFloatSum:
    case StepKind::kBarrier:
      return state;
    default:
      for (const Vector& vector : state) {
        if (vector.size() != state[0].size()) return std::nullopt;
      }
      return ApplyToEven(step, state);
  }
}

// Lengths fall on both sides of the switch from copied to lent buffers.
State DrawState(Random& random, int ranks) {
  int length = random.Below(random.OneIn(3) ? 600 : 40);
  if (random.OneIn(2)) length -= length % ranks;
  const bool ragged = random.OneIn(8);
  State state(ranks);
  for (Vector& vector : state) {
    vector.resize(ragged ? random.Below(length + 1) : length);
    for (int64_t& value : vector) value = random.Below(2001) - 1000;
  }
  return state;
}

FaultKind DrawFault(Random& random, int ranks) {
  if (random.OneIn(6)) return FaultKind::kNone;
  const int kinds =
      ranks > 1 ? kFaultKinds : static_cast<int>(FaultKind::kStall);
  const auto kind = static_cast<FaultKind>(1 + random.Below(kinds - 1));
  // A stall costs milliseconds, so it is rarer.
  if (kind == FaultKind::kStall && !random.OneIn(8)) return FaultKind::kError;
  return kind;
}

}  // namespace

std::string FaultName(FaultKind kind) {
  static constexpr const char* kNames[kFaultKinds] = {"none",
                                                      "error",
                                                      "exception",
                                                      "failed op",
                                                      "failed allocation",
                                                      "cancel from inside",
                                                      "stall",
                                                      "desertion",
                                                      "wrong shape",
                                                      "wrong dtype",
                                                      "wrong reduction",
                                                      "wrong collective",
                                                      "stray send"};
  return kNames[static_cast<int>(kind)];
}

std::string Program::ToString() const {
  std::string text = absl::StrCat(states[0].size(), " ranks, steps");
  for (const Step& step : steps) {
    absl::StrAppend(&text, " ", static_cast<int>(step.kind));
  }
  if (fault != FaultKind::kNone) {
    absl::StrAppend(&text, ", ", FaultName(fault), " on rank ", fault_rank,
                    " before step ", fault_step);
  }
  return careless ? text + ", careless" : text;
}

Program DrawProgram(Random& random, int ranks) {
  Program program;
  program.states.push_back(DrawState(random, ranks));
  const int length = 1 + random.Below(5);
  while (std::ssize(program.steps) < length) {
    const Step step = {
        static_cast<StepKind>(random.Below(kStepKinds)),
        kDrawnReductions[random.Below(std::size(kDrawnReductions))],
        random.Below(ranks)};
    if (std::optional<State> next = Apply(step, program.states.back())) {
      program.steps.push_back(step);
      program.states.push_back(*std::move(next));
    }
  }
  program.fault = DrawFault(random, ranks);
  program.fault_step = random.Below(length + 1);
  program.fault_rank = random.Below(ranks);
  if (random.OneIn(5)) {
    program.delay_step = random.Below(length);
    program.delay_rank = random.Below(ranks);
    program.delay_micros = random.Below(random.OneIn(10) ? 600 : 40);
    program.stops_process =
        program.fault == FaultKind::kNone && random.OneIn(200);
  }
  program.careless = random.OneIn(4);
  return program;
}

}  // namespace pardev::fault_model
