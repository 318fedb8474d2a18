#ifndef PARDEV_HOSTS_TENSORFLOW_COLLECTIVE_H_
#define PARDEV_HOSTS_TENSORFLOW_COLLECTIVE_H_

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "hosts/tensorflow/proto_message.h"
#include "pardev/collectives/reduction.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev::internal::tf {

// The meaning of one "PardevCollective" op, eager or in a function.
class Collective {
 public:
  // Reads the attributes from the map that is field `field` of `message`.
  static absl::StatusOr<Collective> Parse(const ProtoMessage& message,
                                          int field);

  // Does one replica's part for each input in turn. Blocks, on a GPU too, until
  // the results are there.
  absl::StatusOr<Tensors> Run(Replica& replica,
                              absl::Span<const Tensor> inputs) const;

 private:
  enum class Kind { kAllReduce, kBroadcast, kAllGather };

  absl::StatusOr<Tensor> RunOne(Replica& replica, const Tensor& input) const;
  absl::StatusOr<Tensors> RunEach(Replica& replica,
                                  absl::Span<const Tensor> inputs) const;
  absl::StatusOr<Tensors> EnqueueOnGpu(Replica& replica,
                                       absl::Span<const Tensor> inputs) const;

  Kind kind_ = Kind::kAllReduce;
  Reduction reduction_ = Reduction::kSum;
  int root_ = 0;
};

}  // namespace pardev::internal::tf

#endif  // PARDEV_HOSTS_TENSORFLOW_COLLECTIVE_H_
