#ifndef PARDEV_TOOLS_RUN_JOB_H_
#define PARDEV_TOOLS_RUN_JOB_H_

namespace run {

struct JobOptions {
  int size = 0;
  int max_replacements = 0;
  int spares = 0;
  char* const* command = nullptr;  // Ends with a null.
};

// Starts the ranks, and returns the exit status once they and all that they
// started have gone. Takes over this process's signals and environment.
int RunJob(const JobOptions& options);

}  // namespace run

#endif  // PARDEV_TOOLS_RUN_JOB_H_
