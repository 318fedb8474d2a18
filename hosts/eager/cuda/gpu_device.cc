#include "hosts/eager/cuda/gpu_device.h"

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "device_thread/errors.h"
#include "device_thread/first_error.h"
#include "gpu/buffer.h"
#include "gpu/launch_counts.h"
#include "gpu/per_thread.h"
#include "gpu/stream.h"
#include "gpu/transfer.h"
#include "gpu/waiting.h"
#include "hosts/eager/cuda/fault_record.h"
#include "hosts/eager/cuda/kernels.h"
#include "hosts/eager/cuda/late_errors.h"
#include "hosts/eager/dense_tensor.h"
#include "hosts/eager/op_registry.h"
#include "parallel_device/host_bytes.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/kernel.h"

namespace pardev::internal::gpu {
namespace {

std::atomic<uint64_t> devices_made = 0;

// The id of the device to which this thread last added a stream, and that one.
thread_local uint64_t last_device = 0;
thread_local const cuda::Stream* last_stream = nullptr;

struct ThreadToken {
  std::shared_ptr<void> alive = std::make_shared<bool>();
};

}  // namespace

GpuDevice::GpuDevice(int ordinal, std::weak_ptr<const OpRegistry> registry,
                     std::optional<size_t> memory_limit,
                     std::shared_ptr<LateErrors> late_errors)
    : EagerDevice(absl::StrCat("GPU:", ordinal), DeviceType::kGpu,
                  {.cuda_device = ordinal}, std::move(registry)),
      ordinal_(ordinal),
      id_(++devices_made),
      memory_limit_(memory_limit.value_or(std::numeric_limits<size_t>::max())),
      late_errors_(std::move(late_errors)) {}

absl::StatusOr<cuda::Stream*> GpuDevice::ThreadStream() {
  PARDEV_RETURN_IF_ERROR(fork_guard_.Check());
  PARDEV_ASSIGN_OR_RETURN(cuda::Stream* const stream,
                          cuda::CurrentStream(ordinal_));
  if (last_device != id_ || last_stream != stream) {
    AddStream(*stream);
    last_device = id_;
    last_stream = stream;
  }
  return stream;
}

void GpuDevice::AddStream(cuda::Stream& stream) {
  const std::scoped_lock lock(mutex_);
  if (absl::c_any_of(streams_, [&](const StreamEntry& entry) {
        return entry.stream.get() == &stream;
      })) {
    return;
  }
  std::erase_if(streams_, [](const StreamEntry& entry) {
    return entry.thread.expired() && entry.stream->status().ok() &&
           entry.stream->IsIdle();
  });
  streams_.push_back(
      {stream.shared_from_this(), cuda::PerThread<ThreadToken>().alive});
}

absl::Status GpuDevice::Synchronize() {
  PARDEV_RETURN_IF_ERROR(fork_guard_.Check());
  std::unique_lock lock(mutex_);
  const std::vector<StreamEntry> streams = streams_;
  lock.unlock();
  absl::Status status;
  for (const StreamEntry& entry : streams) {
    const bool ended = entry.thread.expired();
    const absl::Status result = entry.stream->Synchronize();
    if (Outranks(result, status)) status = result;
    if (ended && (result.ok() || entry.stream->IsIdle())) {
      const std::scoped_lock erasing(mutex_);
      std::erase_if(streams_, [&](const StreamEntry& other) {
        return other.stream == entry.stream;
      });
    }
    if (absl::IsDeadlineExceeded(result)) break;
  }
  // A fault stays recorded while another error is reported in its place.
  return status.ok() ? late_errors_->Take(ordinal_) : status;
}

absl::StatusOr<DeviceMemory> GpuDevice::AllocateMemory(size_t bytes) {
  PARDEV_ASSIGN_OR_RETURN(cuda::Stream* const stream, ThreadStream());
  size_t in_use = bytes_in_use_;
  do {
    if (bytes > memory_limit_ - in_use) {
      return absl::ResourceExhaustedError(absl::StrCat(
          in_use, " bytes are in use, and memory_limit is ", memory_limit_));
    }
  } while (!bytes_in_use_.compare_exchange_weak(in_use, in_use + bytes));
  absl::Cleanup give_back = [&] { bytes_in_use_ -= bytes; };
  auto buffer = std::make_unique<cuda::Buffer>();
  PARDEV_ASSIGN_OR_RETURN(*buffer, cuda::Buffer::Allocate(*stream, bytes));
  std::move(give_back).Cancel();
  void* const data = buffer->get();
  return DeviceMemory{data, buffer.release()};
}

void GpuDevice::FreeMemory(const DeviceMemory& memory, size_t bytes) {
  delete memory.buffer;
  bytes_in_use_ -= bytes;
}

absl::Status GpuDevice::Upload(const DenseTensor& to, const void* host) {
  PARDEV_ASSIGN_OR_RETURN(cuda::Stream* const stream, ThreadStream());
  return cuda::Upload(*stream, to.memory().data, host, to.byte_size());
}

absl::Status GpuDevice::Download(void* host, const DenseTensor& from) {
  PARDEV_ASSIGN_OR_RETURN(cuda::Stream* const stream, ThreadStream());
  const cuda::Buffer& buffer = *from.memory().buffer;
  const absl::Status read =
      cuda::Download(*stream, host, buffer, from.memory().data,
                     from.byte_size(), cuda::ThreadTimeout(buffer.timeout()));
  if (!read.ok()) return WithContext(read, "reading from " + name());
  return late_errors_->Check();
}

absl::Status GpuDevice::Copy(const DenseTensor& to, const DenseTensor& from) {
  const auto* source = dynamic_cast<const GpuDevice*>(from.device().get());
  if (source == nullptr) return Upload(to, from.memory().data);
  if (source->late_errors_ != late_errors_) {
    // Only a read can tell whether another context's value is good.
    PARDEV_ASSIGN_OR_RETURN(const HostBytes copy, HostBytes::CopyOf(from));
    return Upload(to, copy.bytes().data());
  }
  PARDEV_ASSIGN_OR_RETURN(cuda::Stream* const stream, ThreadStream());
  PARDEV_RETURN_IF_ERROR(from.memory().buffer->Read(*stream));
  // So that the copy inherits a failure of the work behind `from`.
  PARDEV_RETURN_IF_ERROR(to.memory().buffer->Write(*stream));
  PARDEV_RETURN_IF_ERROR(from.memory().buffer->status());
  return cuda::Copy(*stream, to.memory().data, from.memory().data,
                    to.byte_size());
}

absl::Status GpuDevice::Order(const cuda::Buffer& buffer, bool update) {
  PARDEV_ASSIGN_OR_RETURN(cuda::Stream* const stream, ThreadStream());
  return update ? buffer.Update(*stream) : buffer.Read(*stream);
}

absl::Status GpuDevice::Enqueue(const Kernel& kernel, KernelCall call) {
  PARDEV_ASSIGN_OR_RETURN(cuda::Stream* const stream, ThreadStream());
  for (const KernelInput& input : call.inputs) {
    PARDEV_RETURN_IF_ERROR(cuda::RecheckInput(*stream, input.data()));
  }
  call.stream = stream->get();
  cuda::AwaitPeerLaunches();  // cuBLAS, or a user's kernel, may load code.
  absl::Status status;
  const absl::Status launched = stream->Enqueue("launching a kernel", [&] {
    // A launch with <<<>>> reports only here. An older error is the caller's.
    const cudaError_t before = cudaPeekAtLastError();
    status = kernel(call);
    const cudaError_t after = cudaPeekAtLastError();
    return after == before || after == cudaErrorNotReady ? cudaSuccess : after;
  });
  status.Update(launched);
  return status;
}

cuda::Stream& StreamOf(const KernelCall& call) {
  // Enqueue has made it.
  return **cuda::CurrentStream(*call.device.traits().cuda_device);
}

FaultRecord* FaultRecordOf(const KernelCall& call) {
  return static_cast<const GpuDevice&>(call.device).fault_record();
}

}  // namespace pardev::internal::gpu
