// Replica's collectives: Communicator's, on tensors.

#include <cstdint>
#include <deque>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "device_thread/errors.h"
#include "parallel_device/operands.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/reduction.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {
namespace {

using internal::Operands;

// Calls `body(communicator, operands)`. Any failure fails the execution, so
// that a replica which carries on cannot pair its next call with this one.
template <typename Body>
absl::StatusOr<Tensor> Collect(Replica& replica, const Tensor* input,
                               Body body) {
  absl::StatusOr<Tensor> result =
      internal::CatchExceptions([&]() -> absl::StatusOr<Tensor> {
        PARDEV_ASSIGN_OR_RETURN(Communicator* const communicator,
                                replica.communicator());
        Operands operands(replica, *communicator);
        if (input != nullptr) PARDEV_RETURN_IF_ERROR(operands.SetInput(*input));
        PARDEV_RETURN_IF_ERROR(body(*communicator, operands));
        return operands.TakeResult();
      });
  if (!result.ok()) replica.Fail(result.status());
  return result;
}

// The same for a call on several tensors. `in_place` is for one that writes
// nothing.
absl::StatusOr<Tensors> CollectMany(
    Replica& replica, absl::Span<const Tensor> inputs, bool in_place,
    absl::FunctionRef<absl::Status(Communicator&, absl::Span<const Operand>)>
        body) {
  Tensors results;
  PARDEV_RETURN_IF_ERROR(
      Collect(replica, nullptr, [&](Communicator& peers, Operands&) {
        std::deque<Operands> memory;
        std::vector<Operand> operands;
        for (const Tensor& input : inputs) {
          Operands& x = memory.emplace_back(replica, peers);
          PARDEV_RETURN_IF_ERROR(x.SetInput(input));
          void* output = const_cast<void*>(x.input());
          if (!in_place) {
        PARDEV_ASSIGN_OR_RETURN(output, x.AllocateOutput(x.spec()));
          }
          operands.push_back({x.input(), output, x.spec()});
        }
        PARDEV_RETURN_IF_ERROR(body(peers, operands));
        for (Operands& x : memory) {
      PARDEV_ASSIGN_OR_RETURN(results.emplace_back(), x.TakeResult());
        }
        return absl::OkStatus();
      }).status());
  return results;
}

// `spec` with `rows` rows; a scalar gains a dimension.
TensorSpec WithRows(TensorSpec spec, int64_t rows) {
  if (spec.shape.empty()) spec.shape.push_back(0);
  spec.shape[0] = rows;
  return spec;
}

// Of the rows of `spec` that fall to this rank.
TensorSpec ShardSpec(const TensorSpec& spec, const Communicator& peers) {
  const int64_t rows = spec.shape.empty() ? 0 : spec.shape[0];
  return WithRows(spec, ShardOf(rows, peers.rank(), peers.size()).size);
}

}  // namespace

absl::StatusOr<Tensor> Replica::AllReduce(const Tensor& input,
                                          Reduction reduction) {
  return Collect(*this, &input, [&](Communicator& peers, Operands& x) {
    PARDEV_ASSIGN_OR_RETURN(void* const output, x.AllocateOutput(x.spec()));
    return peers.AllReduce(x.input(), output, x.spec(), reduction);
  });
}

absl::StatusOr<Tensor> Replica::Reduce(const Tensor& input, Reduction reduction,
                                       int root) {
  return Collect(*this, &input, [&](Communicator& peers, Operands& x) {
    void* output = nullptr;
    if (rank_ == root) {
      PARDEV_ASSIGN_OR_RETURN(output, x.AllocateOutput(x.spec()));
    }
    return peers.Reduce(x.input(), output, x.spec(), reduction, root);
  });
}

absl::StatusOr<Tensor> Replica::Broadcast(const Tensor& input, int root) {
  return Collect(*this, &input, [&](Communicator& peers, Operands& x) {
    // The root works in place, which writes nothing, and keeps its tensor.
    void* output = const_cast<void*>(x.input());
    if (rank_ != root) {
      PARDEV_ASSIGN_OR_RETURN(output, x.AllocateOutput(x.spec()));
    }
    return peers.Broadcast(x.input(), output, x.spec(), root);
  });
}

absl::StatusOr<Tensor> Replica::AllGather(const Tensor& input) {
  return Collect(*this, &input, [&](Communicator& peers, Operands& x) {
    PARDEV_ASSIGN_OR_RETURN(const std::vector<int64_t> rows,
                            peers.AllGatherRows(x.spec()));
    const int64_t total = std::reduce(rows.begin(), rows.end());
    PARDEV_ASSIGN_OR_RETURN(void* const output,
                            x.AllocateOutput(WithRows(x.spec(), total)));
    return peers.AllGather(x.input(), output, x.spec(), rows);
  });
}

absl::StatusOr<Tensor> Replica::ReduceScatter(const Tensor& input,
                                              Reduction reduction) {
  return Collect(*this, &input, [&](Communicator& peers, Operands& x) {
    PARDEV_ASSIGN_OR_RETURN(void* const output, x.AllocateOutput(ShardSpec(x.spec(), peers)));
    return peers.ReduceScatter(x.input(), output, x.spec(), reduction);
  });
}

absl::StatusOr<Tensor> Replica::AllToAll(const Tensor& input) {
  return Collect(*this, &input, [&](Communicator& peers, Operands& x) {
    PARDEV_ASSIGN_OR_RETURN(void* const output, x.AllocateOutput(x.spec()));
    return peers.AllToAll(x.input(), output, x.spec());
  });
}

absl::StatusOr<Tensor> Replica::Gather(const Tensor& input, int root) {
  return Collect(*this, &input, [&](Communicator& peers, Operands& x) {
    PARDEV_ASSIGN_OR_RETURN(const std::vector<int64_t> rows, peers.AllGatherRows(x.spec()));
    void* output = nullptr;
    if (rank_ == root) {
      const int64_t total = std::reduce(rows.begin(), rows.end());
      PARDEV_ASSIGN_OR_RETURN(output, x.AllocateOutput(WithRows(x.spec(), total)));
    }
    return peers.Gather(x.input(), output, x.spec(), root, rows);
  });
}

absl::StatusOr<Tensor> Replica::Scatter(const Tensor& input, int root) {
  return Collect(*this, &input, [&](Communicator& peers, Operands& x) {
    PARDEV_ASSIGN_OR_RETURN(void* const output, x.AllocateOutput(ShardSpec(x.spec(), peers)));
    return peers.Scatter(x.input(), output, x.spec(), root);
  });
}

absl::StatusOr<Tensor> Replica::AllToAllUneven(const Tensor& input,
                                               absl::Span<const int64_t> rows) {
  return Collect(*this, &input, [&](Communicator& peers, Operands& x) {
    PARDEV_ASSIGN_OR_RETURN(const std::vector<int64_t> incoming, peers.AllToAllRows(x.spec(), rows));
    const int64_t total = std::reduce(incoming.begin(), incoming.end());
    PARDEV_ASSIGN_OR_RETURN(void* const output, x.AllocateOutput(WithRows(x.spec(), total)));
    return peers.AllToAllUneven(x.input(), output, x.spec(), rows, incoming);
  });
}

absl::StatusOr<Tensors> Replica::AllReduceMany(absl::Span<const Tensor> inputs,
                                               Reduction reduction) {
  return CollectMany(
      *this, inputs, /*in_place=*/false,
      [&](Communicator& peers, absl::Span<const Operand> operands) {
        return peers.AllReduceMany(operands, reduction);
      });
}

absl::StatusOr<Tensors> Replica::BroadcastMany(absl::Span<const Tensor> inputs,
                                               int root) {
  return CollectMany(
      *this, inputs, /*in_place=*/rank_ == root,
      [&](Communicator& peers, absl::Span<const Operand> operands) {
        return peers.BroadcastMany(operands, root);
      });
}

absl::Status Replica::Barrier() {
  return Collect(*this, nullptr,
                 [](Communicator& peers, Operands&) { return peers.Barrier(); })
      .status();
}

absl::Status Replica::Send(const Tensor& input, int to) {
  return Collect(*this, &input,
                 [&](Communicator& peers, Operands& x) {
                   return peers.Send(x.input(), x.spec(), to);
                 })
      .status();
}

absl::StatusOr<Tensor> Replica::Receive(const TensorSpec& spec, int from) {
  return Collect(*this, nullptr, [&](Communicator& peers, Operands& x) {
    PARDEV_ASSIGN_OR_RETURN(void* const output, x.AllocateOutput(spec));
    return peers.Receive(output, spec, from);
  });
}

absl::StatusOr<Tensor> Replica::SendReceive(const Tensor& input, int to,
                                            int from) {
  return Collect(*this, &input, [&](Communicator& peers, Operands& x) {
    PARDEV_ASSIGN_OR_RETURN(void* const output, x.AllocateOutput(x.spec()));
    return peers.SendReceive(x.input(), x.spec(), to, output, x.spec(), from);
  });
}

}  // namespace pardev
