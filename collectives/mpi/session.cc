#include "collectives/mpi/session.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/mpi/library.h"
#include "collectives/mpi/mpi_transport.h"
#include "device_thread/fork_guard.h"
#include "device_thread/poller.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::mpi {
namespace {

// How long the end waits for goodbyes, or for a suspected process.
constexpr absl::Duration kExitPatience = absl::Seconds(5);

void Retire(std::shared_ptr<MpiTransport>& transport) {
  if (!transport->Release()) Abandon(transport);
  transport = nullptr;
}

void PauseUnlocked(Poller& poller, Session::Lock& lock) {
  lock.unlock();
  poller.Pause();
  lock.lock();
}

}  // namespace

bool Session::IsInitialized() {
  if (!IsLibraryLoaded()) return false;
  const absl::StatusOr<const Library*> library = LoadLibrary();
  int initialized = 0;
  if (library.ok()) (*library)->initialized(&initialized);
  return initialized != 0;
}

absl::StatusOr<Session*> Session::Get() {
  static const auto* const session = new absl::StatusOr<Session*>(Start());
  if (session->ok() && (**session)->forked()) {
    return absl::FailedPreconditionError(
        "MPI cannot be used in the child of a fork()");
  }
  return *session;
}

absl::Status Session::EndedError() {
  return absl::FailedPreconditionError("MPI has been finalized");
}

absl::StatusOr<Session*> Session::Start() {
  PARDEV_ASSIGN_OR_RETURN(const Library* const library, LoadLibrary());
  int finalized = 0;
  library->finalized(&finalized);
  if (finalized != 0) return EndedError();
  int initialized = 0;
  library->initialized(&initialized);
  std::unique_ptr<Session> session(
      new Session(*library, /*owns_mpi=*/initialized == 0));
  if (initialized == 0) {
    int provided = 0;
    PARDEV_RETURN_IF_ERROR(library->Check(
        library->init_thread(nullptr, nullptr, kThreadSerialized, &provided),
        "starting"));
  }
  // MPI_Finalize starts by deleting the attributes of MPI_COMM_SELF.
  const auto on_finalize = [](Handle, int, void* self, void*) {
    // Giving up would not stop it, and would strand the others at the barrier.
    static_cast<Session*>(self)->End(absl::InfiniteDuration());
    return 0;
  };
  int key = 0;
  PARDEV_RETURN_IF_ERROR(
      library->Check(library->comm_create_keyval(NeverCopyAttribute,
                                                 on_finalize, &key, nullptr),
                     "starting"));
  PARDEV_RETURN_IF_ERROR(library->Check(
      library->comm_set_attr(library->self, key, session.get()), "starting"));
  if (initialized == 0) on_exit(AtExit, session.get());
  return session.release();
}

// MPI_Finalize waits for every process. Without it, the launcher ends the job.
void Session::AtExit(int exit_status, void* session) {
  auto& self = *static_cast<Session*>(session);
  if (self.forked()) return;
  {
    const Lock lock = self.Acquire();
    if (exit_status != 0) self.ended_ = true;
    if (self.ended_) return;
  }
  if (self.End(kExitPatience)) {
    self.library_.finalize();
    return;
  }
  // MPICH's launcher would kill the others, and might still report success.
  std::fputs("pardev: a process is out of reach, so the job fails\n", stderr);
  std::exit(1);  // glibc goes on with the remaining handlers.
}

void Session::Adopt(std::shared_ptr<MpiTransport> transport) {
  transports_.push_back(std::move(transport));
}

void Session::ReleaseClosedTransports() {
  for (std::shared_ptr<MpiTransport>& transport : transports_) {
    if (transport->closed() && transport->Drain()) Retire(transport);
  }
  std::erase(transports_, nullptr);
  std::erase_if(watched_, [](const auto& transport) {
    return transport.use_count() == 1 && !transport->has_suspect();
  });
}

bool Session::HasSuspect() const {
  return suspects_all_ ||
         std::ranges::any_of(watched_, &local::LocalTransport::has_suspect) ||
         std::ranges::any_of(transports_, &MpiTransport::has_suspect);
}

// Waits as long as MPI_Finalize would, unless a process may be out of reach.
bool Session::MeetAtExit(Lock& lock, absl::Duration patience) {
  Handle request = 0;
  if (library_.ibarrier(*exit_communicator_, &request) != 0) return false;
  absl::Duration deadline = absl::InfiniteDuration();
  for (Poller poller(Poller::Spin::kNever);; PauseUnlocked(poller, lock)) {
    const absl::StatusOr<bool> met = library_.Test(request);
    if (met.value_or(true)) return met.ok();
    ReleaseClosedTransports();
    deadline = HasSuspect() ? std::min(deadline, poller.elapsed() + patience)
                            : absl::InfiniteDuration();
    if (poller.elapsed() > deadline) return false;
  }
}

void Session::AwaitGoodbyes(Lock& lock) {
  Poller poller(Poller::Spin::kNever);
  for (ReleaseClosedTransports();
       !transports_.empty() && poller.elapsed() < kExitPatience;
       ReleaseClosedTransports()) {
    PauseUnlocked(poller, lock);
  }
}

bool Session::End(absl::Duration patience) {
  Lock lock = Acquire();
  for (Poller poller(Poller::Spin::kNever);
       !ended_ && splits_ > 0 && poller.elapsed() < patience;) {
    PauseUnlocked(poller, lock);
  }
  if (std::exchange(ended_, true) || splits_ > 0) return false;
  for (const std::shared_ptr<MpiTransport>& transport : transports_)
    transport->SayGoodbye();
  // Twice, since a process that has given up has still entered the first.
  for (int context = 0; exit_communicator_ && context < 2; ++context) {
    if (!MeetAtExit(lock, patience)) return false;
  }
  AwaitGoodbyes(lock);
  const bool all_reachable = exit_communicator_ || !HasSuspect();
  for (std::shared_ptr<MpiTransport>& transport : transports_) {
    transport->MarkUnfreeable();  // A goodbye is still to come.
    Retire(transport);
  }
  transports_.clear();
  return all_reachable;
}

}  // namespace pardev::internal::mpi
