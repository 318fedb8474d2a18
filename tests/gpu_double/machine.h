// The state of the simulated machine, shared by the files of the runtime's
// double. Everything here is guarded by Machine::mutex.

#ifndef PARDEV_TESTS_GPU_DOUBLE_MACHINE_H_
#define PARDEV_TESTS_GPU_DOUBLE_MACHINE_H_

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace pardev::gpu_double {

inline constexpr int kMaxGpus = 8;

// How many launches, copies and events a stream holds before CUDA would block.
inline constexpr size_t kQueueLength = 1024;

struct Queue;

// The end of the first `ticket` items of a queue.
struct Point {
  bool reached() const;

  std::shared_ptr<Queue> queue;
  uint64_t ticket = 0;
};

inline bool AllReached(const std::vector<Point>& points) {
  return std::ranges::all_of(points, &Point::reached);
}

// What a stream does next: wait for `after`, then run `work`, if any.
struct Item {
  std::function<void()> work;
  std::vector<Point> after;
  bool is_kernel = false;
  bool is_librarys = false;
  std::function<bool()> is_ready;  // If set, it waits for this too.
};

// A stream. Its thread outlives the handle until the items are done.
struct Queue {
  int gpu;
  std::deque<Item> items;
  uint64_t enqueued = 0;
  uint64_t completed = 0;
  bool destroyed = false;
  std::condition_variable wake;
};

inline bool Point::reached() const {
  return queue == nullptr || queue->completed >= ticket;
}

// What a test can change, and Reset restores.
struct Settings {
  struct Gpu {
    std::chrono::microseconds delay{0};
    bool hung = false;
    bool fail_next_kernel = false;
    bool has_context = false;
    cudaError_t sticky_error = cudaSuccess;
  };
  struct PlannedError {
    int error;
    int skip;
  };

  int gpu_count = 4;
  size_t memory_size = size_t{16} << 30;
  bool peer_access_possible = true;
  bool kernels_hung = false;
  std::vector<Point> locked_until;
  bool capturing = false;
  bool capture_invalidated = false;
  std::array<Gpu, kMaxGpus> gpus;
  std::map<std::string, PlannedError> planned_errors;
  std::map<std::string, int> call_counts;
  std::map<std::string, std::function<void()>> before_call;
};

struct Machine {
  // Never destroyed, since the streams' threads may outlive main.
  static Machine& Get();

  void Violation(const std::string& message);
  void CheckMaySynchronize(const std::string& function);
  void LoadModule(const void* module, const std::string& user);

  // Null, after a violation, for a stream that does not exist.
  std::shared_ptr<Queue> FindQueue(cudaStream_t stream,
                                   const std::string& user);

  // The end of all work on a GPU, or on every GPU if `gpu` is negative.
  std::vector<Point> Ends(int gpu) const;

  std::mutex mutex;
  // Signalled when an item ends or a hang does.
  std::condition_variable progress;
  Settings settings;
  std::vector<std::string> violations;
  std::vector<std::function<void()>> resets;
  void (*allocation_check)(const std::string&) = nullptr;
  int pending_collectives = 0;
  std::array<int, kMaxGpus> pending_collectives_on{};
  std::array<std::set<const void*>, kMaxGpus> modules;
  std::array<std::array<bool, kMaxGpus>, kMaxGpus> peer_enabled{};
  // Destroyed streams stay here until their work has ended.
  std::map<cudaStream_t, std::shared_ptr<Queue>> queues;
};

// One call of the runtime. Holds the machine's lock.
class Call {
 public:
  explicit Call(const char* function);

  // Runs `body`, which gives the call's result, unless the call fails early.
  // First takes CUDA's lock, and makes a context on the current GPU.
  cudaError_t Run(const std::function<cudaError_t(Call&)>& body);
  cudaError_t RunWithoutContext(const std::function<cudaError_t(Call&)>& body);

  // For a call that CUDA forbids while a thread captures a graph.
  cudaError_t CheckCapture();

  // Reports a violation, and returns `error`.
  cudaError_t Refuse(const std::string& reason,
                     cudaError_t error = cudaErrorInvalidValue);

  std::shared_ptr<Queue> Use(cudaStream_t stream) {
    return machine.FindQueue(stream, function);
  }

  // Adds `item`, unless the GPU has a sticky error, which is returned.
  cudaError_t Add(Queue& queue, Item item);

  // Blocks as a synchronizing call does.
  void Synchronize(const std::vector<Point>& points);

  cudaError_t StickyError(int gpu) const {
    return machine.settings.gpus[gpu].sticky_error;
  }

  Machine& machine;
  const std::string function;

 private:
  std::unique_lock<std::mutex> lock_;
};

// Makes `event` stand for all of `points`.
cudaError_t RecordPoints(Call& call, cudaEvent_t event,
                         std::vector<Point> points);

// Whether the range is pinned memory.
bool IsPinned(const void* address, size_t bytes);

// Whether a call of the runtime has given the calling thread a context.
bool IsThreadBound();

// Marks the calling thread as a stream's: it may not call CUDA.
void BecomeStreamThread();

// Lets the calling thread touch device memory. Where the processor has
// protection keys, any other thread that does gets a segmentation fault.
void AllowDeviceMemory();

// Reports the pointers in a kernel's argument that the kernel could not use.
void CheckKernelArgument(Call& call, const void* argument, size_t size);

}  // namespace pardev::gpu_double

#endif  // PARDEV_TESTS_GPU_DOUBLE_MACHINE_H_
