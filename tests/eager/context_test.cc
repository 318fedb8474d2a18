#include "pardev/hosts/eager/context.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "gtest/gtest.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "tests/eager/fixture.h"
#include "tests/support/status_matchers.h"

namespace pardev::testing {
namespace {

// A user's device, which wraps another's tensors and logs the ops that it runs.
class LoggingDevice final : public Device {
 public:
  LoggingDevice(std::string name, std::shared_ptr<Device> inner)
      : Device(std::move(name)), inner_(std::move(inner)) {}

  const std::vector<std::string>& log() const { return log_; }

  absl::StatusOr<Tensors> Dispatch(const Op& op,
                                   absl::Span<const Tensor> inputs,
                                   Replica* replica) override {
    if (op.name == "Throw") throw std::runtime_error("from the device");
    log_.push_back(op.name);
    PARDEV_ASSIGN_OR_RETURN(Tensors outputs,
                            inner_->Dispatch(op, inputs, replica));
    for (Tensor& output : outputs) {
      output = std::make_shared<Wrapper>(*this, output);
    }
    return outputs;
  }

  absl::StatusOr<Tensor> CopyFromHost(
      const TensorSpec& spec, absl::Span<const std::byte> bytes) override {
    PARDEV_ASSIGN_OR_RETURN(const Tensor inner,
                            inner_->CopyFromHost(spec, bytes));
    return Tensor(std::make_shared<Wrapper>(*this, inner));
  }

 private:
  class Wrapper final : public TensorHandle {
   public:
    Wrapper(Device& device, const Tensor& inner)
        : TensorHandle(device.shared_from_this(), inner->dtype()),
          inner_(inner) {}
    absl::StatusOr<Shape> shape() const override { return inner_->shape(); }
    absl::Status CopyToHost(absl::Span<std::byte> destination) const override {
      return inner_->CopyToHost(destination);
    }

   private:
    Tensor inner_;
  };

  std::shared_ptr<Device> inner_;
  std::vector<std::string> log_;
};

using ContextTest = EagerTest;

TEST_F(ContextTest, FindsDevicesByEveryFormOfName) {
  EXPECT_EQ(cpu1_->name(), "CPU:1");
  for (const char* name :
       {"CPU:1", "/cpu:1", "/device:CPU:1", "device:cpu:1",
        "/task:0/device:CPU:1", "/job:localhost/replica:0/task:0/device:CPU:1",
        "/JOB:LOCALHOST/DEVICE:cpu:01"}) {
    EXPECT_EQ(Must(context_->FindDevice(name)), cpu1_) << name;
  }
  EXPECT_EQ(Must(context_->FindDevice("cpu")), cpu0_);
  EXPECT_EQ(Must(context_->FindDevice("cpu:1023"))->name(), "CPU:1023");
  for (const char* name : {"", "/job:localhost", "cpu:", "cpu:-1", "cpu:x",
                           "cpu:0:0", "cpu:0/cpu:1", "cpu:99999999999", "0"}) {
    EXPECT_ERROR(context_->FindDevice(name), kInvalidArgument, name,
                 "not a device name");
  }
  for (const char* name :
       {"tpu:0", "cpu:1024", "/job:worker/cpu:0", "/task:1/cpu:0"}) {
    EXPECT_ERROR(context_->FindDevice(name), kNotFound, name);
  }
  // The code depends on whether there is a toolkit, and a driver.
  const absl::Status no_gpu = context_->FindDevice("gpu:999").status();
  EXPECT_NE(no_gpu.message().find("gpu:999 is not available"),
            std::string::npos)
      << no_gpu;
}

TEST_F(ContextTest, PlacesOpsByTheirInputs) {
  const Tensor on_1 = Must(cpu1_->CopyIn(Scalar(2)));
  EXPECT_EQ(Must(ops::Fill(*context_, {}, 1))->device(), cpu0_);
  EXPECT_EQ(Must(ops::Add(*context_, on_1, Scalar(1)))->device(), cpu1_);
  EXPECT_EQ(Must(context_->Execute({"Neg"}, {on_1}, "cpu:0"))[0]->device(),
            cpu0_);
  const Tensor variable = Must(ops::MakeVariable(*context_, on_1));
  EXPECT_OK(ops::AssignAddVariable(*context_, variable, Scalar(1)));
  EXPECT_EQ(Must(ops::ReadVariable(*context_, variable))->device(), cpu1_);
  EXPECT_TRUE(Is(ops::ReadVariable(*cpu0_, variable), {}, {3}));
  EXPECT_ERROR(ops::AssignVariable(*cpu0_, variable, on_1), kInvalidArgument,
               "lives on CPU:1");
  EXPECT_ERROR(ops::Neg(*context_, nullptr), kInvalidArgument, "null");
  EXPECT_ERROR(context_->Execute({"Neg"}, {on_1}, "custom:7"), kNotFound,
               "custom:7");
}

TEST_F(ContextTest, CopiesBetweenCpusShareMemory) {
  const Tensor x = Make({1, 2}, {2});
  const Tensor copy = Must(cpu1_->CopyIn(x));
  EXPECT_EQ(copy->device(), cpu1_);
  EXPECT_EQ(copy->data(), x->data());
}

TEST_F(ContextTest, RunsAUsersDevice) {
  const auto device = std::make_shared<LoggingDevice>("logger", cpu1_);
  ASSERT_OK(context_->RegisterDevice(
      "/job:localhost/replica:0/task:0/device:CUSTOM:3", device));
  const Tensor x = Must(context_->Execute({"Neg"}, {Scalar(2)}, "custom:3"))[0];
  const Tensor sum = Must(ops::Add(*context_, Scalar(5), x));
  EXPECT_EQ(sum->device(), device);
  EXPECT_TRUE(Is(sum, {}, {3}));
  EXPECT_EQ(device->log(), (std::vector<std::string>{"Neg", "Add"}));
  EXPECT_ERROR(context_->Execute({"Throw"}, {x}), kUnknown, "from the device");
  EXPECT_ERROR(context_->RegisterDevice("cpu:5", device), kAlreadyExists,
               "CPU:5");
  EXPECT_ERROR(context_->RegisterDevice("custom:4", nullptr), kInvalidArgument,
               "null");
}

TEST_F(ContextTest, AUsersDeviceIsAComponent) {
  ASSERT_OK(context_->RegisterDevice(
      "log:0", std::make_shared<LoggingDevice>("logger", cpu1_)));
  const auto device = Parallel({"cpu:0", "log:0"});
  EXPECT_TRUE(
      Are(ops::CollectiveReduce(
              *device, Must(device->ScalarsFromSequence<float>({1, 2}))),
          {3, 3}));
}

TEST_F(ContextTest, RunsAUsersKernel) {
  const auto shapes =
      [](const Attributes& attributes,
         absl::Span<const TensorSpec> inputs) -> absl::StatusOr<TensorSpecs> {
    if (inputs.size() != 1) {
      return absl::InvalidArgumentError("one input, please");
    }
    return LikeInputs(attributes, inputs);
  };
  const auto scale = [](const KernelCall& call) -> absl::Status {
    PARDEV_ASSIGN_OR_RETURN(const double factor,
                            call.attributes.Get<double>("factor"));
    EXPECT_EQ(call.replica, nullptr);
    EXPECT_FALSE(call.stop_token().stop_possible());
    for (size_t i = 0; i < call.inputs[0].size(); ++i) {
      call.outputs[0].data<double>()[i] =
          factor * call.inputs[0].data<double>()[i];
    }
    return absl::OkStatus();
  };
  const Op op = {"Scale", {{"factor", 3}}};
  const Tensor x = Make<double>({1, 2}, {2});
  EXPECT_ERROR(context_->RegisterKernel("Scale", DeviceType::kCpu, scale),
               kNotFound, "RegisterOp");
  ASSERT_OK(context_->RegisterOp("Scale", shapes));
  EXPECT_ERROR(cpu1_->Execute(op, {x}), kUnimplemented, "no kernel");
  ASSERT_OK(context_->RegisterKernel("Scale", DeviceType::kCpu, scale));
  EXPECT_TRUE(Is<double>(cpu1_->ExecuteOne(op, {x}), {2}, {3, 6}));
  EXPECT_ERROR(cpu1_->Execute(op, {}), kInvalidArgument, "Scale on CPU:1",
               "one input, please");
  EXPECT_ERROR(context_->RegisterKernel("Scale", DeviceType::kCpu, scale),
               kAlreadyExists, "Scale");
  for (const char* name : {"Scale", "Add", "ParallelPack"}) {
    EXPECT_ERROR(context_->RegisterOp(name, shapes), kAlreadyExists, name);
  }
  EXPECT_ERROR(context_->RegisterOp("Empty", nullptr), kInvalidArgument,
               "empty");
}

TEST_F(ContextTest, FunctionsNestUpToALimit) {
  ASSERT_OK(context_->RegisterFunction(
      "Negate",
      [](FunctionScope& scope, absl::Span<const Tensor> inputs,
         const Attributes& attributes) -> absl::StatusOr<Tensors> {
        PARDEV_ASSIGN_OR_RETURN(const int64_t times,
                                attributes.Get<int64_t>("times"));
        if (times < 0) throw std::runtime_error("negative times");
        if (times == 0) return Tensors{inputs[0]};
        PARDEV_ASSIGN_OR_RETURN(const Tensor x, ops::Neg(scope, inputs[0]));
        return scope.Execute({"Negate", {{"times", times - 1}}}, {x});
      }));
  const auto negate = [&](int times) {
    return cpu1_->ExecuteOne({"Negate", {{"times", times}}}, {Scalar(2)});
  };
  EXPECT_ERROR(negate(-1), kUnknown, "Negate on CPU:1", "negative times");
  EXPECT_ERROR(negate(kMaxCallDepth), kResourceExhausted, "Negate", "128");
  EXPECT_LT(negate(kMaxCallDepth).status().message().size(), 200);
  EXPECT_TRUE(Is(negate(kMaxCallDepth - 1), {}, {-2}));
  EXPECT_EQ(Must(negate(0))->device(), cpu1_);
}

TEST_F(ContextTest, TensorsOutliveItAndNothingLeaks) {
  Tensor x = Must(ops::Fill(*cpu1_, {DType::kFloat32, {100}}, 1));
  ASSERT_OK(context_->RegisterFunction("Captured",
                                       [x](auto&&...) { return Tensors{x}; }));
  const std::weak_ptr<Device> parallel = Parallel();
  const std::weak_ptr<Device> device = cpu1_;
  context_.reset();
  cpu1_.reset();
  EXPECT_TRUE(parallel.expired());
  EXPECT_TRUE(Is(ops::Sum(*x->device(), x), {}, {100}));
  EXPECT_ERROR(x->device()->Execute({"Captured"}, {}), kNotFound, "destroyed");
  x.reset();
  EXPECT_TRUE(device.expired());
}

TEST_F(ContextTest, ThreadsShareIt) {
  const auto work = [&](int thread) {
    for (int i = 0; i < 50; ++i) {
      const std::string name = absl::StrCat("F", thread, "_", i);
      EXPECT_OK(context_->RegisterFunction(
          name, [](FunctionScope& scope, auto inputs, const Attributes&) {
            return scope.Execute({"Neg"}, inputs);
          }));
      EXPECT_TRUE(Is(Must(context_->Execute({name}, {Scalar(1)},
                                            absl::StrCat("cpu:", i)))[0],
                     {}, {-1}));
    }
  };
  const std::jthread other(work, 1);
  work(0);
}

TEST_F(ContextTest, TheChildOfAForkGetsErrors) {
  Tensor x = Must(ops::Fill(*cpu0_, {DType::kFloat32, {100}}, 1));
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    const bool refused =
        absl::IsFailedPrecondition(ops::Neg(*context_, x).status()) &&
        absl::IsFailedPrecondition(ops::Neg(*cpu0_, x).status()) &&
        absl::IsFailedPrecondition(context_->FindDevice("cpu:2").status());
    x.reset();
    context_.reset();
    _exit(refused && ops::Fill(*Must(Context::Create()), {}, 1).ok() ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_OK(ops::Neg(*context_, x));
}

}  // namespace
}  // namespace pardev::testing
