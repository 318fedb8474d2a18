#include "tests/gpu_double/nccl_fabric.h"

#include <nccl.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <mutex>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "pardev/collectives/dtype.h"
#include "tests/gpu_double/extension.h"

namespace pardev::gpu_double {
namespace {

DType DTypeFor(ncclDataType_t type) {
  // In the order of ncclDataType_t.
  constexpr DType kTypes[] = {DType::kInt8,    DType::kUint8,   DType::kInt32,
                              DType::kUint32,  DType::kInt64,   DType::kUint64,
                              DType::kFloat16, DType::kFloat32, DType::kFloat64,
                              DType::kBFloat16};
  return kTypes[type];
}

// One hop, which rounds to T. Min and max drop NaN.
template <typename T>
T Combine(ncclRedOp_t op, T a, T b) {
  if constexpr (std::is_class_v<T>) {
    return T::FromFloat(Combine(op, a.ToFloat(), b.ToFloat()));
  } else if constexpr (std::is_floating_point_v<T>) {
    if (op == ncclMin) return std::fmin(a, b);
    if (op == ncclMax) return std::fmax(a, b);
    return op == ncclProd ? a * b : a + b;
  } else {
    if (op == ncclMin) return std::min(a, b);
    if (op == ncclMax) return std::max(a, b);
    const auto x = static_cast<uint64_t>(+a);
    const auto y = static_cast<uint64_t>(+b);
    return static_cast<T>(op == ncclProd ? x * y : x + y);
  }
}

// Goes round a ring that starts at the last rank. A mean scales each float
// first, and divides an integer sum that may have wrapped.
template <typename T>
T ReduceElement(ncclRedOp_t op, const std::vector<const void*>& inputs,
                size_t index) {
  const int size = static_cast<int>(inputs.size());
  const auto load = [&](int rank) {
    const T value = static_cast<const T*>(inputs[rank])[index];
    if constexpr (std::is_class_v<T>) {
      if (op == ncclAvg) {
        return Combine(ncclProd, value, T::FromFloat(1.0F / size));
      }
    } else if constexpr (std::is_floating_point_v<T>) {
      if (op == ncclAvg) return value * (T{1} / size);
    }
    return value;
  };
  T result = load(size - 1);
  for (int rank = 0; rank + 1 < size; ++rank) {
    result = Combine(op, result, load(rank));
  }
  if constexpr (std::is_integral_v<T>) {
    if (op == ncclAvg) return static_cast<T>(result / size);
  }
  return result;
}

// What every rank's output is cut from.
std::vector<char> Compute(const NcclCall& call,
                          const std::vector<const void*>& inputs) {
  const int size = static_cast<int>(inputs.size());
  std::vector<char> result;
  if (call.kind == NcclKind::kBroadcast || call.kind == NcclKind::kAllGather) {
    for (int rank = 0; rank < size; ++rank) {
      const auto* input = static_cast<const char*>(inputs[rank]);
      result.insert(result.end(), input, input + call.InputBytes(rank, size));
    }
    return result;
  }
  result.resize(call.InputBytes(0, size));
  VisitDType(DTypeFor(call.type), [&]<typename T>(T value) {
    for (size_t i = 0; i < result.size() / sizeof(T); ++i) {
      value = ReduceElement<T>(call.reduction, inputs, i);
      std::memcpy(&result[i * sizeof(T)], &value, sizeof(T));
    }
  });
  return result;
}

bool IsTransfer(NcclKind kind) {
  return kind == NcclKind::kSend || kind == NcclKind::kReceive;
}

}  // namespace

size_t NcclCall::Bytes() const { return count * ElementSize(DTypeFor(type)); }

size_t NcclCall::InputBytes(int rank, int size) const {
  if (kind == NcclKind::kReceive) return 0;
  if (kind == NcclKind::kBroadcast && rank != peer) return 0;
  return kind == NcclKind::kReduceScatter ? Bytes() * size : Bytes();
}

size_t NcclCall::OutputBytes(int rank, int size) const {
  if (kind == NcclKind::kSend) return 0;
  if (kind == NcclKind::kReduce && rank != peer) return 0;
  return kind == NcclKind::kAllGather ? Bytes() * size : Bytes();
}

void NcclFabric::RunKernel(int rank, const std::vector<NcclCall>& calls) {
  std::unique_lock lock(mutex_);
  std::vector<std::shared_ptr<Posting>> mine;
  for (const NcclCall& call : calls) {
    mine.push_back(std::make_shared<Posting>(
        Posting{.call = call, .rank = rank, .abandoned = aborted_[rank]}));
    if (!folder_.empty()) Export(*mine.back());
    Post(mine.back());
  }
  const auto has_ended = [&] {
    if (!folder_.empty()) Import();
    MatchCollectives();
    return aborted_[rank] ||
           std::ranges::all_of(mine, [](const auto& p) { return p->done; });
  };
  if (folder_.empty()) changed_.wait(lock, has_ended);
  while (!changed_.wait_for(lock, std::chrono::milliseconds(1), has_ended)) {
  }
  for (const std::shared_ptr<Posting>& posting : mine) {
    if (posting->done && !posting->abandoned) continue;
    Spoil(*posting);
    posting->abandoned = true;
  }
  MatchCollectives();
}

void NcclFabric::Post(const std::shared_ptr<Posting>& posting) {
  const NcclCall& call = posting->call;
  QueueOf(call.kind, posting->rank, call.peer).push_back(posting);
  if (call.kind == NcclKind::kSend) MatchTransfer(posting->rank, call.peer);
  if (call.kind == NcclKind::kReceive) MatchTransfer(call.peer, posting->rank);
}

std::string NcclFabric::FileOf(int rank, const std::string& name) const {
  return folder_ + "/" + std::to_string(rank) + "." + name;
}

void NcclFabric::Announce(int rank, const std::string& step) {
  const std::scoped_lock lock(mutex_);
  is_local_[rank] = true;
  if (announced_.emplace(rank, step).second && !folder_.empty()) {
    std::ofstream(FileOf(rank, step)).flush();
  }
}

bool NcclFabric::HasAnnounced(int rank, const std::string& step) {
  const std::scoped_lock lock(mutex_);
  return announced_.contains({rank, step}) ||
         (!folder_.empty() && std::filesystem::exists(FileOf(rank, step)));
}

void NcclFabric::Export(const Posting& posting) {
  const std::string file =
      FileOf(posting.rank, std::to_string(++files_[posting.rank]));
  const size_t bytes =
      posting.abandoned ? 0 : posting.call.InputBytes(posting.rank, size());
  std::ofstream(file + ".part")
      .put(posting.abandoned ? 1 : 0)
      .write(reinterpret_cast<const char*>(&posting.call), sizeof(NcclCall))
      .write(static_cast<const char*>(posting.call.input), bytes);
  std::filesystem::rename(file + ".part", file);
}

void NcclFabric::Import() {
  for (int rank = 0; rank < size(); ++rank) {
    while (!is_local_[rank]) {
      std::ifstream file(FileOf(rank, std::to_string(files_[rank] + 1)));
      if (!file) break;
      ++files_[rank];
      const auto posting = std::make_shared<Posting>(
          Posting{.rank = rank, .abandoned = file.get() != 0});
      NcclCall& call = posting->call;
      file.read(reinterpret_cast<char*>(&call), sizeof(call));
      const size_t bytes = call.InputBytes(rank, size());
      posting->memory.resize(bytes + call.OutputBytes(rank, size()));
      file.read(posting->memory.data(), bytes);
      call.input = posting->memory.data();
      call.output = posting->memory.data() + bytes;
      Post(posting);
    }
  }
}

void NcclFabric::Abort(int rank) {
  const std::scoped_lock lock(mutex_);
  aborted_[rank] = true;
  changed_.notify_all();
}

void NcclFabric::HoldAllReduces(bool hold) {
  const std::scoped_lock lock(mutex_);
  hold_all_reduces_ = hold;
  changed_.notify_all();  // Only a stream's thread may touch the buffers.
}

// All of a rank's collectives share one queue.
NcclFabric::Queue& NcclFabric::QueueOf(NcclKind kind, int rank, int peer) {
  if (IsTransfer(kind)) return queues_[{kind, rank, peer}];
  return queues_[{NcclKind::kAllReduce, rank, 0}];
}

void NcclFabric::MatchCollectives() {
  while (true) {
    std::vector<Posting*> postings;
    for (int rank = 0; rank < size(); ++rank) {
      const Queue& queue = QueueOf(NcclKind::kAllReduce, rank, 0);
      if (queue.empty()) return;
      postings.push_back(queue.front().get());
    }
    if (hold_all_reduces_ && postings[0]->call.kind == NcclKind::kAllReduce &&
        postings[0]->call.type != ncclUint8 &&
        std::ranges::none_of(postings, &Posting::abandoned)) {
      return;
    }
    Complete(postings);
    for (int rank = 0; rank < size(); ++rank) {
      QueueOf(NcclKind::kAllReduce, rank, 0).pop_front();
    }
  }
}

void NcclFabric::MatchTransfer(int from, int to) {
  Queue& sends = QueueOf(NcclKind::kSend, from, to);
  Queue& receives = QueueOf(NcclKind::kReceive, to, from);
  if (sends.empty() || receives.empty()) return;
  Complete({sends.front().get(), receives.front().get()});
  sends.pop_front();
  receives.pop_front();
}

// `postings` are those of every rank, or a send and its receive.
void NcclFabric::Complete(const std::vector<Posting*>& postings) {
  const NcclCall& first = postings[0]->call;
  const auto signature = [](const NcclCall& call) {
    return IsTransfer(call.kind)
               ? std::tuple(NcclKind::kSend, call.count, call.type, ncclSum, 0)
               : std::tuple(call.kind, call.count, call.type, call.reduction,
                            call.peer);
  };
  bool garbage = false;
  std::vector<const void*> inputs;
  for (Posting* posting : postings) {
    posting->done = true;
    inputs.push_back(posting->call.input);
    garbage = garbage || posting->abandoned;
    if (signature(posting->call) != signature(first)) {
      ReportViolation("NCCL's ranks made calls that do not match");
      garbage = true;
    }
  }
  changed_.notify_all();

  if (garbage) {
    for (const Posting* posting : postings) {
      if (!posting->abandoned) Spoil(*posting);
    }
  } else if (IsTransfer(first.kind)) {
    std::copy_n(static_cast<const char*>(first.input), first.Bytes(),
                static_cast<char*>(postings[1]->call.output));
  } else {
    const std::vector<char> result = Compute(first, inputs);
    for (const Posting* posting : postings) {
      const size_t bytes = first.OutputBytes(posting->rank, size());
      const size_t offset =
          first.kind == NcclKind::kReduceScatter ? posting->rank * bytes : 0;
      // A broadcast in place leaves the root's buffer alone.
      if (first.kind == NcclKind::kBroadcast && posting->rank == first.peer &&
          posting->call.input == posting->call.output) {
        continue;
      }
      std::copy_n(result.data() + offset, bytes,
                  static_cast<char*>(posting->call.output));
    }
  }
}

void NcclFabric::Spoil(const Posting& posting) const {
  const NcclCall& call = posting.call;
  if (call.kind == NcclKind::kBroadcast && posting.rank == call.peer) return;
  std::fill_n(static_cast<char*>(call.output),
              call.OutputBytes(posting.rank, size()), 0x5A);
}

}  // namespace pardev::gpu_double
