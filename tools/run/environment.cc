#include "tools/run/environment.h"

#include <netinet/in.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "collectives/distributed/roster.h"
#include "tools/run/failure.h"

namespace run {
namespace {

constexpr char kJobId[] = "PARDEV_JOB_ID";

void Set(std::initializer_list<const char*> names, const std::string& value) {
  for (const char* name : names) setenv(name, value.c_str(), 1);
}

// With these, PyTorch would look for the store of an outer torchrun.
void UnsetElasticVariables() {
  std::vector<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (text.starts_with("TORCHELASTIC_")) {
      names.emplace_back(text.substr(0, text.find('=')));
    }
  }
  for (const std::string& name : names) unsetenv(name.c_str());
}

std::optional<std::string> RandomId() {
  std::array<unsigned char, 32> bytes;
  if (getentropy(bytes.data(), bytes.size()) != 0) return std::nullopt;
  std::string id;
  for (const unsigned char byte : bytes) id += "0123456789abcdef"[byte % 16];
  return id;
}

// Free on every address, as PyTorch's store needs. Nothing listens here.
std::optional<int> FreePort() {
  const int probe = socket(AF_INET, SOCK_STREAM, 0);
  if (probe < 0) return std::nullopt;
  sockaddr_in address = {.sin_family = AF_INET};
  socklen_t length = sizeof address;
  auto* const name = reinterpret_cast<sockaddr*>(&address);
  const bool found =
      bind(probe, name, length) == 0 && getsockname(probe, name, &length) == 0;
  close(probe);
  if (!found) return std::nullopt;
  return ntohs(address.sin_port);
}

}  // namespace

std::optional<Failure> SetJobVariables(int size) {
  const std::optional<std::string> id = RandomId();
  if (!id) return Failure::Cannot("draw a job id");
  const std::optional<int> port = FreePort();
  if (!port) return Failure::Cannot("find a free port");
  UnsetElasticVariables();
  Set({kJobId}, *id);
  Set({"MASTER_ADDR"}, "127.0.0.1");
  Set({"MASTER_PORT"}, std::to_string(*port));
  Set({"WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"},
      std::to_string(size));
  Set({"GROUP_RANK"}, "0");
  Set({"GROUP_WORLD_SIZE"}, "1");
  Set({"ROLE_NAME"}, "default");
  if (size > 1) setenv("OMP_NUM_THREADS", "1", /*replace=*/0);
  return std::nullopt;
}

void SetOwnVariables(const Identity& identity) {
  for (const char* name : {"RANK", "LOCAL_RANK", "ROLE_RANK"}) {
    unsetenv(name);
    if (identity.rank) Set({name}, std::to_string(*identity.rank));
  }
  if (identity.incarnation != 0) {
    Set({pardev::internal::distributed::kIncarnationVariable},
        std::to_string(identity.incarnation));
  }
}

std::string JobMark() { return std::string(kJobId) + "=" + getenv(kJobId); }

}  // namespace run
