// DO NOT EDIT. A program written against release 0.1, which uses every public
// name of that release. If it no longer builds or passes, users' programs break
// too: change the library. A later release gets a file of its own.

#include <any>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/dtype.h"
#include "pardev/collectives/float16.h"
#include "pardev/collectives/nccl_communicator.h"
#include "pardev/collectives/process_group.h"
#include "pardev/collectives/reduction.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/cpus.h"
#include "pardev/device_thread/device_thread.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/eager/context.h"
#include "pardev/hosts/eager/dlpack.h"
#include "pardev/hosts/eager/gpu.h"
#include "pardev/hosts/eager/kernel.h"
#include "pardev/hosts/eager/ops.h"
#include "pardev/hosts/tensorflow/tensorflow_device.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/execution.h"
#include "pardev/parallel_device/executor.h"
#include "pardev/parallel_device/host_values.h"
#include "pardev/parallel_device/op.h"
#include "pardev/parallel_device/parallel_device.h"
#include "pardev/parallel_device/parallel_tensor.h"
#include "pardev/parallel_device/replica.h"
#include "pardev/parallel_device/tensor.h"
#include "pardev/training/batch_norm.h"
#include "pardev/training/batches.h"
#include "pardev/training/checkpoint.h"
#include "pardev/training/drift.h"
#include "pardev/training/fused_optimizer.h"
#include "pardev/training/gradient_accumulator.h"
#include "pardev/training/gradient_registry.h"
#include "pardev/training/gradient_sync.h"
#include "pardev/training/gradient_tape.h"
#include "pardev/training/idx.h"
#include "pardev/training/metrics.h"
#include "pardev/training/optimizer.h"
#include "pardev/training/processes.h"
#include "pardev/training/random.h"
#include "pardev/training/safetensors.h"
#include "pardev/training/schedule.h"
#include "pardev/training/sgd.h"

#define EXPECT(...) Expect(static_cast<bool>(__VA_ARGS__), __LINE__)
#define EXPECT_OK(...) ExpectOk((__VA_ARGS__), __LINE__)

namespace {

using namespace pardev;  // NOLINT(google-build-using-namespace)
using absl::Status;
using absl::StatusOr;
using Inputs = absl::Span<const Tensor>;
using Path = std::filesystem::path;

constexpr absl::Duration kMinute = absl::Minutes(1);

void Expect(bool holds, int line) {
  if (holds) return;
  std::cerr << __FILE__ << ':' << line << ": failed\n";
  std::abort();
}

void ExpectOk(const Status& status, int line) {
  if (!status.ok()) std::cerr << status << '\n';
  Expect(status.ok(), line);
}

template <typename T>
void ExpectOk(const StatusOr<T>& result, int line) {
  ExpectOk(result.status(), line);
}

bool Is(const StatusOr<Tensor>& tensor, const std::vector<float>& values) {
  return ToVector<float>(tensor.value()).value() == values;
}

template <typename... Enum>
constexpr bool CountFromZero(Enum... values) {
  int next = 0;
  return ((sizeof(values) == 1 && static_cast<int>(values) == next++) && ...);
}

static_assert(CountFromZero(DType::kBool, DType::kInt8, DType::kUint8,
                            DType::kInt16, DType::kUint16, DType::kInt32,
                            DType::kUint32, DType::kInt64, DType::kUint64,
                            DType::kFloat16, DType::kBFloat16, DType::kFloat32,
                            DType::kFloat64, DType::kResource, DType::kOpaque));
static_assert(CountFromZero(Reduction::kSum, Reduction::kProd, Reduction::kMin,
                            Reduction::kMax, Reduction::kMean, Reduction::kAnd,
                            Reduction::kOr, Reduction::kXor));
static_assert(CountFromZero(BackendKind::kSharedMemory, BackendKind::kCuda,
                            BackendKind::kNccl, BackendKind::kMpi));
static_assert(CountFromZero(DeviceType::kCpu, DeviceType::kGpu));
static_assert(CountFromZero(OptimizerKind::kSgd, OptimizerKind::kAdam,
                            OptimizerKind::kAdamW));
static_assert(CountFromZero(Schedule::Decay::kNone, Schedule::Decay::kLinear,
                            Schedule::Decay::kCosine,
                            Schedule::Decay::kExponential,
                            Schedule::Decay::kStaircase));

// A limit may rise.
static_assert(kMaxDevices >= 1024 && kMaxRank >= 64 && kMaxCallDepth >= 128);
static_assert(kMaxElements >= int64_t{1} << 48);
static_assert(kMaxPendingExecutions >= 4096 &&
              DeviceThread::kMaxPending >= 256);
static_assert(kDefaultTimeout == absl::Minutes(10));
static_assert(std::size(kDataTypes) == 13 && std::size(kReductions) >= 8);
static_assert(sizeof(NcclId) == 128);

template <typename T, typename... Types>
constexpr bool kIsOneOf = (std::is_same_v<T, Types> || ...);

void Types() {
  for (const DType dtype : kDataTypes) {
    const size_t size = VisitDType(dtype, [&]<typename T>(T) {
      static_assert(kIsOneOf<T, bool, int8_t, uint8_t, int16_t, uint16_t,
                             int32_t, uint32_t, int64_t, uint64_t, Float16,
                             BFloat16, float, double>);
      EXPECT(DTypeOf<T>() == dtype);
      return sizeof(T);
    });
    EXPECT(IsData(dtype) && ElementSize(dtype) == size);
  }
  EXPECT(IsFloat(DType::kFloat16) && DTypeName(DType::kBool) == "bool");
  EXPECT(Float16::FromFloat(1).bits == 0x3C00 &&
         Float16{0x3C00}.ToFloat() == 1);
  EXPECT(BFloat16::FromFloat(1).bits == 0x3F80 &&
         BFloat16{0x3F80}.ToFloat() == 1);
  EXPECT(ReductionName(kReductions[1]) == "prod");
  EXPECT_OK(CheckReduction(Reduction::kXor, DType::kInt8));
  EXPECT(BackendName(BackendKind::kMpi) == "mpi");
  const TensorSpec spec{DType::kInt16, Shape{2, 3}};
  EXPECT(spec == TensorSpec{spec.dtype, spec.shape} &&
         spec.ByteSize().value() == 12);
  EXPECT(spec.ToString() == "int16[2, 3]" &&
         ShapeString(spec.shape) == "[2, 3]");
  EXPECT(ElementCount(spec.shape).value() == 6 && ShardOf(5, 1, 2).begin == 3);

  Attributes attributes = {Attributes::Entry{"bool", true},
                           {"int", 1},
                           {"double", 0.5},
                           {"text", "a"},
                           {"dtype", DType::kBool}};
  attributes.Set("string", std::string("b"));
  attributes.Set("shape", Shape{1});
  attributes.Set("any", Attribute(std::any(1)));
  EXPECT(*attributes.Find("int")->As<int64_t>() == 1 &&
         attributes.Find("bool")->TypeName() == "bool");
  EXPECT(attributes.Get<double>("double").value() == 0.5 &&
         attributes.GetOr<bool>("absent", true).value());
  EXPECT(std::distance(attributes.begin(), attributes.end()) == 8);
  const Op op{"Name", attributes};
  EXPECT(op.name == "Name" && op.attributes.Find("any") != nullptr);
}

// Each struct is filled by position and read by name. Two adjacent flags
// differ.
void FieldOrder(const Tensor& tensor, Device& cpu) {
  const ThreadOptions thread{"name", 1, 2, {3}, 4};
  EXPECT(thread.name == "name" && thread.stack_size == 1U &&
         thread.guard_size == 2U && thread.cpus[0] == 3 &&
         thread.numa_node == 4);
  const Shard shard{1, 2};
  EXPECT(shard.begin == 1 && shard.size == 2);
  const CommunicatorOptions group{kMinute, {"a"}};
  EXPECT(group.timeout == kMinute && group.names[0] == "a");
  const NcclOptions nccl{group, true, false};
  EXPECT(nccl.communicator.timeout == kMinute && nccl.deterministic &&
         !nccl.native_reductions);
  const MpiOptions mpi{group, true};
  EXPECT(mpi.communicator.timeout == kMinute && mpi.deterministic);
  for (const bool flag : {false, true}) {
    const DeviceTraits traits{true, false, flag, 1};
    EXPECT(traits.host_memory && !traits.runs_on_any_thread &&
           traits.needs_explicit_placement == flag && traits.cuda_device == 1);
    const ParallelDeviceOptions device{
        "name", true,     false,   BackendKind::kCuda, flag, kMinute,
        3,      {thread}, "trace", ProcessGroup()};
    EXPECT(device.name == "name" && device.strict && !device.deterministic &&
           device.backend == BackendKind::kCuda &&
           device.native_reductions == flag && device.timeout == kMinute &&
           device.max_pending == 3 && device.threads.size() == 1 &&
           device.trace_file == "trace" && device.processes.size() == 1);
  }
  const std::stop_source stop;
  const CallOptions call{kMinute, stop.get_token()};
  EXPECT(call.timeout == kMinute && call.stop_token.stop_possible());
  const Allocation allocation{tensor, &cpu};
  EXPECT(allocation.tensor == tensor && allocation.data == &cpu);
  const ContextOptions context{1, 2};
  EXPECT(context.memory_limit == 1U && context.cache_limit == 2);
  const DLPackOptions dlpack{&cpu, true, false};
  EXPECT(dlpack.stream == &cpu && dlpack.copy && !dlpack.to_host);
  const ops::RandomOptions random{1, 2, 3, 4, 5};
  EXPECT(random.seed == 1 && random.stream == 2 && random.offset == 3 &&
         random.minval == 4 && random.maxval == 5);
  const ops::CrossEntropy entropy{tensor, nullptr};
  EXPECT(entropy.loss == tensor && entropy.backprop == nullptr);
  const ops::MomentumOptions momentum{1, 2, true};
  EXPECT(momentum.learning_rate == 1 && momentum.momentum == 2 &&
         momentum.synchronized);

  const Op op{"Name"};
  const TensorSpec spec;
  float value = 0;
  const KernelInput input(spec, 1, &value);
  const KernelOutput output = KernelBuffer<void>(spec, 1, &value);
  const KernelCall kernel{op.attributes, {&input, 1}, {&output, 1},
                          cpu,           nullptr,     &value};
  EXPECT(&kernel.attributes == &op.attributes &&
         kernel.inputs[0].spec() == spec &&
         kernel.outputs[0].data() == &value && &kernel.device == &cpu &&
         kernel.replica == nullptr && kernel.stream == &value &&
         !kernel.stop_token().stop_requested());
  const Tensors two = {tensor, tensor};
  const GradientCall gradient{cpu, op, {}, {&tensor, 1}, two, 3};
  EXPECT(&gradient.executor == &cpu && &gradient.op == &op &&
         gradient.inputs.empty() && gradient.outputs.size() == 1 &&
         gradient.output_gradients.size() == 2 && gradient.input == 3);

  const BatchNormOptions norm{DType::kFloat64, 1, 2};
  EXPECT(norm.dtype == DType::kFloat64 && norm.momentum == 1 &&
         norm.epsilon == 2);
  const BatchOptions batch{1, 2, 3, false};
  EXPECT(batch.examples == 1 && batch.batch_size == 2 && batch.seed == 3 &&
         !batch.shuffle);
  const DataPosition position{1, 2};
  EXPECT(position.epoch == 1 && position.offset == 2);
  const BatchShard part{{1}, 2, 3};
  EXPECT(part.rows[0] == 1 && part.first == 2 && part.global_size == 3);
  const TrainingState training{{{"a", tensor}}, nullptr};
  EXPECT(training.variables.at("a") == tensor && training.optimizer == nullptr);
  const Progress progress{3, position, {{"a", "b"}}};
  EXPECT(progress.step == 3 && progress.position == position &&
         progress.notes.at("a") == "b");
  const Drift drift{1, {2}};
  EXPECT(drift.reference == 1 && drift.ranks[0] == 2);
  const OptimizerOptions adam{
      OptimizerKind::kAdam, 1, 2, 3, 4, 5, 6, 7, true, 8};
  EXPECT(adam.kind == OptimizerKind::kAdam && adam.learning_rate == 1 &&
         adam.momentum == 2 && adam.beta1 == 3 && adam.beta2 == 4 &&
         adam.epsilon == 5 && adam.weight_decay == 6 &&
         adam.max_gradient_norm == 7 && adam.sharded && adam.bucket_bytes == 8);
  const OptimizerReport report{1, 2, 3};
  EXPECT(report.steps == 1 && report.skipped_steps == 2 &&
         report.gradient_norm == 3);
  const OptimizerState state{1, 2, {{{"a", tensor}}}};
  EXPECT(state.steps == 1 && state.skipped_steps == 2 &&
         state.slots.size() == 1);
  const MetricTotals totals{1, 2};
  EXPECT(totals.sum == 1 && totals.count == 2 && totals.mean() == 0.5);
  const DropoutOptions dropout{1, 2, 3, 4};
  EXPECT(dropout.rate == 1 && dropout.seed == 2 && dropout.step == 3 &&
         dropout.layer == 4);
  const Safetensors file{{{"a", tensor}}, {{"b", "c"}}};
  EXPECT(file.tensors.at("a") == tensor && file.metadata.at("b") == "c");
  const Schedule schedule{1, Schedule::Decay::kLinear, 2, 0.5};
  EXPECT(schedule.warmup_steps == 1 &&
         schedule.decay == Schedule::Decay::kLinear &&
         schedule.decay_steps == 2 && schedule.decay_to == 0.5 &&
         schedule.At(9).value() == 0.5);
  const SgdOptions sgd{1, 2};
  EXPECT(sgd.learning_rate == 1 && sgd.momentum == 2);
}

// These five override only what was pure in the release.

class OwnExecutor : public Executor {
 public:
  StatusOr<Tensors> Execute(const Op& /*op*/, Inputs inputs) override {
    return Tensors{inputs[0]};
  }
};

class OwnTensor : public TensorHandle {
 public:
  explicit OwnTensor(std::shared_ptr<Device> device)
      : TensorHandle(std::move(device), DType::kUint8) {}
  StatusOr<Shape> shape() const override { return Shape{}; }
  Status CopyToHost(absl::Span<std::byte> destination) const override {
    destination[0] = std::byte{7};
    return absl::OkStatus();
  }
};

class OwnDevice : public Device {
 public:
  OwnDevice() : Device("OWN:0", DeviceTraits{}) {}
  StatusOr<Tensors> Dispatch(const Op& /*op*/, Inputs inputs,
                             Replica* /*replica*/) override {
    return Tensors{inputs[0]};
  }
  StatusOr<Tensor> CopyFromHost(
      const TensorSpec& /*spec*/,
      absl::Span<const std::byte> /*bytes*/) override {
    return Tensor(std::make_shared<OwnTensor>(shared_from_this()));
  }
};

class OwnScope : public FunctionScope {
 public:
  explicit OwnScope(Device& device) : device_(device) {}
  StatusOr<Tensors> Execute(const Op& op, Inputs inputs) override {
    return device_.Execute(op, inputs);
  }
  Device& device() const override { return device_; }
  Replica* replica() const override { return nullptr; }

 private:
  Device& device_;
};

class OwnOptimizer : public Optimizer {
 public:
  explicit OwnOptimizer(Tensors variables) : Optimizer(std::move(variables)) {}

 private:
  Status Update(Executor& executor, Inputs gradients) override {
    return ops::AssignAddVariable(executor, variables()[0], gradients[0]);
  }
};

// These two override what was optional, so that those signatures hold too.
class FullDevice : public OwnDevice {
 public:
  StatusOr<Tensor> CopyIn(const Tensor& tensor) override {
    return OwnDevice::CopyIn(tensor);
  }
  StatusOr<Allocation> Allocate(const TensorSpec& spec) override {
    return OwnDevice::Allocate(spec);
  }
  Status Synchronize() override { return OwnDevice::Synchronize(); }
};

class FullTensor : public OwnTensor {
 public:
  using OwnTensor::OwnTensor;
  StatusOr<TensorSpec> spec() const override { return OwnTensor::spec(); }
  const void* data() const override { return OwnTensor::data(); }
  std::string Summary() const override { return OwnTensor::Summary(); }
};

void Subclasses(Context& context, Device& cpu) {
  const auto own = std::make_shared<OwnDevice>();
  EXPECT_OK(context.RegisterDevice("custom:9", own));
  const Tensor seven = MakeScalar<uint8_t>(*own, 7).value();
  EXPECT(seven->device() == own && seven->dtype() == DType::kUint8 &&
         own->name() == "OWN:0" && !own->traits().host_memory);
  EXPECT(OwnExecutor().ExecuteOne({"Any"}, {seven}).value() == seven);
  EXPECT(OwnScope(*own).ExecuteOne({"Any"}, {seven}).value() == seven);
  const auto full = std::make_shared<FullDevice>();
  EXPECT_OK(full->CopyIn(seven));
  EXPECT_OK(full->Synchronize());
  EXPECT(absl::IsUnimplemented(full->Allocate({}).status()));
  const FullTensor tensor(full);
  EXPECT(tensor.spec().ok() && tensor.data() == nullptr &&
         tensor.Summary() == "7");
  const Tensor one = MakeScalar<float>(cpu, 1).value();
  const Tensor variable = ops::MakeVariable(cpu, one).value();
  EXPECT_OK(OwnOptimizer({variable}).Apply(cpu, {one}));
  EXPECT(Is(ops::ReadVariable(cpu, variable), {2}));
}

Status Threads() {
  EXPECT(UsableCoreCount() >= 1 && UsableCpuCount() >= 1);
  PARDEV_ASSIGN_OR_RETURN(const auto thread,
                          DeviceThread::Create(ThreadOptions{}));
  DeviceThread::Work work = [](const std::stop_token&) { return Status(); };
  PARDEV_RETURN_IF_ERROR(thread->StartExecute(std::move(work), kMinute));
  PARDEV_RETURN_IF_ERROR(thread->Join(kMinute));
  thread->Cancel();
  return thread->Join();
}

void RawCollectives(Communicator& peers) {
  const int other = 1 - peers.rank();
  const TensorSpec spec{DType::kFloat32, {2}};
  const float in[2] = {1, 2};
  float out[4] = {};
  EXPECT(peers.size() == 2 && peers.backend() == "shared_memory");
  EXPECT_OK(peers.AllReduce(in, out, spec));
  EXPECT(out[1] == 4 && !peers.last_algorithm().empty());
  EXPECT_OK(peers.AllReduce(in, out, spec, Reduction::kMax));
  EXPECT_OK(peers.Reduce(in, out, spec, Reduction::kSum, 0));
  EXPECT_OK(peers.Broadcast(in, out, spec, 0));
  EXPECT_OK(peers.AllGather(in, out, spec, peers.AllGatherRows(spec).value()));
  EXPECT_OK(peers.ReduceScatter(in, out, spec, Reduction::kSum));
  EXPECT_OK(peers.AllToAll(in, out, spec));
  EXPECT_OK(other == 1 ? peers.Send(in, spec, 1) : peers.Receive(out, spec, 0));
  EXPECT_OK(peers.SendReceive(in, spec, other, out, spec, other));
  EXPECT_OK(peers.Barrier());
}

void Groups() {
  const auto ends =
      CreateSharedMemoryCommunicators(2, CommunicatorOptions{}).value();
  ends[0]->Abort(absl::InternalError("cause"));
  ends[1]->Abort();
  EXPECT(absl::IsInternal(ends[1]->status()));
  const ProcessGroup alone;
  EXPECT(alone.index() == 0 && !alone.mpi_communicator().has_value() &&
         ProcessGroup::IndexOnHost() >= 0);
  EXPECT(CreateMpiCommunicators(alone, 2, MpiOptions{}).value().size() == 2);
}

// Needs MPI, a GPU or TensorFlow, so it is linked and never called.
void OnlyLinked(Device& gpu) {
  EXPECT_OK(ProcessGroup::World());
  EXPECT_OK(ProcessGroup::FromMpiCommunicator(0));
  EXPECT_OK(
      CreateCudaCommunicators({0, GpuCount() - 1}, CommunicatorOptions{}));
  EXPECT_OK(
      CreateNcclCommunicator(CreateNcclId().value(), 0, 1, 0, NcclOptions{}));
  EXPECT_OK(OrderStreamAfterDevice(nullptr, gpu));
  EXPECT_OK(OrderDeviceAfterStream(gpu, nullptr));
  TFE_Context* const context = nullptr;
  EXPECT_OK(
      RegisterTensorFlowDevice(context, 4, {"CPU:0"}, ParallelDeviceOptions{}));
}

Status OnReplica(Replica& replica, const Tensor& x) {
  const int other = 1 - replica.rank();
  EXPECT(replica.size() == 2 && replica.local_rank() == replica.rank() &&
         !replica.stop_token().stop_requested());
  EXPECT(replica.Local(x).value()->device().get() == &replica.device());
  EXPECT_OK(replica.Execute({"Neg"}, {x}));
  EXPECT(Is(replica.AllReduce(x, Reduction::kSum), {2, 4}));
  EXPECT_OK(replica.Reduce(x, Reduction::kSum, 0));
  EXPECT_OK(replica.Broadcast(x, 1));
  EXPECT_OK(replica.AllGather(x));
  EXPECT_OK(replica.ReduceScatter(x, Reduction::kSum));
  EXPECT_OK(replica.AllToAll(x));
  EXPECT_OK(other == 1 ? replica.Send(x, 1)
                       : replica.Receive({DType::kFloat32, {2}}, 0).status());
  EXPECT_OK(replica.SendReceive(x, other, other));
  RawCollectives(*replica.communicator().value());
  return replica.Barrier();
}

void Parallel(ParallelDevice& device) {
  EXPECT(device.size() == 2 && device.global_size() == 2 &&
         device.first_rank() == 0 && device.components().size() == 2 &&
         device.replica_devices().size() == 2);
  EXPECT(!device.options().strict && device.warnings().empty() &&
         device.backend() == BackendKind::kSharedMemory);
  EXPECT_OK(ParallelDevice::Create({device.components()[0]},
                                   ParallelDeviceOptions{}));
  const Tensor x = MakeTensor<float>(device, {1, 2}).value();
  const Tensors parts = device.Unpack(x).value();
  EXPECT(Is(device.Pack(parts), {1, 2}) && Is(device.CopyIn(parts[0]), {1, 2}));
  EXPECT(Is(ParallelTensor::Create(device, parts), {1, 2}));
  const ParallelTensor& tensor = *ParallelTensor::From(x);
  EXPECT(&tensor.parallel_device() == &device &&
         tensor.replicas().size() == 2 &&
         tensor.shape().value() == tensor.spec().value().shape);
  std::byte bytes[8];
  EXPECT_OK(tensor.CopyToHost(absl::MakeSpan(bytes)));
  EXPECT(Is(device.CopyFromHost({DType::kFloat32, {2}}, bytes), {1, 2}));
  EXPECT(device.DeviceIds().value()->Summary() ==
         R"({"CPU:0": 0, "CPU:1": 1})");

  const CallOptions options;
  const Tensor each = device.ScalarsFromSequence<float>({3, 4}).value();
  EXPECT(ToScalar<float>(device.AllReduce(each).value()).value() == 7);
  EXPECT(Is(device.AllReduce(each, Reduction::kProd, options), {12}));
  EXPECT_OK(device.Reduce(x, Reduction::kSum, 0, options));
  EXPECT(Is(device.Broadcast(each, 1, options), {4}));
  EXPECT(Is(device.AllGather(each, options), {3, 4}));
  EXPECT_OK(device.ReduceScatter(x, Reduction::kSum, options));
  EXPECT_OK(device.AllToAll(x, options));
  EXPECT(Is(device.SendReceive(each, 0, 1, options), {3}));
  EXPECT_OK(device.Barrier(options));

  EXPECT_OK(device.Execute({"Neg"}, {x}));
  EXPECT_OK(device.Execute({"Neg"}, {x}, options));
  EXPECT_OK(device.Dispatch({"ParallelPack"}, parts, nullptr));
  EXPECT_OK(device.Execute({"ParallelUnpack", {{"num_components", 2}}}, {x}));
  const auto work = [&](Replica& replica) { return OnReplica(replica, x); };
  const auto make = [&](Replica& replica) {
    return replica.Execute({"Neg"}, {x});
  };
  EXPECT_OK(device.Run(ParallelDevice::Closure(work), options));
  EXPECT_OK(device.RunAndPack(ParallelDevice::TensorClosure(make), options));
  Execution execution = device.StartRun(work, options);
  EXPECT(execution.WaitFor(kMinute));
  execution.Cancel();
  execution.Canceller()();
  EXPECT_OK(execution.Join());
  execution = device.StartRunAndPack(make, options);
  EXPECT_OK(Execution(std::move(execution)).Join());
  EXPECT_OK(device.StartExecute({"Neg"}, {x}, options).Join());
  EXPECT(absl::IsAborted(device.Run([](Replica& replica) {
    replica.Fail(absl::AbortedError("cause"));
    return Status();
  })));
  device.CancelAll();
  EXPECT_OK(device.Synchronize());
}

void BuiltInOps(Device& cpu) {
  const Tensor x = MakeTensor<float>(cpu, {1, 4}, {1, 2}).value();
  const Tensor one = ops::Fill(cpu, {DType::kFloat32, {}}, 1).value();
  const Tensor row = MakeTensor<float>(cpu, {1}).value();
  const Tensor index = MakeTensor<int32_t>(cpu, {0}).value();
  EXPECT(Is(ops::Add(cpu, x, one), {2, 5}) &&
         Is(ops::Sub(cpu, x, one), {0, 3}));
  EXPECT(Is(ops::Mul(cpu, x, x), {1, 16}) && Is(ops::Div(cpu, x, x), {1, 1}));
  EXPECT_OK(ops::Assert(cpu, ops::Equal(cpu, x, x).value(), "message"));
  EXPECT(Is(ops::Neg(cpu, x), {-1, -4}) && Is(ops::Square(cpu, x), {1, 16}));
  EXPECT(Is(ops::Relu(cpu, x), {1, 4}) && Is(ops::ReluGrad(cpu, x, x), {1, 4}));
  EXPECT(Is(ops::Sqrt(cpu, x), {1, 2}) && Is(ops::Log(cpu, one), {0}));
  EXPECT(ops::Exp(cpu, x).ok() && ops::Tanh(cpu, x).ok());
  EXPECT(Is(ops::Cast(cpu, index, DType::kFloat32), {0}));
  EXPECT(Is(ops::MatMul(cpu, x, x, false, true), {17}));
  EXPECT(Is(ops::Sum(cpu, x), {5}) && Is(ops::Sum(cpu, x, {1}, true), {5}));
  EXPECT(Is(ops::Mean(cpu, x), {2.5}) &&
         Is(ops::Mean(cpu, x, {1}, true), {2.5}));
  EXPECT(ops::ArgMax(cpu, x, 1).ok() && ops::Size(cpu, x).ok());
  EXPECT(Is(ops::Identity(cpu, x), {1, 4}) && Is(ops::Alias(cpu, x), {1, 4}));
  EXPECT(ops::Reshape(cpu, x, {-1}).ok() &&
         ops::ReshapeLike(cpu, one, row).ok());
  EXPECT(Is(ops::ZerosLike(cpu, x), {0, 0}) &&
         Is(ops::OnesLike(cpu, x), {1, 1}));
  EXPECT_OK(ops::RandomUniform(cpu, {}, ops::RandomOptions{}));
  EXPECT(Is(ops::Gather(cpu, x, index), {1, 4}) &&
         Is(ops::GatherGrad(cpu, x, x, index), {1, 4}));
  EXPECT_OK(ops::SparseSoftmaxCrossEntropy(cpu, x, index));
  EXPECT(Is(ops::SumLike(cpu, x, one), {5}));
  EXPECT(ops::SumGrad(cpu, one, x).ok() && ops::SumGrad(cpu, row, x, {1}).ok());
  EXPECT(ops::MeanGrad(cpu, one, x).ok() &&
         ops::MeanGrad(cpu, row, x, {1}).ok());
  EXPECT(Is(ops::CollectiveReduce(cpu, x, "Add", "Div"), {1, 4}));
  const Tensor variable = ops::MakeVariable(cpu).value();
  const Tensor velocity = ops::MakeVariable(cpu, x).value();
  EXPECT_OK(ops::AssignVariable(cpu, variable, x));
  EXPECT_OK(ops::ApplyMomentum(cpu, {variable, velocity, x}, {1, 1}));
  EXPECT(Is(ops::ReadVariable(cpu, variable), {-1, -4}));
  EXPECT_OK(ops::DestroyVariable(cpu, variable));

  DLManagedTensorVersioned* const exported =
      ToDLPack(x, DLPackOptions{}).value();
  EXPECT(Is(FromDLPack(exported, cpu, nullptr), {1, 4}));
  DLManagedTensor* const legacy = ToLegacyDLPack(x, DLPackOptions{}).value();
  EXPECT(Is(FromDLPack(legacy, cpu, nullptr), {1, 4}));
}

void OwnOps(Context& context, Device& cpu) {
  const ShapeFunction shape = [](const Attributes&,
                                 absl::Span<const TensorSpec> inputs) {
    return TensorSpecs{inputs[0]};
  };
  const Kernel kernel = [](const KernelCall& call) {
    for (size_t i = 0; i < call.inputs[0].size(); ++i) {
      call.outputs[0].data<float>()[i] = 2 * call.inputs[0].data<float>()[i];
    }
    return Status();
  };
  const Function function = [](FunctionScope& scope, Inputs inputs,
                               const Attributes&) {
    EXPECT(scope.replica() == nullptr && scope.device().name() == "CPU:1");
    return scope.Execute({"Double"}, inputs);
  };
  const GradientFunction gradient = [](const GradientCall& call) {
    return call.executor.ExecuteOne(call.op, call.output_gradients);
  };
  EXPECT_OK(context.RegisterOp("Double", shape));
  EXPECT_OK(context.RegisterKernel("Double", DeviceType::kCpu, kernel));
  EXPECT_OK(context.RegisterFunction("Call", function));
  const Tensor x = MakeScalar<float>(cpu, 3).value();
  EXPECT(Is(context.Execute({"Call"}, {x}, "cpu:1").value()[0], {6}));
  EXPECT(Is(context.Execute({"Double"}, {x}).value()[0], {6}));

  GradientRegistry registry;
  EXPECT_OK(registry.Register("Double", gradient));
  EXPECT(registry.Find("Double") != nullptr);
  GradientTape inner(context, &registry);
  GradientTape tape(inner, &registry);
  EXPECT_OK(tape.Watch({x}));
  EXPECT(Is(tape.StopGradient(x), {3}));
  const Tensor y = tape.Execute({"Double"}, {x}).value()[0];
  EXPECT(Is(tape.Gradients(y, {x}).value()[0], {2}));
}

Status Steps(Replica& replica, FusedOptimizer& optimizer) {
  const Tensor weight = optimizer.variables()[0];
  const auto losses = [&](GradientTape& tape) {
    EXPECT_OK(tape.Watch({weight}));
    return ops::Square(tape, ops::ReadVariable(tape, weight).value()).value();
  };
  GradientTape first(replica);
  EXPECT_OK(optimizer.Minimize(replica, first, losses(first), 0.5));
  GradientAccumulator accumulator(replica, optimizer);
  GradientTape second(replica);
  EXPECT_OK(accumulator.Add(second, losses(second), 4));
  EXPECT_OK(accumulator.Apply(0.5));
  GradientTape third(replica);
  EXPECT_OK(accumulator.AddAndApply(third, losses(third), 0.5, std::nullopt));

  const Tensor value = ops::ReadVariable(replica, weight).value();
  EXPECT(ShareOfMean(replica, value).ok() &&
         ShareOfMean(replica, value, 8).ok());
  EXPECT_OK(AllReduceGradients(replica, {weight}, {value}, Reduction::kMean));
  EXPECT_OK(Dropout(replica, value, 0, DropoutOptions{0.5}));
  MeanMetric metric;
  EXPECT_OK(metric.Add(replica, value));
  EXPECT(metric.Totals(replica).value().count == 8);
  EXPECT(FindDrift(replica, {weight}).value().ranks.empty());
  return BroadcastVariables(replica, {weight}, 0);
}

void Training(ParallelDevice& device, const Path& file) {
  const TensorSpec spec{DType::kFloat32, {2, 2}};
  const Tensor x = HeUniform(device, spec, 1, 2).value();
  const Tensor weight =
      ops::MakeVariable(device, GlorotUniform(device, spec, 1, 2).value())
          .value();
  const auto optimizer =
      FusedOptimizer::Create(device, {weight}, {OptimizerKind::kAdam}).value();
  EXPECT(optimizer->options().kind == OptimizerKind::kAdam);
  EXPECT_OK(
      device.Run([&](Replica& replica) { return Steps(replica, *optimizer); }));
  const Tensors gradients =
      AllReduceGradients(device, {weight}, {x}, Reduction::kSum, CallOptions{})
          .value();
  EXPECT_OK(optimizer->Apply(device, gradients));
  EXPECT_OK(optimizer->Apply(device, gradients, 0.5));
  EXPECT(optimizer->Report(device).value().steps == 5);
  const OptimizerState state = optimizer->ExportState(device).value();
  EXPECT_OK(optimizer->CheckState(state));
  EXPECT_OK(optimizer->ImportState(device, state, {weight},
                                   {device.Unpack(x).value()[0]}));
  EXPECT(FindDrift(device, optimizer->ReplicatedState()).value().ranks.empty());
  EXPECT_OK(BroadcastVariables(device, {weight}, 1));
  EXPECT_OK(CreateSgd(device, {weight}, SgdOptions{}));

  const BatchNorm norm =
      BatchNorm::Create(device, 2, BatchNormOptions{}).value();
  EXPECT_OK(norm.Train(device, x));
  EXPECT_OK(norm.Evaluate(device, x));
  EXPECT(norm.scale() && norm.offset() && norm.running_mean() &&
         norm.running_variance());

  Batches batches = Batches::Create({5, 2}, DataPosition{}).value();
  batches.Advance();
  EXPECT(batches.options().examples == 5 && batches.size() == 2 &&
         batches.ShardFor(1, 2).first == 1);

  const TrainingState training{{{"weight", weight}}, optimizer.get()};
  const Progress progress{5, batches.position()};
  EXPECT_OK(ShareStatus(device, CheckCheckpointWritable(device, file)));
  EXPECT_OK(SaveCheckpoint(device, file, training, progress));
  EXPECT(CheckpointExists(device, file).value());
  const auto accept = [](const Progress&) { return Status(); };
  EXPECT(RestoreCheckpoint(device, file, training, accept).value() == progress);
  EXPECT_OK(LoadWeights(device, file, training.variables, {"ignored"}));
}

void Files(Device& cpu, const Path& folder) {
  const Path file = folder / "plain.safetensors";
  EXPECT_OK(
      WriteSafetensors(file, {{{"a", MakeScalar<float>(cpu, 1).value()}}}));
  EXPECT(Is(ReadSafetensors(file, cpu).value().tensors.at("a"), {1}));
  EXPECT_OK(ReadSafetensors(file, cpu, {"a"}));
  std::ofstream(folder / "a-idx1").write("\0\0\x08\x01\0\0\0\x01\x07", 9);
  EXPECT(ReadIdx(FindIdx(folder, "a-idx1").value(), cpu).value()->Summary() ==
         "[7]");
}

}  // namespace

int main(int argc, char** /*argv*/) {
  std::string folder = std::filesystem::temp_directory_path() / "pardev-XXXXXX";
  EXPECT(mkdtemp(folder.data()) != nullptr);
  const auto context = Context::Create(ContextOptions{}).value();
  const auto cpu = context->FindDevice("cpu:0").value();
  const auto device = context
                          ->CreateParallelDevice("custom:0", {"cpu:0", "cpu:1"},
                                                 ParallelDeviceOptions{})
                          .value();
  Types();
  FieldOrder(MakeScalar<float>(*cpu, 1).value(), *cpu);
  Subclasses(*context, *cpu);
  EXPECT_OK(Threads());
  Groups();
  Parallel(*device);
  BuiltInOps(*cpu);
  OwnOps(*context, *cpu);
  Training(*device, Path(folder) / "checkpoint.safetensors");
  Files(*cpu, folder);
  if (argc > 1) OnlyLinked(*cpu);
  std::filesystem::remove_all(folder);
}
