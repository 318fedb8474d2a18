#ifndef PARDEV_DEVICE_THREAD_FORK_GUARD_H_
#define PARDEV_DEVICE_THREAD_FORK_GUARD_H_

#include <atomic>
#include <utility>

#include "absl/status/status.h"

namespace pardev::internal {

// How many fork() calls lie between the first process and this one.
inline std::atomic<int> fork_generation = 0;

// Tells an object that it has been copied into a child of fork(), where its
// threads are gone and its locks may be held forever.
class ForkGuard {
 public:
  ForkGuard();

  bool forked() const {
    return generation_ != fork_generation.load(std::memory_order_relaxed);
  }

  // FAILED_PRECONDITION if forked().
  absl::Status Check() const { return forked() ? Error() : absl::OkStatus(); }

 private:
  static absl::Status Error();

  int generation_;
};

// Keeps `owner` from ever being destroyed: for what a child of fork() cannot
// tear down, or what a running thread still uses.
template <typename Owner>
void Abandon(Owner owner) {
  struct Node {
    Owner owner;
    Node* next;
  };
  // The list keeps leak checkers quiet.
  static std::atomic<Node*> abandoned = nullptr;
  auto* node = new Node{std::move(owner), nullptr};
  node->next = abandoned.exchange(node);
}

}  // namespace pardev::internal

#endif  // PARDEV_DEVICE_THREAD_FORK_GUARD_H_
