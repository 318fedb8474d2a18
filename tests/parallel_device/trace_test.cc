#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "nlohmann/json.hpp"
#include "tests/parallel_device/fixture.h"
#include "tests/support/opaque_device.h"

namespace pardev::testing {
namespace {

using nlohmann::json;

class TraceTest : public ParallelDeviceTest {
 protected:
  ~TraceTest() override { std::filesystem::remove(path_); }

  // The events called `name` on the track of `rank`.
  std::vector<json> Events(const std::string& name, int rank) const {
    const json trace = json::parse(std::ifstream(path_));
    std::vector<json> events;
    for (const json& event : trace.at("traceEvents")) {
      if (event.at("name") == name && event.at("tid") == rank + 1) {
        events.push_back(event);
      }
    }
    return events;
  }

  const std::string path_ =
      absl::StrCat(::testing::TempDir(), "pardev_trace_", getpid(), ".json");
};

TEST_F(TraceTest, ShowsWhoWaitedForTheStraggler) {
  const auto device = MakeDevice(2, {.trace_file = path_});
  const Tensor x = PackValues(*device, {{1}, {2}});
  ASSERT_OK(device->Execute({"Neg"}, {x}));
  std::atomic<bool> first_is_there = false;
  ASSERT_OK(device->Run([&](Replica& replica) {
    PARDEV_RETURN_IF_ERROR(replica.Execute({"Square"}, {x}).status());
    if (replica.rank() == 0) {
      first_is_there = true;
    } else {
      WaitUntil([&] { return first_is_there.load(); });
      absl::SleepFor(absl::Milliseconds(500));
    }
    return replica.AllReduce(x).status();
  }));
  ASSERT_OK(device->Synchronize());

  for (int rank = 0; rank < 2; ++rank) {
    for (const char* name : {"Neg", "Run", "Square", "all_reduce", "wait"}) {
      ASSERT_EQ(Events(name, rank).size(), 1) << name;
    }
  }
  const json waiter = Events("all_reduce", 0)[0];
  EXPECT_EQ(waiter["args"]["call"], "all_reduce(int32[1], sum)");
  EXPECT_GE(waiter["dur"], waiter["args"]["wait_us"]);
  EXPECT_GT(waiter["args"]["wait_us"], 250000);
  EXPECT_LT(Events("all_reduce", 1)[0]["args"]["wait_us"], 250000);
}

TEST_F(TraceTest, ATransfersCopyIsNoWait) {
  const auto device = MakeDevice(2, {.trace_file = path_});
  const TensorSpec spec = {DType::kUint8, {32 << 20}};
  ASSERT_OK(device->Run([&](Replica& replica) -> absl::Status {
    std::vector<uint8_t> data(32 << 20);
    PARDEV_ASSIGN_OR_RETURN(Communicator* const own, replica.communicator());
    return replica.rank() == 0 ? own->Send(data.data(), spec, 1)
                               : own->Receive(data.data(), spec, 0);
  }));
  ASSERT_OK(device->Synchronize());

  // No memory moves 32 MiB within 100 microseconds.
  const json receive = Events("receive", 1).at(0);
  EXPECT_GT(receive["dur"], receive["args"]["wait_us"].get<double>() + 100);
}

TEST_F(TraceTest, UsersTextStaysText) {
  const std::string awkward = "a\"b\\c\n\t\xC3\xA9";
  auto device =
      ParallelDevice::Create({std::make_shared<OpaqueDevice>(awkward, Cpu(0))},
                             {.trace_file = path_})
          .value();
  EXPECT_FALSE(device->Execute({awkward}, {}).ok());
  EXPECT_FALSE(device->Execute({"not UTF-8: \xFF"}, {}).ok());
  device.reset();
  EXPECT_EQ(Events("thread_name", 0).at(0)["args"]["name"],
            "rank 0 (" + awkward + ")");
  EXPECT_TRUE(Events(awkward, 0).at(0)["args"].contains("error"));
  EXPECT_EQ(Events("not UTF-8: \uFFFD", 0).size(), 1);
}

TEST_F(TraceTest, ALongTraceIsWrittenAsItGoes) {
  const auto device = MakeDevice(2, {.trace_file = path_});
  for (int i = 0; i < 1000; ++i) ASSERT_OK(device->Run(DoNothing));
  EXPECT_GT(Events("Run", 1).size(), 100);
  ASSERT_OK(device->Synchronize());
  EXPECT_EQ(Events("Run", 1).size(), 1000);
}

TEST_F(TraceTest, AFileThatCannotBeWrittenIsAnError) {
  EXPECT_ERROR(ParallelDevice::Create({Cpu(0)}, {.trace_file = path_ + "/x"}),
               kNotFound, "trace file", path_);

  const auto device = MakeDevice(2, {.trace_file = path_});
  rlimit previous{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &previous), 0);
  const rlimit tiny = {std::filesystem::file_size(path_), previous.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &tiny), 0);
  const absl::Status run = device->Run(DoNothing);
  const absl::Status synchronized = device->Synchronize();
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &previous), 0);
  std::signal(SIGXFSZ, handler);
  EXPECT_OK(run);
  EXPECT_ERROR(synchronized, kOutOfRange, "cannot write the trace file");
  ExpectWorks(*device);
}

}  // namespace
}  // namespace pardev::testing
