#include "tests/processes/children.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <exception>
#include <fstream>
#include <sstream>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "gtest/gtest.h"
#include "pardev/collectives/store.h"
#include "pardev/hosts/eager/context.h"

namespace pardev::testing {

Children::Children(int count, const std::function<void(int)>& body)
    : killed_(count) {
  std::fflush(nullptr);
  for (int index = 0; index < count; ++index) {
    pids_.push_back(fork());
    if (pids_.back() != 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(120);
    try {
      body(index);
    } catch (const std::exception& error) {
      ADD_FAILURE() << "child " << index << ": " << error.what();
    }
    Leave();
  }
}

Children::~Children() {
  for (size_t i = 0; i < pids_.size(); ++i) {
    int status = -1;
    if (pids_[i] > 0) waitpid(pids_[i], &status, 0);
    EXPECT_EQ(status, killed_[i] ? SIGKILL : 0) << "child " << i;
  }
}

void Children::Signal(int index, int signal) {
  ASSERT_GT(pids_[index], 0);
  if (signal == SIGKILL) killed_[index] = true;
  kill(pids_[index], signal);
}

void Children::Leave() {
  std::fflush(nullptr);
  _exit(::testing::Test::HasFailure() ? 1 : 0);
}

Job::Job(int size, const std::function<void(const ProcessGroup&)>& body)
    : children_(size, [&](int index) {
        const auto store = CreateFileStore(folder_.path()).value();
        body(ProcessGroup::FromStore(*store, index, size).value());
      }) {}

std::unique_ptr<Communicator> Connect(const ProcessGroup& processes,
                                      const CommunicatorOptions& options) {
  return std::move(CreateCommunicators(processes, 1, {options}).value()[0]);
}

std::shared_ptr<ParallelDevice> DeviceOver(const ProcessGroup& processes) {
  const auto cpu = Context::Create().value()->FindDevice("cpu:0").value();
  return ParallelDevice::Create({cpu}, {.processes = processes}).value();
}

absl::Status Sum(Communicator& peers, int count, int salt) {
  const int size = peers.size();
  std::vector data(count, peers.rank() + salt);
  PARDEV_RETURN_IF_ERROR(
      peers.AllReduce(data.data(), data.data(), {DType::kInt32, {count}}));
  EXPECT_TRUE(data ==
              std::vector(count, (size * salt) + (size * (size - 1) / 2)))
      << "a wrong sum";
  return absl::OkStatus();
}

void Await(const std::function<bool()>& condition) {
  const absl::Time deadline = absl::Now() + absl::Minutes(1);
  while (!condition()) {
    ASSERT_LT(absl::Now(), deadline) << "the condition never held";
    absl::SleepFor(absl::Milliseconds(1));
  }
}

std::vector<absl::Span<std::byte>> Mappings() {
  std::vector<absl::Span<std::byte>> mappings;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (!absl::StrContains(line, "/memfd:pardev")) continue;
    void* begin = nullptr;
    void* end = nullptr;
    char dash = 0;
    std::istringstream(line) >> begin >> dash >> end;
    mappings.emplace_back(
        static_cast<std::byte*>(begin),
        static_cast<std::byte*>(end) - static_cast<std::byte*>(begin));
  }
  return mappings;
}

}  // namespace pardev::testing
