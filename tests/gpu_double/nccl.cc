// The host side of the double of NCCL: its functions, and the rules for calling
// them.

#include <nccl.h>
#include <sys/stat.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "tests/gpu_double/control.h"
#include "tests/gpu_double/extension.h"
#include "tests/gpu_double/nccl_control.h"
#include "tests/gpu_double/nccl_fabric.h"

namespace pardev::gpu_double {
namespace {

// The ranks that came with one id, or from one split.
struct World {
  std::shared_ptr<NcclFabric> fabric;
  size_t size = 0;
  bool aborted = false;
  std::map<int, int> gpu_of_rank;  // Of this process.
  std::string folder;              // If other processes share it.
  World* child = nullptr;
  // By rank and peer: the launches of the one that need one of the other's.
  std::map<std::pair<int, int>, int> launches;
};

enum class Stage {
  kConnecting,
  kReady,
  kSplitting,
  kLaunching,
  kFinalizing,
  kFinalized
};

struct Rank {
  World* world;
  int rank;
  int gpu;
  bool blocking;
  bool shares = false;       // With the child of a split.
  Rank* relative = nullptr;  // Its parent or child, if they share.
  Stage stage = Stage::kConnecting;
  bool entered = false;  // A thread is inside a call on it.
  bool aborted = false;
  bool gone = false;
  ncclResult_t error = ncclSuccess;
  std::set<std::string> routes;  // Connected so far.
  std::vector<NcclCall> calls;   // Not enqueued yet.
  cudaStream_t stream = nullptr;
  Rank* child = nullptr;
  ncclComm_t* child_handle = nullptr;
};

// Lives from a kernel's launch to its end.
struct Kernel {
  const Rank* rank;
};

// Nothing is ever freed, so that a late use is reported.
struct State {
  std::mutex mutex;
  std::deque<World> worlds;
  std::deque<Rank> ranks;
  std::vector<std::weak_ptr<Kernel>> kernels;
  std::set<NcclStep> hung;
  std::optional<bool> force_blocking;
  bool ranks_are_processes = false;
  int ended_kernels = 0;
  const char* last_error = "";
  std::string shared_folder;
  int version = NCCL_VERSION_CODE;
};

State& Global();
void CheckAllocation(const std::string& function);

void Reset() {
  ResumeNccl(NcclStep::kAllReduce);
  State& state = Global();
  const std::scoped_lock lock(state.mutex);
  state.hung.clear();
  state.force_blocking.reset();
  state.ranks_are_processes = false;
  state.ended_kernels = 0;
  state.last_error = "";
  state.version = NCCL_VERSION_CODE;
}

State& Global() {
  static State* const state = [] {
    OnReset(Reset);
    OnAllocation(CheckAllocation);
    return new State;
  }();
  return *state;
}

struct Group {
  int depth = 0;
  Rank* rank = nullptr;
  ncclResult_t error = ncclSuccess;
};
thread_local Group group;
thread_local const Rank* last_launched = nullptr;

ncclResult_t Violation(const std::string& function, const std::string& what) {
  ReportViolation(function + " " + what);
  return ncclInvalidUsage;
}

Rank& RankOf(ncclComm_t comm) { return *reinterpret_cast<Rank*>(comm); }

// The functions from here to Finish need the mutex.
ncclResult_t CheckHandle(const std::string& function, ncclComm_t comm) {
  if (comm == nullptr) return Violation(function, "got a null communicator");
  if (RankOf(comm).gone) {
    return Violation(function, "came after ncclCommAbort or ncclCommDestroy");
  }
  if (RankOf(comm).entered) {
    return Violation(function, "came while another thread was inside a call");
  }
  return ncclSuccess;
}

ncclResult_t CheckReady(const std::string& function, ncclComm_t comm) {
  if (const ncclResult_t error = CheckHandle(function, comm)) return error;
  const Rank& me = RankOf(comm);
  if (me.error != ncclSuccess) return me.error;
  if (me.stage == Stage::kReady) return ncclSuccess;
  return Violation(function, me.stage == Stage::kFinalized
                                 ? "came after ncclCommFinalize"
                                 : "came while another call was in progress");
}

ncclResult_t CheckBuffers(const std::string& function, const Rank& me,
                          const NcclCall& call) {
  const int size = static_cast<int>(me.world->size);
  if (call.type > ncclBfloat16 || call.reduction > ncclAvg || call.peer < 0 ||
      call.peer >= size) {
    return Violation(function, "got a bad type, reduction or rank");
  }
  const size_t input_bytes = call.InputBytes(me.rank, size);
  const size_t output_bytes = call.OutputBytes(me.rank, size);
  if (!CheckDeviceMemory(call.input, input_bytes, me.gpu, function) ||
      !CheckDeviceMemory(call.output, output_bytes, me.gpu, function)) {
    return ncclInvalidArgument;
  }
  const auto input = reinterpret_cast<uintptr_t>(call.input);
  const auto output = reinterpret_cast<uintptr_t>(call.output);
  const size_t part = me.rank * call.Bytes();
  const bool in_place =
      input + (call.kind == NcclKind::kReduceScatter ? part : 0) ==
      output + (call.kind == NcclKind::kAllGather ? part : 0);
  if (!in_place && std::max(input, output) <
                       std::min(input + input_bytes, output + output_bytes)) {
    return Violation(function, "got buffers that overlap");
  }
  return ncclSuccess;
}

// Communicators that share a GPU must use it one after another. Kernels that
// must wait for each other's end can only do so in one order on all GPUs.
void CheckOrder(const std::vector<std::weak_ptr<Kernel>>& earlier) {
  const std::scoped_lock lock(Global().mutex);
  for (const std::weak_ptr<Kernel>& weak : earlier) {
    const std::shared_ptr<Kernel> kernel = weak.lock();
    if (kernel != nullptr && !kernel->rank->world->aborted) {
      ReportViolation("the kernels of two NCCL communicators overlap on a GPU");
    }
  }
}

bool IsTransfer(const NcclCall& call) { return call.kind >= NcclKind::kSend; }

std::vector<int> PeersOf(const Rank& me, const NcclCall& call) {
  if (IsTransfer(call)) return {call.peer};
  std::vector<int> all(me.world->size);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

// An allocation or a free may wait for a kernel, under a lock of the process.
// That never ends if the kernel waits for a launch that needs the lock.
void CheckIsNotAhead(const Rank& me, const std::string& function) {
  World& world = *me.world;
  if (world.aborted || Global().ranks_are_processes) return;
  for (const auto& [peer, gpu] : world.gpu_of_rank) {
    if (world.launches[{me.rank, peer}] > world.launches[{peer, me.rank}]) {
      Violation(function,
                "may deadlock behind a kernel that a peer of this "
                "process has yet to launch");
      return;
    }
  }
}

void CheckAllocation(const std::string& function) {
  const std::scoped_lock lock(Global().mutex);
  if (last_launched != nullptr) CheckIsNotAhead(*last_launched, function);
}

bool AllHaveAnnounced(const Rank& me, const std::vector<int>& peers,
                      const std::string& step) {
  return std::ranges::all_of(peers, [&](int peer) {
    return me.world->fabric->HasAnnounced(peer, step);
  });
}

bool Meet(const Rank& me, const std::string& step) {
  me.world->fabric->Announce(me.rank, step);
  return AllHaveAnnounced(me, PeersOf(me, {NcclKind::kAllReduce}), step);
}

// The first call of a kind, or between two ranks, allocates and needs its
// peers.
bool ConnectRoutes(Rank& me) {
  bool connected = true;
  for (const NcclCall& call : me.calls) {
    const bool sends = call.kind == NcclKind::kSend;
    const std::string route =
        IsTransfer(call) ? std::to_string(sends ? me.rank : call.peer) + "to" +
                               std::to_string(sends ? call.peer : me.rank)
                         : "kind" + std::to_string(static_cast<int>(call.kind));
    if (me.routes.contains(route) || me.world->size == 1) continue;
    if (!me.world->fabric->HasAnnounced(me.rank, route)) {
      CheckIsNotAhead(me, "connecting");
      me.world->fabric->Announce(me.rank, route);
    }
    if (Global().hung.contains(NcclStep::kTransport) ||
        !AllHaveAnnounced(me, PeersOf(me, call), route)) {
      connected = false;
    } else {
      me.routes.insert(route);
    }
  }
  return connected;
}

void EnqueueKernel(Rank& me) {
  last_launched = &me;
  for (const NcclCall& call : me.calls) {
    for (const int peer : PeersOf(me, call))
      ++me.world->launches[{me.rank, peer}];
  }
  std::vector<std::weak_ptr<Kernel>>& kernels = Global().kernels;
  std::erase_if(kernels, [](const auto& old) { return old.expired(); });
  std::vector<std::weak_ptr<Kernel>> earlier;
  for (const std::weak_ptr<Kernel>& weak : kernels) {
    const std::shared_ptr<Kernel> other = weak.lock();
    if (other != nullptr && other->rank->gpu == me.gpu &&
        other->rank->world != me.world && !me.world->aborted) {
      earlier.push_back(weak);
    }
  }
  auto kernel = std::make_shared<Kernel>(Kernel{&me});
  kernels.push_back(kernel);
  const cudaError_t error =
      Enqueue(me.stream, [fabric = me.world->fabric, rank = me.rank,
                          calls = std::exchange(me.calls, {}), earlier,
                          kernel = std::move(kernel),
                          pending = MarkCollectivePending(me.gpu)]() mutable {
        if (!earlier.empty()) CheckOrder(earlier);
        fabric->RunKernel(rank, calls);
        pending.reset();
        const std::scoped_lock lock(Global().mutex);
        kernel.reset();
        ++Global().ended_kernels;
      });
  if (error != cudaSuccess) me.error = ncclUnhandledCudaError;
}

// What NCCL's background threads would have done by now. A call makes progress
// only when polled, so whoever does not poll finds its work missing.
ncclResult_t Progress(Rank& me) {
  const std::set<NcclStep>& hung = Global().hung;
  if (me.error != ncclSuccess) return me.error;
  if (me.aborted) {
    // A launch in progress may get through at the last moment.
    if (me.stage == Stage::kLaunching) EnqueueKernel(me);
    return me.error = ncclInternalError;
  }
  if (me.stage == Stage::kConnecting) {
    if (!Meet(me, "init") || hung.contains(NcclStep::kConnect)) {
      return ncclInProgress;
    }
    std::set<int> gpus;
    for (const auto& [rank, gpu] : me.world->gpu_of_rank) gpus.insert(gpu);
    if (gpus.size() < me.world->gpu_of_rank.size()) {
      me.error = ncclInvalidUsage;
      Global().last_error = "Duplicate GPU detected";
    }
    me.stage = Stage::kReady;
  } else if (me.stage == Stage::kSplitting) {
    if (!Meet(me, "split")) return ncclInProgress;
    me.child->gone = false;
    *me.child_handle = reinterpret_cast<ncclComm_t>(me.child);
    me.stage = Stage::kReady;
  } else if (me.stage == Stage::kLaunching) {
    if (!ConnectRoutes(me) || hung.contains(NcclStep::kLaunch)) {
      return ncclInProgress;
    }
    EnqueueKernel(me);
    me.stage = Stage::kReady;
  } else if (me.stage == Stage::kFinalizing) {
    if (hung.contains(NcclStep::kFinalize)) return ncclInProgress;
    me.stage = Stage::kFinalized;
  }
  return me.error;
}

void Nap(std::unique_lock<std::mutex>& lock) {
  lock.unlock();
  std::this_thread::sleep_for(std::chrono::microseconds(200));
  lock.lock();
}

// Ends a call that has work left to do.
ncclResult_t Finish(Rank& me, Stage stage, std::unique_lock<std::mutex>& lock) {
  me.stage = stage;
  if (!me.blocking) return ncclInProgress;
  me.entered = true;
  if (stage == Stage::kLaunching) {
    lock.unlock();
    AwaitCudaLock();
    lock.lock();
  }
  while (Progress(me) == ncclInProgress) Nap(lock);
  me.entered = false;
  return me.error;
}

Rank& Join(World& world, int size, int rank, int gpu,
           const ncclConfig_t& config) {
  State& state = Global();
  if (world.fabric == nullptr) {
    world.size = size;
    world.fabric = std::make_shared<NcclFabric>(size, world.folder);
    world.fabric->HoldAllReduces(state.hung.contains(NcclStep::kAllReduce));
  }
  world.gpu_of_rank.emplace(rank, gpu);
  world.fabric->Announce(rank, "init");
  state.ranks.push_back({&world, rank, gpu,
                         state.force_blocking.value_or(config.blocking != 0),
                         config.splitShare == 1});
  return state.ranks.back();
}

// What ends both an abort and a destruction.
void Free(Rank& me, std::unique_lock<std::mutex>& lock) {
  const auto is_mine = [&](const std::weak_ptr<Kernel>& weak) {
    const std::shared_ptr<Kernel> kernel = weak.lock();
    return kernel != nullptr && kernel->rank == &me;
  };
  while (std::ranges::any_of(Global().kernels, is_mine)) Nap(lock);
  lock.unlock();
  AwaitCudaLock();
  lock.lock();
  me.gone = true;
}

ncclResult_t Add(const std::string& function, const NcclCall& call,
                 ncclComm_t comm, cudaStream_t stream, int planned_error) {
  if (const ncclResult_t error = CheckReady(function, comm)) return error;
  Rank& me = RankOf(comm);
  if (planned_error != 0) {
    return me.error = static_cast<ncclResult_t>(planned_error);
  }
  if (GpuOf(stream) != me.gpu) {
    return Violation(function, "got a stream of another GPU");
  }
  if (!me.calls.empty() && stream != me.stream) {
    return Violation(function, "put a second stream in a group");
  }
  if (const ncclResult_t error = CheckBuffers(function, me, call)) return error;
  me.stream = stream;
  // An empty collective is dropped, and so strands peers that have data.
  if (call.count != 0 || IsTransfer(call)) me.calls.push_back(call);
  return ncclSuccess;
}

ncclResult_t Submit(const std::string& function, const NcclCall& call,
                    ncclComm_t comm, cudaStream_t stream) {
  const int planned_error = BeginCall(function);
  std::unique_lock lock(Global().mutex);
  const ncclResult_t error = Add(function, call, comm, stream, planned_error);
  if (group.depth > 0) {
    if (error != ncclSuccess) return group.error = error;
    if (group.rank != nullptr && group.rank != &RankOf(comm)) {
      return Violation(function, "put a second communicator in a group");
    }
    group.rank = &RankOf(comm);
    return ncclSuccess;
  }
  if (error != ncclSuccess) return error;
  return Finish(RankOf(comm), Stage::kLaunching, lock);
}

void SetHung(NcclStep step, bool hung) {
  State& state = Global();
  const std::scoped_lock lock(state.mutex);
  hung ? (void)state.hung.insert(step) : (void)state.hung.erase(step);
  if (step != NcclStep::kAllReduce) return;
  for (const World& world : state.worlds) {
    if (world.fabric != nullptr) world.fabric->HoldAllReduces(hung);
  }
}

}  // namespace

void HangNccl(NcclStep step) { SetHung(step, true); }
void ResumeNccl(NcclStep step) { SetHung(step, false); }

void RaiseNcclError(int gpu) {
  const std::scoped_lock lock(Global().mutex);
  for (Rank& rank : Global().ranks) {
    if (rank.gpu == gpu) rank.error = ncclRemoteError;
  }
  Global().last_error = "Connection closed by remote peer";
}

void ForceBlockingNccl(bool blocking) {
  const std::scoped_lock lock(Global().mutex);
  Global().force_blocking = blocking;
}

void TreatRanksAsProcesses() {
  const std::scoped_lock lock(Global().mutex);
  Global().ranks_are_processes = true;
}

int EndedNcclKernels() {
  const std::scoped_lock lock(Global().mutex);
  return Global().ended_kernels;
}

void ShareNcclThrough(const std::string& folder) {
  const std::scoped_lock lock(Global().mutex);
  Global().shared_folder = folder;
}

void SetNcclVersion(int code) {
  const std::scoped_lock lock(Global().mutex);
  Global().version = code;
}

int LiveNcclCommunicators() {
  const std::scoped_lock lock(Global().mutex);
  return static_cast<int>(
      std::ranges::count(Global().ranks, false, &Rank::gone));
}

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  const std::scoped_lock lock(Global().mutex);
  *version = Global().version;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  if (result == ncclRemoteError) return "a remote process has gone";
  return result == ncclInvalidUsage ? "invalid usage" : "some error";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  const std::scoped_lock lock(Global().mutex);
  return Global().last_error;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  if (const int error = BeginCall("ncclGetUniqueId")) {
    return static_cast<ncclResult_t>(error);
  }
  const std::scoped_lock lock(Global().mutex);
  *id = {};
  if (!Global().shared_folder.empty()) {
    const std::string pattern = Global().shared_folder + "/XXXXXX";
    pattern.copy(id->internal, sizeof(id->internal) - 1);
    return mkdtemp(id->internal) != nullptr ? ncclSuccess : ncclSystemError;
  }
  Global().worlds.emplace_back();
  const size_t number = Global().worlds.size();
  std::memcpy(id->internal, &number, sizeof(number));
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id,
                                    int rank, ncclConfig_t* config) {
  const std::string function = "ncclCommInitRankConfig";
  if (const int error = BeginCall(function)) {
    return static_cast<ncclResult_t>(error);
  }
  State& state = Global();
  std::unique_lock lock(state.mutex);
  size_t number = 0;
  std::memcpy(&number, id.internal, sizeof(number));
  if (!state.shared_folder.empty()) {
    const std::string folder = id.internal;
    number = std::ranges::find(state.worlds, folder, &World::folder) -
             state.worlds.begin() + 1;
    if (number > state.worlds.size())
      state.worlds.push_back({.folder = folder});
  }
  if (number == 0 || number > state.worlds.size() || rank < 0 || rank >= size ||
      config->magic != 0xCAFEBEEF) {
    return Violation(function, "got a bad id, rank or configuration");
  }
  World& world = state.worlds[number - 1];
  if ((world.size != 0 && std::cmp_not_equal(world.size, size)) ||
      world.gpu_of_rank.contains(rank)) {
    return Violation(function, "got an id that has been used");
  }
  Rank& me = Join(world, size, rank, CurrentGpu(), *config);
  *comm = reinterpret_cast<ncclComm_t>(&me);
  return Finish(me, Stage::kConnecting, lock);
}

// Only into one group with the same ranks.
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key,
                           ncclComm_t* child, ncclConfig_t* config) {
  const std::string function = "ncclCommSplit";
  BeginCall(function);
  std::unique_lock lock(Global().mutex);
  if (const ncclResult_t error = CheckReady(function, comm)) return error;
  Rank& me = RankOf(comm);
  if (color != 0 || key != me.rank) return ncclInvalidArgument;
  World& world = *me.world;
  if (world.child == nullptr) {
    world.child = &Global().worlds.emplace_back();
    if (!world.folder.empty()) {
      world.child->folder = world.folder + "/child";
      mkdir(world.child->folder.c_str(), S_IRWXU);
    }
  }
  me.child = &Join(*world.child, static_cast<int>(world.size), me.rank, me.gpu,
                   *config);
  me.child->stage = Stage::kReady;
  me.child->gone = true;  // Until the split ends.
  me.child_handle = child;
  if (me.shares) {
    me.relative = me.child;
    me.child->relative = &me;
  }
  return Finish(me, Stage::kSplitting, lock);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* result) {
  const std::scoped_lock lock(Global().mutex);
  const ncclResult_t error = CheckHandle("ncclCommGetAsyncError", comm);
  if (error == ncclSuccess) *result = Progress(RankOf(comm));
  return error;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  BeginCall("ncclCommFinalize");
  std::unique_lock lock(Global().mutex);
  const ncclResult_t error = CheckReady("ncclCommFinalize", comm);
  if (error != ncclSuccess) return error;
  return Finish(RankOf(comm), Stage::kFinalizing, lock);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  BeginCall("ncclCommDestroy");
  std::unique_lock lock(Global().mutex);
  const ncclResult_t error = CheckHandle("ncclCommDestroy", comm);
  if (error != ncclSuccess) return error;
  Rank& me = RankOf(comm);
  if (me.stage != Stage::kFinalized) {
    me.gone = true;
    return Violation("ncclCommDestroy", "can block without ncclCommFinalize");
  }
  for (const Rank& other : Global().ranks) {
    if (!other.gone && other.gpu == me.gpu) {
      CheckIsNotAhead(other, "ncclCommDestroy");
    }
  }
  Free(me, lock);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  std::unique_lock lock(Global().mutex);
  const ncclResult_t error = CheckHandle("ncclCommAbort", comm);
  if (error != ncclSuccess) return error;
  Rank& me = RankOf(comm);
  for (Rank* const rank : {&me, me.relative}) {
    if (rank == nullptr) continue;
    rank->aborted = rank->world->aborted = true;
    rank->world->fabric->Abort(rank->rank);
  }
  Progress(me);
  lock.unlock();
  BeginCall("ncclCommAbort");
  lock.lock();
  while (Global().hung.contains(NcclStep::kAbort)) Nap(lock);
  Free(me, lock);
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) return Violation("ncclGroupEnd", "had no group");
  if (--group.depth > 0) return ncclSuccess;
  const Group ended = std::exchange(group, {});
  if (ended.error != ncclSuccess || ended.rank == nullptr) return ended.error;
  std::unique_lock lock(Global().mutex);
  return Finish(*ended.rank, Stage::kLaunching, lock);
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count,
                           ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  return Submit("ncclAllReduce",
                {NcclKind::kAllReduce, input, output, count, type, op}, comm,
                stream);
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count,
                        ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return Submit("ncclReduce",
                {NcclKind::kReduce, input, output, count, type, op, root}, comm,
                stream);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count,
                               ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  return Submit("ncclReduceScatter",
                {NcclKind::kReduceScatter, input, output, count, type, op},
                comm, stream);
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count,
                           ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return Submit(
      "ncclBroadcast",
      {NcclKind::kBroadcast, input, output, count, type, ncclSum, root}, comm,
      stream);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count,
                           ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return Submit("ncclAllGather",
                {NcclKind::kAllGather, input, output, count, type}, comm,
                stream);
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type,
                      int peer, ncclComm_t comm, cudaStream_t stream) {
  return Submit("ncclSend",
                {NcclKind::kSend, input, nullptr, count, type, ncclSum, peer},
                comm, stream);
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return Submit(
      "ncclRecv",
      {NcclKind::kReceive, nullptr, output, count, type, ncclSum, peer}, comm,
      stream);
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

}  // namespace pardev::gpu_double
