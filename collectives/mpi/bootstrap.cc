#include "collectives/mpi/bootstrap.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <list>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "collectives/distributed/coordinator.h"
#include "collectives/distributed/join.h"
#include "collectives/distributed/membership.h"
#include "collectives/mpi/copier.h"
#include "collectives/mpi/mpi_transport.h"
#include "device_thread/errors.h"
#include "device_thread/fork_guard.h"
#include "device_thread/poller.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::mpi {
namespace {

// Up to so many processes meet in an all-to-all, which shows who is missing.
// More would open too many connections.
constexpr int kMostProcessesToName = 32;

// What MPI's processes tell each other beside the protocol's records.
struct SessionRecord {
  uint32_t nonce;               // Differs from group to group.
  uint32_t wants_exit_barrier;  // See Session.
};

// Makes the first transport on one of the application's communicators. It holds
// all the memory that MPI uses, so that it can be abandoned.
class Bootstrap {
 public:
  Bootstrap(Session& session, Handle parent, int index, int size)
      : session_(session),
        mpi_(session.library()),
        parent_(parent),
        index_(index),
        size_(size) {}

  // After a process was late, the next call goes on where this one stopped.
  absl::StatusOr<std::shared_ptr<Coordinator>> Run(absl::Duration timeout) {
    Session::Lock lock = session_.Acquire();
    if (session_.ended()) return Session::EndedError();
    PARDEV_RETURN_IF_ERROR(broken_);
    const absl::Status met = Meet(lock, timeout);
    session_.SuspectTheOthers(!met.ok());
    PARDEV_RETURN_IF_ERROR(met);
    timeout_ = std::max(timeout, absl::Minutes(1));
    absl::StatusOr<std::shared_ptr<Coordinator>> root = Connect(lock);
    broken_ = root.status();
    if (in_use_) session_.SuspectTheOthers(true);
    return root;
  }

  bool is_in_use() const { return in_use_; }

 private:
  // An unfinished MPI_Comm_idup would hold up every later one, the
  // application's too, so none starts before all processes are here. They meet
  // twice, since one that has given up has still entered the first meeting.
  absl::Status Meet(Session::Lock& lock, absl::Duration timeout) {
    for (; meetings_ < 2; ++meetings_) {
      if (!in_use_) PARDEV_RETURN_IF_ERROR(Start(StartMeeting()));
      const absl::Duration limit =
          meetings_ == 0 ? timeout : std::max(timeout, absl::Seconds(1));
      PARDEV_ASSIGN_OR_RETURN(
          const bool met,
          Await(lock, limit, [&] { return mpi_.Test(request_); }));
      if (met) continue;
      return absl::DeadlineExceededError(absl::StrCat(
          "the creation of a device or communicator timed out after ",
          absl::FormatDuration(timeout), " waiting for ", Missing(),
          "; create it in every process, in the same order"));
    }
    return absl::OkStatus();
  }

  int StartMeeting() {
    if (size_ > kMostProcessesToName) return mpi_.ibarrier(parent_, &request_);
    bytes_.assign(size_, std::byte{1});
    bytes_.resize(2 * size_);
    counts_.assign(size_, 1);
    offsets_.resize(size_);
    std::iota(offsets_.begin(), offsets_.end(), 0);
    return mpi_.ialltoallv(bytes_.data(), counts_.data(), offsets_.data(),
                           mpi_.byte, &bytes_[size_], counts_.data(),
                           offsets_.data(), mpi_.byte, parent_, &request_);
  }

  // MPI does not promise that an unfinished call's output shows this, though
  // Open MPI's and MPICH's does.
  std::string Missing() const {
    std::vector<std::string> missing;
    for (int process = 0; process < size_ && !bytes_.empty(); ++process) {
      if (process != index_ && bytes_[size_ + process] == std::byte{0}) {
        missing.push_back(absl::StrCat("process ", process));
      }
    }
    return missing.empty() ? absl::StrCat("some of the ", size_, " processes")
                           : ListFirstFew(missing);
  }

  absl::StatusOr<std::shared_ptr<Coordinator>> Connect(Session::Lock& lock) {
    const SessionRecord own = {
        .nonce = NewNonce(),
        .wants_exit_barrier =
            parent_ == mpi_.world && session_.ClaimExitBarrier()};
    PARDEV_ASSIGN_OR_RETURN(communicator_, Copy(lock, parent_));
    mpi_.comm_set_errhandler(communicator_, mpi_.errors_return);
    const auto exchange = [&](absl::Span<std::byte> bytes,
                              absl::Span<const int> parts) {
      return AllGather(lock, bytes, parts);
    };
    PARDEV_RETURN_IF_ERROR(distributed::ExchangeVersions(size_, exchange));
    std::vector<SessionRecord> sessions(size_, own);
    PARDEV_RETURN_IF_ERROR(
        exchange(distributed::BytesOf(sessions),
                 std::vector<int>(size_, sizeof(SessionRecord))));
    if (std::ranges::all_of(sessions, &SessionRecord::wants_exit_barrier)) {
      PARDEV_ASSIGN_OR_RETURN(const Handle copy, Copy(lock, communicator_));
      session_.SetExitBarrier(copy);
    }
    PARDEV_ASSIGN_OR_RETURN(Membership membership,
                            distributed::ExchangeMembership(
                                index_, size_, {.names = {""}}, exchange));
    auto transport = std::make_shared<MpiTransport>(
        session_, communicator_, membership, sessions[0].nonce);
    session_.Adopt(transport);
    return std::make_shared<Coordinator>(std::move(transport),
                                         std::move(membership));
  }

  absl::Status AllGather(Session::Lock& lock, absl::Span<std::byte> bytes,
                         absl::Span<const int> parts) {
    bytes_.assign(bytes.begin(), bytes.end());
    counts_.assign(parts.begin(), parts.end());
    offsets_.assign(1, 0);
    for (const int count : counts_) offsets_.push_back(offsets_.back() + count);
    PARDEV_RETURN_IF_ERROR(Start(mpi_.iallgatherv(
        mpi_.in_place, 0, mpi_.byte, bytes_.data(), counts_.data(),
        offsets_.data(), mpi_.byte, communicator_, &request_)));
    PARDEV_RETURN_IF_ERROR(Complete(lock, [&] { return mpi_.Test(request_); }));
    std::ranges::copy(bytes_, bytes.begin());
    return absl::OkStatus();
  }

  absl::StatusOr<Handle> Copy(Session::Lock& lock, Handle parent) {
    Copier& copier = session_.copier();
    std::shared_ptr<Copier::Copy> copy;
    in_use_ = true;
    const absl::Status status = Complete(lock, [&] {
      // A copy that was held back might begin after `parent` is freed.
      if (copy == nullptr && !copier.paused()) copy = copier.Start(parent);
      return copy == nullptr ? false : copier.Test(*copy);
    });
    if (copy != nullptr) copy->given_up = !status.ok();
    PARDEV_RETURN_IF_ERROR(status);
    return copy->handle;
  }

  // Takes the result of the call that has made the request.
  absl::Status Start(int result) {
    in_use_ = true;
    broken_ = mpi_.Check(result, "joining the other processes");
    return broken_;
  }

  using Done = absl::FunctionRef<absl::StatusOr<bool>()>;

  absl::Status Complete(Session::Lock& lock, Done done) {
    PARDEV_ASSIGN_OR_RETURN(const bool completed, Await(lock, timeout_, done));
    if (completed) return absl::OkStatus();
    return absl::DeadlineExceededError(absl::StrCat(
        "all ", size_,
        " processes have come, but MPI has not connected them after ",
        absl::FormatDuration(timeout_)));
  }

  // False after `timeout`.
  absl::StatusOr<bool> Await(Session::Lock& lock, absl::Duration timeout,
                             Done done) {
    for (Poller poller(Poller::Spin::kNever); poller.elapsed() <= timeout;) {
      PARDEV_ASSIGN_OR_RETURN(const bool completed, done());
      if (completed) {
        in_use_ = false;
        return true;
      }
      lock.unlock();
      poller.Pause();
      lock.lock();
      if (session_.ended()) return Session::EndedError();
    }
    return false;
  }

  Session& session_;
  const Library& mpi_;
  const Handle parent_;
  const int index_;
  const int size_;
  int meetings_ = 0;
  absl::Status broken_;
  absl::Duration timeout_;
  Handle communicator_ = 0;
  Handle request_ = 0;
  bool in_use_ = false;
  std::vector<std::byte> bytes_;
  std::vector<int> counts_;
  std::vector<int> offsets_;
};

std::shared_ptr<distributed::RootConnector> MakeConnector(Session& session,
                                                          Handle communicator,
                                                          int index, int size) {
  const auto destroy = [](Bootstrap* bootstrap) {
    std::unique_ptr<Bootstrap> owner(bootstrap);
    if (owner->is_in_use()) Abandon(std::move(owner));
  };
  const std::shared_ptr<Bootstrap> bootstrap(
      new Bootstrap(session, communicator, index, size), destroy);
  int level = 0;
  session.library().query_thread(&level);
  return std::make_shared<distributed::RootConnector>(
      distributed::RootConnector::Options{
          .connect_root =
              [bootstrap](absl::Duration timeout) {
                return bootstrap->Run(timeout);
              },
          .warning =
              level >= kThreadSerialized
                  ? ""
                  : "MPI was initialized for less than MPI_THREAD_SERIALIZED, "
                    "but pardev calls it from several threads; "
                    "use MPI_Init_thread"});
}

struct KeptConnector {
  KeptConnector(Handle communicator,
                std::shared_ptr<distributed::RootConnector> connector)
      : communicator(communicator), connector(std::move(connector)) {}

  Handle communicator;
  std::shared_ptr<distributed::RootConnector> connector;
  std::atomic<bool> freed = false;  // The communicator has been.
};

}  // namespace

absl::StatusOr<std::shared_ptr<distributed::RootConnector>> ConnectorOf(
    Session& session, Handle communicator, int index, int size) {
  static auto& kept =
      *new std::list<KeptConnector>;  // Under the session's lock.
  std::list<KeptConnector> stale;     // Outlives that lock.
  const Session::Lock lock = session.Acquire();
  if (session.ended()) return Session::EndedError();
  for (auto next = kept.begin(); next != kept.end();) {
    const auto entry = next++;
    if (entry->freed.load()) {
      stale.splice(stale.end(), kept, entry);
    } else if (entry->communicator == communicator) {
      return entry->connector;
    }
  }
  static int key = 0;
  static const int key_result = session.library().comm_create_keyval(
      NeverCopyAttribute,
      [](Handle, int, void* entry, void*) {
        static_cast<KeptConnector*>(entry)->freed.store(true);
        return 0;
      },
      &key, nullptr);
  PARDEV_RETURN_IF_ERROR(session.library().Check(key_result, "starting"));
  KeptConnector& entry = kept.emplace_back(
      communicator, MakeConnector(session, communicator, index, size));
  PARDEV_RETURN_IF_ERROR(session.library().Check(
      session.library().comm_set_attr(communicator, key, &entry), "starting"));
  return entry.connector;
}

}  // namespace pardev::internal::mpi
