// How a test steers the double of NCCL, beyond control.h, whose FailCall and
// CallCount know NCCL's functions too. Only for programs that link the double.

#ifndef PARDEV_TESTS_GPU_DOUBLE_NCCL_CONTROL_H_
#define PARDEV_TESTS_GPU_DOUBLE_NCCL_CONTROL_H_

#include <string>

namespace pardev::gpu_double {

enum class NcclStep {
  kConnect,    // A new communicator stays in progress.
  kTransport,  // A call that has something to connect blocks.
  kLaunch,     // Any call blocks.
  kAllReduce,  // An all-reduce holds its stream, unless it is of bytes.
  kFinalize,   // ncclCommFinalize stays in progress.
  kAbort,      // ncclCommAbort blocks.
};

// Makes `step` hang, or lets it go on.
void HangNccl(NcclStep step);
void ResumeNccl(NcclStep step);

// The communicators on `gpu` report that a peer has gone.
void RaiseNcclError(int gpu);

// As NCCL_COMM_BLOCKING does, decides whether new communicators block.
void ForceBlockingNccl(bool blocking);

// From now on an id names a new folder within `folder`, through whose files
// ranks in other processes of this machine can take part.
void ShareNcclThrough(const std::string& folder);

// What ncclGetVersion says.
void SetNcclVersion(int code);

// How many of NCCL's kernels have ended in this test.
int EndedNcclKernels();

// Those that have been neither destroyed nor aborted.
int LiveNcclCommunicators();

}  // namespace pardev::gpu_double

#endif  // PARDEV_TESTS_GPU_DOUBLE_NCCL_CONTROL_H_
