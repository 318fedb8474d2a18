#include <cmath>
#include <vector>

#include "absl/status/status.h"
#include "gtest/gtest.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/training/drift.h"
#include "pardev/training/fused_optimizer.h"
#include "pardev/training/gradient_tape.h"
#include "tests/processes/world.h"
#include "tests/support/status_matchers.h"
#include "tests/training/classifier.h"
#include "tests/training/fixture.h"

namespace pardev::testing {
namespace {

class SpanningTrainingTest : public TrainingTest {
 protected:
  // The first process has two replicas, and the others one each.
  ParallelDevice& device_ = Parallel(World().index() == 0 ? 2 : 1, Spanning());
};

TEST_F(SpanningTrainingTest, GivesTheResultOfOneDevice) {
  Recipe recipe = {{.kind = OptimizerKind::kAdamW,
                    .learning_rate = 0.02,
                    .weight_decay = 0.1,
                    .max_gradient_norm = 0.5,
                    .bucket_bytes = 256},
                   {},
                   DType::kFloat64,
                   0.25};
  const Values one = TrainedResults(Parallel(1), recipe);
  for (const bool sharded : {false, true}) {
    recipe.optimizer.sharded = sharded;
    EXPECT_LT(Distance(TrainedResults(device_, recipe), one), 1e-13);
  }
}

TEST_F(SpanningTrainingTest, SkipsAndMendsInEveryProcess) {
  const Tensor w = NewVariable(device_, {1, 2});
  const auto sgd = Must(FusedOptimizer::Create(
      device_, {w}, {.learning_rate = 1, .momentum = 0.5, .sharded = true}));
  const int last = device_.global_size() - 1;
  ASSERT_OK(device_.Run([&](Replica& replica) {
    for (const double odd : {std::nan(""), 2.0}) {
      GradientTape tape(replica);
      PARDEV_RETURN_IF_ERROR(tape.Watch({w}));
      // A component is the same variable to the tape.
      const Tensor value =
          Must(ops::ReadVariable(tape, Must(replica.Local(w))));
      const Tensor x = Vector({replica.rank() == last ? odd : 2});
      PARDEV_RETURN_IF_ERROR(
          sgd->Minimize(replica, tape, Must(ops::Mul(tape, value, x))));
    }
    return replica.rank() == last
               ? ops::AssignVariable(replica, w, Vector({7, 7}))
               : absl::OkStatus();
  }));
  const OptimizerState state = Must(sgd->ExportState(device_));
  EXPECT_EQ(state.skipped_steps, 1);
  EXPECT_EQ(ValuesOf(state.slots[0].at("velocity")), (Values{1, 1}));
  EXPECT_EQ(Must(FindDrift(device_, {w})).ranks, std::vector{last});
  ASSERT_OK(BroadcastVariables(device_, {w}));
  EXPECT_EQ(ReadComponents(device_, w)[0], (Values{0, 1}));
}

}  // namespace
}  // namespace pardev::testing
