#ifndef PARDEV_PARALLEL_DEVICE_TENSOR_REQUEST_H_
#define PARDEV_PARALLEL_DEVICE_TENSOR_REQUEST_H_

#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "pardev/collectives/request.h"
#include "pardev/parallel_device/tensor.h"

namespace pardev {

// A call of a Replica that has been started: a Request that owns its tensors.
// Move-only.
//
// Dropping it unfinished cancels the execution. For a result of Start, whose
// work may refer to the caller's stack, that is at once, and waits. Otherwise
// it is when the closure returns, so that all processes hear of the closure's
// own error first.
class [[nodiscard]] TensorRequest {
 public:
  TensorRequest(TensorRequest&& other) noexcept;
  TensorRequest& operator=(TensorRequest&& other) noexcept;
  ~TensorRequest();

  // Blocks until the call has finished, and gives its results: none for a send.
  // For one thread at a time.
  absl::StatusOr<Tensors> Wait();

  bool WaitFor(absl::Duration duration) const;
  void Cancel() const;
  int source() const;

 private:
  friend class Replica;
  struct State;
  struct Dropped;

  explicit TensorRequest(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace pardev

#endif  // PARDEV_PARALLEL_DEVICE_TENSOR_REQUEST_H_
