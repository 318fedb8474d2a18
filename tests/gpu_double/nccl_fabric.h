// The GPU side of the double of NCCL: what its kernels do.

#ifndef PARDEV_TESTS_GPU_DOUBLE_NCCL_FABRIC_H_
#define PARDEV_TESTS_GPU_DOUBLE_NCCL_FABRIC_H_

#include <nccl.h>

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <tuple>
#include <vector>

namespace pardev::gpu_double {

enum class NcclKind {
  kAllReduce,
  kReduce,
  kReduceScatter,
  kBroadcast,
  kAllGather,
  kSend,
  kReceive,
};

struct NcclCall {
  size_t Bytes() const;  // Of `count` elements.
  size_t InputBytes(int rank, int size) const;
  size_t OutputBytes(int rank, int size) const;

  NcclKind kind;
  const void* input;
  void* output;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t reduction = ncclSum;
  int peer = 0;
};

// Joins the ranks of one communicator. Thread-safe.
class NcclFabric {
 public:
  explicit NcclFabric(int size) : aborted_(size) {}

  // Blocks until all the calls have met their peers'. If the rank is aborted
  // first, its outputs get garbage, and so do those of the peers, now or later.
  void RunKernel(int rank, const std::vector<NcclCall>& calls);

  void Abort(int rank);
  void HoldAllReduces(bool hold);

 private:
  struct Posting {
    NcclCall call;
    int rank;
    bool done = false;
    bool abandoned = false;  // Its buffers are gone.
  };
  using Queue = std::deque<std::shared_ptr<Posting>>;

  int size() const { return static_cast<int>(aborted_.size()); }
  Queue& QueueOf(NcclKind kind, int rank, int peer);
  void MatchCollectives();
  void MatchTransfer(int from, int to);
  void Complete(const std::vector<Posting*>& postings);
  void Spoil(const Posting& posting) const;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<bool> aborted_;
  bool hold_all_reduces_ = false;
  std::map<std::tuple<NcclKind, int, int>, Queue> queues_;
};

}  // namespace pardev::gpu_double

#endif  // PARDEV_TESTS_GPU_DOUBLE_NCCL_FABRIC_H_
