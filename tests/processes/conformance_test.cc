// The conformance suite across processes, and the reductions that need not go
// in rank order.

#include "tests/collectives/conformance.h"

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <type_traits>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "gtest/gtest.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/process_group.h"
#include "pardev/collectives/reduction.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "tests/collectives/host_backend.h"
#include "tests/collectives/reference.h"
#include "tests/processes/world.h"

namespace pardev::test {
namespace {

// Spreads the ranks as evenly as it can. Processes left without one sit out.
template <bool kDeterministic>
class Processes : public HostBackend {
 public:
  bool CanRun(int ranks, size_t bytes) const override {
    return testing::ValueOf(0, HostBackend::CanRun(ranks, bytes) ? 1 : 0) != 0;
  }

 private:
  absl::StatusOr<Communicators> Create(int ranks) const override {
    const std::optional<ProcessGroup> group = testing::FirstProcesses(ranks);
    if (!group) return Communicators();
    const Shard own = ShardOf(ranks, group->index(), group->size());
    return CreateCommunicators(
        *group, static_cast<int>(own.size),
        {.deterministic = kDeterministic,
         .backend =
             group->size() > 1 ? testing::ForcedBackend() : std::nullopt});
  }
};

INSTANTIATE_TEST_SUITE_P(
    Processes, SweepTest,
    ::testing::Combine(::testing::Values(FactoryOf<Processes<true>>()),
                       ::testing::Values(3, 4)));
INSTANTIATE_TEST_SUITE_P(Processes, ValueTest,
                         ::testing::Values(FactoryOf<Processes<true>>()));

constexpr size_t kPeriod = 101;

// Floats that are exact in any order, but not if 16-bit sums are rounded on the
// way. One of them is a NaN with a sign.
std::vector<Bytes> ExactInputs(DType dtype, Reduction reduction, int ranks) {
  if (!IsFloat(dtype)) return RandomInputs(dtype, ranks, kPeriod);
  const float large = reduction == Reduction::kProd ? 3 : 2048;
  const float choices[] = {1, large, -1, 0.5F, 1, 2, 1};
  std::vector<Bytes> inputs(ranks);
  VisitDType(dtype, [&]<typename T>(T element) {
    for (int rank = 0; rank < ranks; ++rank) {
      for (size_t i = 0; i < kPeriod; ++i) {
        float value = choices[((i / 7) + (rank * i)) % 7];
        if (i == 3U * rank) value = -std::numeric_limits<float>::quiet_NaN();
        if constexpr (std::is_class_v<T>) {
          element = T::FromFloat(value);
        } else {
          element = static_cast<T>(value);
        }
        inputs[rank].append(reinterpret_cast<const char*>(&element), sizeof(T));
      }
    }
  });
  return inputs;
}

absl::Status CheckReductions(Rank& me, DType dtype, Reduction reduction,
                             int64_t rows, Placement placement) {
  const std::vector<Bytes> period = ExactInputs(dtype, reduction, me->size());
  const Bytes result = ReferenceReduce(dtype, reduction, period);
  Bytes input;
  Bytes reduced;
  for (int64_t row = 0; row < rows; ++row) {
    input += period[me->rank()];
    reduced += result;
  }
  const TensorSpec spec = {dtype, {rows, kPeriod}};
  const absl::string_view name = ReductionName(reduction);
  PARDEV_RETURN_IF_ERROR(me.Check(
      {name, spec, input, reduced, placement}, [&](const void* from, void* to) {
        return me->AllReduce(from, to, spec, reduction);
      }));
  const int root = static_cast<int>(reduction) % me->size();
  PARDEV_RETURN_IF_ERROR(
      me.Check({name, spec, input, me->rank() == root ? ByteView(reduced) : "",
                placement},
               [&](const void* from, void* to) {
                 return me->Reduce(from, to, spec, reduction, root);
               }));
  const Shard shard = ShardOf(rows, me->rank(), me->size());
  const size_t offset = shard.begin * result.size();
  return me.Check({name, spec, input,
                   ByteView(reduced).substr(offset, shard.size * result.size()),
                   placement, 0, offset},
                  [&](const void* from, void* to) {
                    return me->ReduceScatter(from, to, spec, reduction);
                  });
}

class AnyOrderTest : public ConformanceTest {
 protected:
  AnyOrderTest() : ConformanceTest(FactoryOf<Processes<false>>()) {}

  // One rank in each process, and then more in some.
  void OnLayouts(absl::FunctionRef<absl::Status(Rank&)> body) const {
    for (const int extra : {0, 1})
      OnRanks(testing::World().size() + extra, body);
  }
};

TEST_F(AnyOrderTest, EveryReductionKeepsTheRules) {
  OnLayouts([](Rank& me) {
    size_t index = 0;
    for (const DType dtype : kDataTypes) {
      for (const Reduction reduction : ReductionsOn(dtype)) {
        PARDEV_RETURN_IF_ERROR(CheckReductions(me, dtype, reduction, 41,
                                               kPlacements[++index % 3]));
      }
    }
    return absl::OkStatus();
  });
}

TEST_F(AnyOrderTest, LargeReductionsGoInPieces) {
  OnLayouts([](Rank& me) {
    for (const DType dtype :
         {DType::kFloat32, DType::kBFloat16, DType::kInt64}) {
      PARDEV_RETURN_IF_ERROR(CheckReductions(me, dtype, Reduction::kMean, 3001,
                                             Placement::kMixed));
    }
    return absl::OkStatus();
  });
}

TEST_F(AnyOrderTest, AReductionOf8MiBIsPackedPastTheCache) {
  OnRanks(testing::World().size(), [](Rank& me) {
    return CheckReductions(me, DType::kInt64, Reduction::kSum, 10391,
                           Placement::kMixed);
  });
}

TEST_F(AnyOrderTest, LargeCopiesGoInPieces) {
  OnLayouts([](Rank& me) {
    constexpr int64_t kBlock = 600011;
    const int size = me->size();
    const TensorSpec spec = {DType::kUint8, {size * kBlock}};
    const std::vector<Bytes> inputs =
        RandomInputs(spec.dtype, size, spec.shape[0]);
    const ByteView own = inputs[me->rank()];
    Bytes joined;
    Bytes swapped;
    for (const Bytes& input : inputs) {
      joined += input;
      swapped += input.substr(me->rank() * kBlock, kBlock);
    }
    PARDEV_RETURN_IF_ERROR(
        me.Check({"AllGather", spec, own, joined, Placement::kMixed,
                  me->rank() * own.size()},
                 [&](const void* from, void* to) {
                   return me->AllGather(from, to, spec);
                 }));
    PARDEV_RETURN_IF_ERROR(
        me.Check({"AllToAll", spec, own, swapped, Placement::kMixed},
                 [&](const void* from, void* to) {
                   return me->AllToAll(from, to, spec);
                 }));
    const TensorSpec all = {DType::kUint8, {size, size * kBlock}};
    PARDEV_RETURN_IF_ERROR(me.Check(
        {"Broadcast", all, me->rank() == 1 ? ByteView(joined) : "", joined},
        [&](const void* from, void* to) {
          return me->Broadcast(from, to, all, 1);
        }));
    return me.Check(
        {"SendReceive", all, joined, joined}, [&](const void* from, void* to) {
          return me->SendReceive(from, all, (me->rank() + 1) % size, to, all,
                                 (me->rank() + size - 1) % size);
        });
  });
}

}  // namespace
}  // namespace pardev::test
