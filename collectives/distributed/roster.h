// The membership of a job whose processes can be replaced. pardev_run holds it
// in a file that every process maps. That program links nothing, so this header
// stands alone.
//
// A process is an incarnation of its rank. A generation is one incarnation per
// rank, and has connections of its own. Any process may die at any instruction,
// so there is no lock.

#ifndef PARDEV_COLLECTIVES_DISTRIBUTED_ROSTER_H_
#define PARDEV_COLLECTIVES_DISTRIBUTED_ROSTER_H_

#include <linux/futex.h>
#include <sys/syscall.h>
#include <sys/types.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <csignal>
#include <cstdint>

namespace pardev::internal::distributed {

// The launcher's temporary folder, and the roster's name in it.
inline constexpr char kJobFolderVariable[] = "PARDEV_JOB_FOLDER";
inline constexpr char kRosterFile[] = "roster";
// Each process's own number, from 1.
inline constexpr char kIncarnationVariable[] = "PARDEV_INCARNATION";

// Makes the launcher look at the roster. Other processes ignore it by default.
inline constexpr int kRosterSignal = SIGURG;

struct Roster {
  // Raise it with any change to the layout or its meaning.
  static constexpr uint32_t kVersion = 1;
  static constexpr int kMaxRanks = 1024;

  struct Entry {
    // The launcher writes these two.
    std::atomic<uint32_t> incarnation;
    std::atomic<uint32_t> since;  // Its first generation.

    // The process writes the rest.
    std::atomic<pid_t> pid;        // Which a wrapper may have started.
    std::atomic<uint32_t> joined;  // The generation that it is in.
    // The generation that it waits for; and the same, once it has waited for a
    // peer past the timeout.
    std::atomic<uint32_t> awaits;
    std::atomic<uint32_t> overdue;
  };

  bool AwaitsNext(int rank) const {
    return entries[rank].awaits.load() == generation.load() + 1;
  }

  bool AnyAwaitsNext() const {
    for (int rank = 0; rank < size; ++rank) {
      if (AwaitsNext(rank)) return true;
    }
    return false;
  }

  // For the launcher: starts a generation in which `incarnation` has `rank`.
  void Replace(int rank, uint32_t incarnation) {
    Entry& entry = entries[rank];
    // First, so that the old process cannot join the new generation.
    entry.incarnation.store(0);
    entry.pid.store(0);
    entry.awaits.store(0);
    entry.overdue.store(0);
    entry.since.store(generation.load() + 1);
    ++generation;
    entry.incarnation.store(incarnation);
    ++replacements;
    syscall(SYS_futex, &replacements, FUTEX_WAKE, INT_MAX);
  }

  // For a spare: blocks while `replacements` is `seen`, or until a signal.
  void AwaitReplacement(uint32_t seen) const {
    syscall(SYS_futex, &replacements, FUTEX_WAIT, seen, nullptr);
  }

  uint32_t version = kVersion;
  int32_t size = 0;
  pid_t launcher = 0;

  // The launcher writes these.
  std::atomic<uint32_t> generation;
  std::atomic<uint32_t> replacements;
  std::atomic<uint32_t> is_closed;  // No generation will follow this one.
  std::atomic<uint32_t>
      has_lost_a_rank;  // One will never join this generation.
  // Replaced processes that the kernel has yet to clear away. They may still
  // hold a lock on a file, or be in a system call.
  std::atomic<uint32_t> lingering;

  // Numbers of the program's own, which outlive all of its processes.
  std::atomic<double> marks[8];

  Entry entries[kMaxRanks];
};

}  // namespace pardev::internal::distributed

#endif  // PARDEV_COLLECTIVES_DISTRIBUTED_ROSTER_H_
