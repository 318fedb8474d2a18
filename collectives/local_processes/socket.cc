#include "collectives/local_processes/socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "device_thread/stopwatch.h"

namespace pardev::internal::local {

namespace {

struct Address {
  explicit Address(uint64_t name) {
    const std::string text =
        absl::StrCat("pardev/", geteuid(), "/", absl::Hex(name));
    size = offsetof(sockaddr_un, sun_path) + 1 +
           text.copy(address.sun_path + 1, text.size());
  }

  const sockaddr* get() const {
    return reinterpret_cast<const sockaddr*>(&address);
  }

  sockaddr_un address = {.sun_family = AF_UNIX};
  socklen_t size;
};

// A greeting and a descriptor, as sendmsg and recvmsg take them.
struct Packet {
  Packet() = default;
  Packet(const Packet&) = delete;
  Packet& operator=(const Packet&) = delete;

  Greeting greeting = {};
  iovec data = {&greeting, sizeof(greeting)};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message = {.msg_iov = &data,
                    .msg_iovlen = 1,
                    .msg_control = control,
                    .msg_controllen = sizeof(control)};
};

Descriptor NewSocket() {
  return Descriptor(
      socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

bool IsThisUser(const Descriptor& connection) {
  ucred peer = {};
  socklen_t size = sizeof(peer);
  return getsockopt(connection.descriptor(), SOL_SOCKET, SO_PEERCRED, &peer,
                    &size) == 0 &&
         peer.uid == geteuid();
}

bool AwaitInput(const Descriptor& connection, absl::Duration timeout) {
  pollfd input = {connection.descriptor(), POLLIN};
  for (Stopwatch stopwatch(timeout);;) {
    const absl::Duration sleep =
        std::min(stopwatch.NextSleep(), absl::Hours(1));
    const timespec limit =
        absl::ToTimespec(std::max(sleep, absl::ZeroDuration()));
    if (ppoll(&input, 1, &limit, nullptr) > 0) return true;
    if (sleep <= absl::ZeroDuration()) return false;
  }
}

}  // namespace

absl::StatusOr<Descriptor> Listen(uint64_t name) {
  const Address address(name);
  Descriptor listener = NewSocket();
  if (listener.is_open() &&
      bind(listener.descriptor(), address.get(), address.size) == 0 &&
      listen(listener.descriptor(), SOMAXCONN) == 0) {
    return listener;
  }
  if (errno != EADDRINUSE)
    return absl::ErrnoToStatus(errno, "cannot make a socket");
  return absl::AlreadyExistsError(
      "another process on this host is process 0 of this job already; give "
      "each process its own rank, and each job "
      "its own MASTER_PORT");
}

void HandOver(const Descriptor& listener, const Descriptor& file,
              const Greeting& greeting) {
  const Descriptor connection(accept4(listener.descriptor(), nullptr, nullptr,
                                      SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!connection.is_open() || !IsThisUser(connection)) return;
  Packet packet;
  packet.greeting = greeting;
  cmsghdr* const rights = CMSG_FIRSTHDR(&packet.message);
  *rights = {.cmsg_len = CMSG_LEN(sizeof(int)),
             .cmsg_level = SOL_SOCKET,
             .cmsg_type = SCM_RIGHTS};
  const int descriptor = file.descriptor();
  std::memcpy(CMSG_DATA(rights), &descriptor, sizeof(descriptor));
  sendmsg(connection.descriptor(), &packet.message,
          MSG_NOSIGNAL);  // The receiver reports a failure.
}

absl::StatusOr<Descriptor> Fetch(uint64_t name, absl::Duration timeout,
                                 Greeting& greeting) {
  const Address address(name);
  const Descriptor connection = NewSocket();
  if (!connection.is_open())
    return absl::ErrnoToStatus(errno, "cannot make a socket");
  absl::Status unreachable = absl::UnavailableError(
      "cannot reach the memory of the first process, which is on another host, "
      "in another network namespace, "
      "another user's, or gone; between hosts, start the processes with mpirun "
      "or srun");
  if (connect(connection.descriptor(), address.get(), address.size) != 0)
    return unreachable;
  if (!IsThisUser(connection)) {
    return absl::PermissionDeniedError(
        "a process of another user has taken this job's socket");
  }
  if (!AwaitInput(connection, timeout)) {
    return absl::DeadlineExceededError(
        "timed out waiting for the first process to hand over its memory");
  }
  Packet packet;
  const ssize_t received =
      recvmsg(connection.descriptor(), &packet.message, MSG_CMSG_CLOEXEC);
  if (received <= 0) return unreachable;
  const cmsghdr* const rights = CMSG_FIRSTHDR(&packet.message);
  if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS ||
      rights->cmsg_len != CMSG_LEN(sizeof(int))) {
    return absl::ResourceExhaustedError(
        "cannot receive shared memory; check `ulimit -n`");
  }
  int descriptor = -1;
  std::memcpy(&descriptor, CMSG_DATA(rights), sizeof(descriptor));
  greeting = packet.greeting;
  return Descriptor(descriptor);
}

}  // namespace pardev::internal::local
