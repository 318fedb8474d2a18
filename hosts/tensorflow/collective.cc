#include "hosts/tensorflow/collective.h"

#include <algorithm>
#include <cstdint>
#include <iterator>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "hosts/tensorflow/component.h"
#include "hosts/tensorflow/gpu_handover.h"
#include "hosts/tensorflow/proto_message.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/reduction.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::tf {

absl::StatusOr<Collective> Collective::Parse(const ProtoMessage& message,
                                             int field) {
  const auto text = [&](absl::string_view name) {
    return message.MapValue(field, name).String(kAttrValueString);
  };
  Collective collective;
  const absl::string_view kind = text("kind");
  if (kind == "broadcast") {
    collective.kind_ = Kind::kBroadcast;
  } else if (kind == "all_gather") {
    collective.kind_ = Kind::kAllGather;
  } else if (kind != "all_reduce") {
    return absl::InvalidArgumentError(
        absl::StrCat("\"", kind,
                     "\" is no kind of collective; use all_reduce, broadcast "
                     "or all_gather"));
  }
  if (const absl::string_view name = text("reduction"); !name.empty()) {
    const auto* found = std::ranges::find(kReductions, name, ReductionName);
    if (found == std::end(kReductions)) {
      return absl::InvalidArgumentError(
          absl::StrCat("\"", name,
                       "\" is no reduction; use sum, prod, min, max, mean, "
                       "and, or or xor"));
    }
    collective.reduction_ = *found;
  }
  const auto root = static_cast<int64_t>(
      message.MapValue(field, "root").Integer(kAttrValueInteger));
  collective.root_ = static_cast<int>(root);
  if (collective.root_ != root) {
    return absl::InvalidArgumentError(
        absl::StrCat("the root ", root, " is no rank"));
  }
  return collective;
}

absl::StatusOr<Tensor> Collective::RunOne(Replica& replica,
                                          const Tensor& input) const {
  switch (kind_) {
    case Kind::kBroadcast:
      return replica.Broadcast(input, root_);
    case Kind::kAllGather:
      return replica.AllGather(input);
    default:
      return replica.AllReduce(input, reduction_);
  }
}

absl::StatusOr<Tensors> Collective::RunEach(
    Replica& replica, absl::Span<const Tensor> inputs) const {
  Tensors outputs;
  for (const Tensor& input : inputs) {
    PARDEV_ASSIGN_OR_RETURN(outputs.emplace_back(), RunOne(replica, input));
  }
  return outputs;
}

// As one call where there is one, so that TensorFlow copies and allocates
// before any kernel waits for a peer.
absl::StatusOr<Tensors> Collective::EnqueueOnGpu(
    Replica& replica, absl::Span<const Tensor> inputs) const {
  Tensors lent;
  for (const Tensor& input : inputs) {
    PARDEV_ASSIGN_OR_RETURN(lent.emplace_back(),
                            ComponentTensor::Of(input).LendOnGpu());
  }
  if (lent.size() == 1 || kind_ == Kind::kAllGather)
    return RunEach(replica, lent);
  return kind_ == Kind::kBroadcast ? replica.BroadcastMany(lent, root_)
                                   : replica.AllReduceMany(lent, reduction_);
}

absl::StatusOr<Tensors> Collective::Run(Replica& replica,
                                        absl::Span<const Tensor> inputs) const {
  for (const Tensor& input : inputs) {
    if (!HasBytes(input->dtype())) {
      return absl::InvalidArgumentError(
          "a collective takes bool, integers, floats and complex numbers; "
          "quantized, string, variant and resource tensors must be converted "
          "or "
          "unpacked");
    }
  }
  if (replica.device().traits().cuda_device) {
    PARDEV_ASSIGN_OR_RETURN(const Communicator* const peers,
                            replica.communicator());
    if (peers->uses_gpu_memory()) {
      return RunOnGpu(replica, [&] { return EnqueueOnGpu(replica, inputs); });
    }
  }
  return RunEach(replica, inputs);
}

}  // namespace pardev::internal::tf
