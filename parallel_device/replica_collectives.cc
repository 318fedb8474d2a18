// Replica's collectives: Communicator's, on tensors.

#include <cstdint>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "device_thread/errors.h"
#include "parallel_device/host_bytes.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/reduction.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {
namespace {

using internal::HostBytes;

// The memory of one collective on one replica: the tensors' own if the back end
// can use it, and otherwise copies on the host.
class Operands {
 public:
  Operands(Replica& replica, const Communicator& peers)
      : replica_(replica), on_gpu_(peers.uses_gpu_memory()) {}

  absl::Status SetInput(const Tensor& tensor) {
    PARDEV_ASSIGN_OR_RETURN(input_, replica_.Local(tensor));
    PARDEV_ASSIGN_OR_RETURN(spec_, input_->spec());
    if (on_gpu_ || input_->device()->traits().host_memory) {
      input_data_ = input_->data();
      // The work that wrote it may have failed, and a read says how.
      if (input_data_ == nullptr && spec_.ByteSize().value_or(0) != 0) {
        return HostBytes::CopyOf(*input_).status();
      }
    } else {
      PARDEV_ASSIGN_OR_RETURN(input_copy_, HostBytes::CopyOf(*input_));
      input_data_ = input_copy_.bytes().data();
    }
    return absl::OkStatus();
  }

  const TensorSpec& spec() const { return spec_; }
  const void* input() const { return input_data_; }

  absl::StatusOr<void*> AllocateOutput(const TensorSpec& spec) {
    if (on_gpu_ || replica_.device().traits().host_memory) {
      PARDEV_ASSIGN_OR_RETURN(Allocation output,
                              replica_.device().Allocate(spec));
      output_ = std::move(output.tensor);
      return output.data;
    }
    PARDEV_ASSIGN_OR_RETURN(output_copy_, HostBytes::Allocate(spec));
    return output_copy_->bytes().data();
  }

  // The output, or the input if none was allocated.
  absl::StatusOr<Tensor> TakeResult() {
    if (output_copy_) {
      return replica_.device().CopyFromHost(output_copy_->spec(),
                                            output_copy_->bytes());
    }
    return std::move(output_ != nullptr ? output_ : input_);
  }

 private:
  Replica& replica_;
  bool on_gpu_;
  Tensor input_;
  TensorSpec spec_;
  const void* input_data_ = nullptr;
  HostBytes input_copy_;
  Tensor output_;
  std::optional<HostBytes> output_copy_;
};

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

// `spec` with `rows` rows; a scalar gains a dimension.
TensorSpec WithRows(TensorSpec spec, int64_t rows) {
  if (spec.shape.empty()) spec.shape.push_back(0);
  spec.shape[0] = rows;
  return spec;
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
    const int64_t rows = x.spec().shape.empty() ? 0 : x.spec().shape[0];
    const TensorSpec shard =
        WithRows(x.spec(), ShardOf(rows, rank_, size()).size);
    PARDEV_ASSIGN_OR_RETURN(void* const output, x.AllocateOutput(shard));
    return peers.ReduceScatter(x.input(), output, x.spec(), reduction);
  });
}

absl::StatusOr<Tensor> Replica::AllToAll(const Tensor& input) {
  return Collect(*this, &input, [&](Communicator& peers, Operands& x) {
    PARDEV_ASSIGN_OR_RETURN(void* const output, x.AllocateOutput(x.spec()));
    return peers.AllToAll(x.input(), output, x.spec());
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
