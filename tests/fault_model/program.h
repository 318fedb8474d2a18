// Random programs for a parallel device, and their sequential reference.

#ifndef PARDEV_TESTS_FAULT_MODEL_PROGRAM_H_
#define PARDEV_TESTS_FAULT_MODEL_PROGRAM_H_

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "pardev/collectives/reduction.h"

namespace pardev::fault_model {

// Draws the same numbers with any standard library.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  int Below(int bound) { return static_cast<int>(engine_() % bound); }
  bool OneIn(int cases) { return Below(cases) == 0; }

 private:
  std::mt19937_64 engine_;
};

// Each replica holds one int64 vector, which every step replaces.
using Vector = std::vector<int64_t>;
using State = std::vector<Vector>;

enum class StepKind : uint8_t {
  kAddRank,       // An op on a parallel and a mirrored input.
  kInnerLaunch,   // Each replica doubles its vector on another parallel device.
  kKernels,       // CheckKernels.
  kRing,          // Each replica sends its vector to the next.
  kAllReduce,     // This and the rest involve all ranks at once.
  kRawAllReduce,  // In place, through the communicator.
  kFloatSum,      // CheckFloatSum.
  kReduce,
  kBroadcast,
  kAllGather,
  kReduceScatter,
  kAllToAll,
  kBarrier,
};

struct Step {
  StepKind kind;
  Reduction reduction;
  int root;
};

enum class FaultKind : uint8_t {
  kNone,
  kError,
  kException,
  kFailedOp,
  kFailedAllocation,
  kCancelFromInside,
  kStall,  // This and the rest need a second rank.
  kEarlyReturn,
  kWrongShape,
  kWrongDType,
  kWrongReduction,
  kWrongCollective,
  kStraySend,
};

inline constexpr int kFaultKinds = static_cast<int>(FaultKind::kStraySend) + 1;

std::string FaultName(FaultKind kind);

struct Program {
  std::string ToString() const;

  std::vector<Step> steps;
  // The reference: what the replicas hold before each step, and at the end.
  std::vector<State> states;

  // Strikes one rank, before the step of this index or after the last.
  FaultKind fault = FaultKind::kNone;
  int fault_step = 0;
  int fault_rank = 0;

  // One rank pauses before one step; -1 for none.
  int delay_step = -1;
  int delay_rank = 0;
  int delay_micros = 0;

  // That pause stops the whole process, for longer than the timeout.
  bool stops_process = false;

  // The replicas ignore failed collectives and carry on.
  bool careless = false;
};

Program DrawProgram(Random& random, int ranks);

}  // namespace pardev::fault_model

#endif  // PARDEV_TESTS_FAULT_MODEL_PROGRAM_H_
