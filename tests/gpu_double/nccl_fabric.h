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
#include <set>
#include <string>
#include <tuple>
#include <utility>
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
  // With a `folder`, some ranks may be in other processes. Each call is then
  // also a file there, which those processes post on their own fabric.
  NcclFabric(int size, std::string folder)
      : folder_(std::move(folder)),
        aborted_(size),
        is_local_(size),
        files_(size) {}

  // A rank of this process begins a step that its peers must take too; and
  // whether a rank of any process has.
  void Announce(int rank, const std::string& step);
  bool HasAnnounced(int rank, const std::string& step);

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
    bool abandoned = false;    // Its buffers are gone.
    std::vector<char> memory;  // The buffers of another process's rank.
  };
  using Queue = std::deque<std::shared_ptr<Posting>>;

  int size() const { return static_cast<int>(aborted_.size()); }
  Queue& QueueOf(NcclKind kind, int rank, int peer);
  void Post(const std::shared_ptr<Posting>& posting);
  std::string FileOf(int rank, const std::string& name) const;
  void Export(const Posting& posting);
  void Import();
  void MatchCollectives();
  void MatchTransfer(int from, int to);
  void Complete(const std::vector<Posting*>& postings);
  void Spoil(const Posting& posting) const;

  const std::string folder_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<bool> aborted_;
  std::vector<bool> is_local_;
  std::vector<int> files_;  // Written or read so far, for each rank.
  std::set<std::pair<int, std::string>> announced_;
  bool hold_all_reduces_ = false;
  std::map<std::tuple<NcclKind, int, int>, Queue> queues_;
};

}  // namespace pardev::gpu_double

#endif  // PARDEV_TESTS_GPU_DOUBLE_NCCL_FABRIC_H_
