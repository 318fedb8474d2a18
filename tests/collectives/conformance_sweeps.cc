// Every collective against the scalar reference. Each rank works out all the
// inputs for itself, so ranks need not share a process.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "gtest/gtest.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "tests/collectives/conformance.h"
#include "tests/collectives/reference.h"

namespace pardev::test {
namespace {

constexpr int64_t kLargeBytes = 20000;
constexpr int64_t kLargestBytes = 150000;
// Elements by which successive cases' values are shifted, at most.
constexpr int64_t kShifts = 101;

int64_t Elements(const Shape& shape) { return *ElementCount(shape); }

// Shapes for which every type and reduction is tried. With `all_sizes`, also
// both sides of each size at which a back end might change its algorithm.
std::vector<Shape> Shapes(DType dtype, int ranks, bool all_sizes) {
  const auto element = static_cast<int64_t>(ElementSize(dtype));
  std::vector<Shape> shapes = {
      {0}, {1}, {ranks + 1, 3}, {(kLargeBytes / element) - 1}};
  if (!all_sizes) return shapes;
  shapes.insert(shapes.end(), {{1, 0, 2},
                               {0, 3},
                               {ranks - 1},
                               {ranks},
                               {ranks + 1},
                               {1, kLargeBytes / element}});
  for (int64_t bytes = 32; bytes <= 16384; bytes *= 2) {
    for (int extra : {-1, 0, 1}) shapes.push_back({(bytes / element) + extra});
  }
  shapes.push_back({(kLargestBytes / element) - 1});
  return shapes;
}

// One point of a sweep.
struct Case {
  TensorSpec spec;
  Reduction reduction;
  Placement placement;
  int root;  // Or a distance between peers. Takes each value in turn.
  std::vector<ByteView> inputs;
  ByteView reduced;

  std::string Name(absl::string_view collective) const {
    return absl::StrCat(collective, " (", ReductionName(reduction), ", root ",
                        root, ")");
  }
  int64_t rows() const { return spec.shape[0]; }
  size_t RowBytes() const { return rows() == 0 ? 0 : reduced.size() / rows(); }
};

enum class Reductions { kAll, kNone };

// Successive cases see different values, so stale data cannot pass.
absl::Status Sweep(int ranks, Reductions reductions,
                   absl::FunctionRef<absl::Status(const Case&)> check) {
  int index = 0;
  for (DType dtype : kTypesWithBytes) {
    const size_t element = ElementSize(dtype);
    const bool all_sizes = dtype == DType::kUint8 || dtype == DType::kFloat32;
    const std::vector<Bytes> pool = RandomInputs(
        dtype, ranks,
        ((all_sizes ? kLargestBytes : kLargeBytes) / element) + kShifts);
    for (Reduction reduction : reductions == Reductions::kAll
                                   ? ReductionsOn(dtype)
                                   : std::vector{Reduction::kSum}) {
      const bool is_sum = reduction == Reduction::kSum;
      const Bytes reduced = ReferenceReduce(dtype, reduction, pool);
      for (const Shape& shape : Shapes(dtype, ranks, all_sizes && is_sum)) {
        const size_t size = Elements(shape) * element;
        for (Placement placement : kPlacements) {
          const size_t offset = ++index % kShifts * element;
          Case point = {.spec = {dtype, shape},
                        .reduction = reduction,
                        .placement = placement,
                        .root = (index + (index / 12)) % ranks,
                        .reduced = ByteView(reduced).substr(offset, size)};
          for (ByteView input : pool) {
            point.inputs.push_back(input.substr(offset, size));
          }
          PARDEV_RETURN_IF_ERROR(check(point));
        }
      }
    }
  }
  return absl::OkStatus();
}

TEST_P(SweepTest, AllReduce) {
  OnRanks(ranks(), [](Rank& me) {
    return Sweep(me->size(), Reductions::kAll, [&](const Case& c) {
      return me.Check({c.Name("AllReduce"), c.spec, c.inputs[me->rank()],
                       c.reduced, c.placement},
                      [&](const void* input, void* output) {
                        return me->AllReduce(input, output, c.spec,
                                             c.reduction);
                      });
    });
  });
}

TEST_P(SweepTest, Reduce) {
  OnRanks(ranks(), [](Rank& me) {
    return Sweep(me->size(), Reductions::kAll, [&](const Case& c) {
      return me.Check({c.Name("Reduce"), c.spec, c.inputs[me->rank()],
                       me->rank() == c.root ? c.reduced : "", c.placement},
                      [&](const void* input, void* output) {
                        return me->Reduce(input, output, c.spec, c.reduction,
                                          c.root);
                      });
    });
  });
}

TEST_P(SweepTest, ReduceScatter) {
  OnRanks(ranks(), [](Rank& me) {
    return Sweep(me->size(), Reductions::kAll, [&](const Case& c) {
      const Shard shard = ShardOf(c.rows(), me->rank(), me->size());
      const size_t offset = shard.begin * c.RowBytes();
      return me.Check(
          {.name = c.Name("ReduceScatter"),
           .spec = c.spec,
           .input = c.inputs[me->rank()],
           .expected = c.reduced.substr(offset, shard.size * c.RowBytes()),
           .placement = c.placement,
           .output_offset = offset},
          [&](const void* input, void* output) {
            return me->ReduceScatter(input, output, c.spec, c.reduction);
          });
    });
  });
}

TEST_P(SweepTest, Broadcast) {
  OnRanks(ranks(), [](Rank& me) {
    return Sweep(me->size(), Reductions::kNone, [&](const Case& c) {
      const ByteView value = c.inputs[c.root];
      return me.Check({c.Name("Broadcast"), c.spec,
                       me->rank() == c.root ? value : "", value, c.placement},
                      [&](const void* input, void* output) {
                        return me->Broadcast(input, output, c.spec, c.root);
                      });
    });
  });
}

// Gathers the first rows[i] rows of rank i's input; all of them if `rows` is
// empty. To every rank, unless there is a `root`.
absl::Status CheckGather(Rank& me, const Case& c,
                         const std::vector<int64_t>& rows,
                         std::optional<int> root = std::nullopt) {
  Call call = {.name = root ? "Gather" : "AllGather",
               .spec = c.spec,
               .placement = c.placement};
  Bytes joined;
  for (int rank = 0; rank < me->size(); ++rank) {
    ByteView part = c.inputs[rank];
    if (!rows.empty()) part = part.substr(0, rows[rank] * c.RowBytes());
    if (rank == me->rank()) {
      call.input = part;
      call.input_offset = joined.size();
    }
    absl::StrAppend(&joined, part);
  }
  if (root.value_or(me->rank()) == me->rank()) call.expected = joined;
  if (!rows.empty()) {
    call.spec.shape[0] = rows[me->rank()];
    PARDEV_ASSIGN_OR_RETURN(const auto gathered, me->AllGatherRows(call.spec));
    if (gathered != rows) return absl::InternalError("wrong AllGatherRows");
  }
  return me.Check(call, [&](const void* input, void* output) {
    return root ? me->Gather(input, output, call.spec, *root, rows)
                : me->AllGather(input, output, call.spec, rows);
  });
}

// Ranks bring all of their rows, none, a handful or half.
std::vector<int64_t> UnevenRows(const Case& c) {
  const int64_t choices[] = {c.rows(), 0, c.rows() % 5, c.rows() / 2};
  std::vector<int64_t> rows(c.inputs.size());
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = choices[(i + c.root) % 4];
  return rows;
}

absl::Status CheckScatter(Rank& me, const Case& c) {
  const Shard shard = ShardOf(c.rows(), me->rank(), me->size());
  const size_t offset = shard.begin * c.RowBytes();
  const ByteView all = c.inputs[c.root];
  return me.Check({.name = c.Name("Scatter"),
                   .spec = c.spec,
                   .input = me->rank() == c.root ? all : "",
                   .expected = all.substr(offset, shard.size * c.RowBytes()),
                   .placement = c.placement,
                   .output_offset = offset},
                  [&](const void* input, void* output) {
                    return me->Scatter(input, output, c.spec, c.root);
                  });
}

// A pair exchanges an even share of the rows, none, a handful or half a share.
absl::Status CheckAllToAllUneven(Rank& me, const Case& c, bool asks_for_rows) {
  const int64_t share = c.rows() / me->size();
  const int64_t choices[] = {share, 0, share % 5, share, share / 2};
  std::vector<int64_t> send_rows(me->size());
  std::vector<int64_t> receive_rows(me->size());
  TensorSpec spec = c.spec;
  Bytes expected;
  for (int from = 0; from < me->size(); ++from) {
    int64_t row = 0;
    for (int to = 0; to < me->size(); ++to) {
      const int64_t count = choices[(from + (3 * to) + c.root) % 5];
      if (from == me->rank()) send_rows[to] = count;
      if (to == me->rank()) {
        receive_rows[from] = count;
        absl::StrAppend(&expected, c.inputs[from].substr(row * c.RowBytes(),
                                                         count * c.RowBytes()));
      }
      row += count;
    }
    if (from == me->rank()) spec.shape[0] = row;
  }
  if (asks_for_rows) {
    PARDEV_ASSIGN_OR_RETURN(const auto rows, me->AllToAllRows(spec, send_rows));
    if (rows != receive_rows) return absl::InternalError("wrong AllToAllRows");
  }
  return me.Check({c.Name("AllToAllUneven"), spec,
                   c.inputs[me->rank()].substr(0, *spec.ByteSize()), expected},
                  [&](const void* input, void* output) {
                    return me->AllToAllUneven(input, output, spec, send_rows,
                                              receive_rows);
                  });
}

TEST_P(SweepTest, AllGather) {
  OnRanks(ranks(), [](Rank& me) {
    return Sweep(me->size(), Reductions::kNone,
                 [&](const Case& c) { return CheckGather(me, c, {}); });
  });
}

TEST_P(SweepTest, UnevenAllGather) {
  OnRanks(ranks(), [](Rank& me) {
    return Sweep(me->size(), Reductions::kNone, [&](const Case& c) {
      return CheckGather(me, c, UnevenRows(c));
    });
  });
}

TEST_P(SweepTest, GatherAndScatter) {
  OnRanks(ranks(), [](Rank& me) {
    int index = 0;  // They take turns; each meets every placement.
    return Sweep(me->size(), Reductions::kNone, [&](const Case& c) {
      if (++index % 2 == 0) return CheckScatter(me, c);
      return CheckGather(
          me, c, index % 4 == 1 ? UnevenRows(c) : std::vector<int64_t>(),
          c.root);
    });
  });
}

TEST_P(SweepTest, AllToAllUneven) {
  OnRanks(ranks(), [&](Rank& me) {
    return Sweep(me->size(), Reductions::kNone, [&](const Case& c) {
      if (c.placement != Placement::kOutOfPlace) return absl::OkStatus();
      return CheckAllToAllUneven(me, c, backend().HasAllToAllRows());
    });
  });
}

TEST_P(SweepTest, BlocksOfSeveralPieces) {
  const int64_t rows = ranks() * 1031;  // Each share is over 1 MiB.
  const std::vector<Bytes> pool =
      RandomInputs(DType::kInt64, ranks(), rows * 129);
  const Case c = {.spec = {DType::kInt64, {rows, 129}},
                  .placement = Placement::kMixed,
                  .root = 1 % ranks(),
                  .inputs = {pool.begin(), pool.end()},
                  .reduced = pool[0]};
  OnRanks(ranks(), [&](Rank& me) {
    PARDEV_RETURN_IF_ERROR(CheckGather(me, c, UnevenRows(c), c.root));
    PARDEV_RETURN_IF_ERROR(CheckScatter(me, c));
    return CheckAllToAllUneven(me, c, backend().HasAllToAllRows());
  });
}

// Tensors that travel together and alone, and more than fit in one pack. They
// lie end to end, so the widest type comes first, and their sum is a multiple
// of it.
TEST_P(SweepTest, ListsOfTensors) {
  using enum DType;
  std::vector<TensorSpec> specs = {{kFloat64, {}},
                                   {kFloat32, {0}},
                                   {kFloat32, {5, 3}},
                                   {kFloat32, {4096}},
                                   {kFloat32, {4097}}};
  for (int i = 0; i < 20; ++i) specs.push_back({kFloat32, {4000 + i}});
  specs.insert(
      specs.end(),
      {{kInt32, {7}}, {kBFloat16, {3}}, {kBFloat16, {9}}, {kUint8, {4}}});
  std::vector<Bytes> inputs(ranks());
  Bytes mean;
  for (const TensorSpec& spec : specs) {
    const auto pool = RandomInputs(spec.dtype, ranks(), Elements(spec.shape));
    for (int rank = 0; rank < ranks(); ++rank) inputs[rank] += pool[rank];
    mean += ReferenceReduce(spec.dtype, Reduction::kMean, pool);
  }
  const auto list = [&](const void* input, void* output) {
    std::vector<Operand> operands;
    for (const TensorSpec& spec : specs) {
      operands.push_back({input, output, spec});
      if (input != nullptr)
        input = static_cast<const char*>(input) + *spec.ByteSize();
      output = static_cast<char*>(output) + *spec.ByteSize();
    }
    return operands;
  };
  OnRanks(ranks(), [&](Rank& me) {
    for (const Placement placement : kPlacements) {
      PARDEV_RETURN_IF_ERROR(me.Check(
          {"AllReduceMany", specs[0], inputs[me->rank()], mean, placement},
          [&](const void* input, void* output) {
            return me->AllReduceMany(list(input, output), Reduction::kMean);
          }));
      const int root = static_cast<int>(placement) % me->size();
      const bool gives = me->rank() == root;
      PARDEV_RETURN_IF_ERROR(me.Check(
          {"BroadcastMany", specs[0], gives ? ByteView(inputs[root]) : "",
           inputs[root], placement},
          [&](const void* input, void* output) {
            return me->BroadcastMany(list(gives ? input : nullptr, output),
                                     root);
          }));
    }
    return me->AllReduceMany({});
  });
}

TEST_P(SweepTest, AllToAll) {
  OnRanks(ranks(), [](Rank& me) {
    return Sweep(me->size(), Reductions::kNone, [&](const Case& c) {
      TensorSpec spec = c.spec;
      spec.shape[0] -= c.rows() % me->size();
      const size_t block = c.rows() / me->size() * c.RowBytes();
      Bytes expected;
      for (ByteView input : c.inputs) {
        absl::StrAppend(&expected, input.substr(me->rank() * block, block));
      }
      return me.Check(
          {"AllToAll", spec, c.inputs[me->rank()].substr(0, expected.size()),
           expected, c.placement},
          [&](const void* input, void* output) {
            return me->AllToAll(input, output, spec);
          });
    });
  });
}

TEST_P(SweepTest, SendAndReceive) {
  OnRanks(ranks(), [](Rank& me) {
    return Sweep(me->size(), Reductions::kNone, [&](const Case& c) {
      // The root hears from every other rank in turn.
      if (me->rank() != c.root) {
        return me.Check({"Send", c.spec, c.inputs[me->rank()], ""},
                        [&](const void* input, void* /*output*/) {
                          return me->Send(input, c.spec, c.root);
                        });
      }
      for (int from = 0; from < me->size(); ++from) {
        if (from == c.root) continue;
        PARDEV_RETURN_IF_ERROR(
            me.Check({"Receive", c.spec, "", c.inputs[from]},
                     [&](const void* /*input*/, void* output) {
                       return me->Receive(output, c.spec, from);
                     }));
      }
      return absl::OkStatus();
    });
  });
}

TEST_P(SweepTest, SendReceiveAroundARing) {
  OnRanks(ranks(), [](Rank& me) {
    return Sweep(me->size(), Reductions::kNone, [&](const Case& c) {
      const int to = (me->rank() + c.root) % me->size();
      const int from = (me->rank() + me->size() - c.root) % me->size();
      // Odd ranks send half as many rows.
      const auto spec_of = [&](int rank) {
        TensorSpec spec = c.spec;
        spec.shape[0] /= 1 + (rank % 2);
        return spec;
      };
      const auto sent_by = [&](int rank) {
        return c.inputs[rank].substr(0, *spec_of(rank).ByteSize());
      };
      return me.Check(
          {c.Name("SendReceive"), c.spec, sent_by(me->rank()), sent_by(from)},
          [&](const void* input, void* output) {
            return me->SendReceive(input, spec_of(me->rank()), to, output,
                                   spec_of(from), from);
          });
    });
  });
}

TEST_P(SweepTest, ScalarsCountAsOneRow) {
  OnRanks(ranks(), [](Rank& me) {
    const std::vector<Bytes> pool = RandomInputs(DType::kInt64, me->size(), 1);
    const Case c = {.spec = {DType::kInt64, {}},
                    .inputs = {pool.begin(), pool.end()}};
    PARDEV_RETURN_IF_ERROR(CheckGather(me, c, {}));
    PARDEV_RETURN_IF_ERROR(CheckGather(me, c, {}, /*root=*/0));
    return me.Check({"AllReduce", c.spec, pool[me->rank()],
                     ReferenceReduce(DType::kInt64, Reduction::kSum, pool)},
                    [&](const void* input, void* output) {
                      return me->AllReduce(input, output, c.spec);
                    });
  });
}

TEST_P(SweepTest, BarrierWaitsForTheLastRank) {
  OnRanks(ranks(), [](Rank& me) {
    const TensorSpec spec = {DType::kInt64, {}};
    const auto now = [] {
      const auto time = std::chrono::steady_clock::now();
      return std::vector<int64_t>{time.time_since_epoch().count()};
    };
    for (int late = 0; late < me->size(); ++late) {
      if (me->rank() == late) absl::SleepFor(absl::Milliseconds(5));
      const std::vector<int64_t> entered = now();
      PARDEV_RETURN_IF_ERROR(me->Barrier());
      const std::vector<int64_t> left = now();
      // The ranks run on one machine, so they share its clock.
      const std::unique_ptr<Buffer> latest = me.Allocate(sizeof(int64_t));
      latest->Upload(0, ToBytes(entered));
      PARDEV_RETURN_IF_ERROR(
          me->AllReduce(latest->data(), latest->data(), spec, Reduction::kMax));
      int64_t last_entered = 0;
      latest->Download(0, sizeof(int64_t))
          .copy(reinterpret_cast<char*>(&last_entered), sizeof(int64_t));
      EXPECT_GE(left[0], last_entered);
    }
    return absl::OkStatus();
  });
}

}  // namespace
}  // namespace pardev::test
