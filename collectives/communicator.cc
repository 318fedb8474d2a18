#include "pardev/collectives/communicator.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "collectives/backend.h"
#include "collectives/call.h"
#include "collectives/endpoint.h"
#include "collectives/started_calls.h"
#include "device_thread/errors.h"
#include "pardev/collectives/reduction.h"
#include "pardev/collectives/tensor_spec.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev {
namespace {

using internal::Call;
using internal::CallKind;

Call MakeCall(CallKind kind, const void* input, void* output,
              const TensorSpec& spec, int peer = 0,
              Reduction reduction = Reduction::kSum) {
  return {{.kind = kind,
           .dtype = spec.dtype,
           .reduction = reduction,
           .peer = peer,
           .shape = spec.shape},
          static_cast<const std::byte*>(input),
          static_cast<std::byte*>(output)};
}

// Works out where a gather's rows go.
absl::Status PlaceRows(Call& call, absl::Span<const int64_t> rows, int rank,
                       int size) {
  if (!rows.empty() &&
      (std::cmp_not_equal(rows.size(), size) || rows[rank] != call.rows())) {
    return absl::InvalidArgumentError(
        absl::StrCat("`rows` is ", ShapeString(rows), ", but must have ", size,
                     " entries, of which entry ", rank, " is ", call.rows()));
  }
  for (int peer = 0; peer < size; ++peer) {
    const int64_t count = rows.empty() ? call.rows() : rows[peer];
    PARDEV_RETURN_IF_ERROR(ElementCount({count}).status());
    if (peer == rank) call.first_row = call.total_rows;
    call.total_rows += count;
  }
  return absl::OkStatus();
}

// Appends the row at which each rank's block begins, and the end.
absl::Status AppendOffsets(absl::string_view name,
                           absl::Span<const int64_t> rows, int size,
                           std::vector<int64_t>& offsets) {
  if (size > kMaxDevices) {
    return absl::InvalidArgumentError(absl::StrCat(
        "there are ", size, " ranks; the limit of this call is ", kMaxDevices));
  }
  if (std::cmp_not_equal(rows.size(), size)) {
    return absl::InvalidArgumentError(
        absl::StrCat("`", name, "` has ", rows.size(),
                     " entries, but there are ", size, " ranks"));
  }
  offsets.push_back(0);
  for (const int64_t count : rows) {
    PARDEV_RETURN_IF_ERROR(ElementCount({count}).status());
    offsets.push_back(offsets.back() + count);
  }
  return absl::OkStatus();
}

absl::Status AppendSendOffsets(const Call& call, absl::Span<const int64_t> rows,
                               int size, std::vector<int64_t>& offsets) {
  PARDEV_RETURN_IF_ERROR(AppendOffsets("send_rows", rows, size, offsets));
  if (offsets.back() == call.rows()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("`send_rows` adds up to ", offsets.back(),
                   ", but the input has ", call.rows(), " rows"));
}

// Runs a call with details, for which `body` allocates. Any failure aborts the
// group.
template <typename Body>
auto WithDetails(internal::Endpoint& endpoint, const Call& call, Body body)
    -> decltype(body()) {
  // In NCCL's own groups, no rank sees another's.
  if (call.kind != CallKind::kAllToAllUneven && !endpoint.shares_details()) {
    return endpoint.Refuse(
        call,
        absl::UnimplementedError("a communicator from CreateNcclCommunicator "
                                 "lacks this call; use a parallel device"));
  }
  auto result = internal::CatchExceptions(body);
  if (result.ok()) return result;
  if constexpr (requires { result.status(); }) {
    return endpoint.Refuse(call, result.status());
  } else {
    return endpoint.Refuse(call, result);
  }
}

}  // namespace

Communicator::Communicator(std::unique_ptr<internal::Endpoint> endpoint)
    : endpoint_(std::move(endpoint)) {}

Communicator::~Communicator() = default;

int Communicator::rank() const { return endpoint_->global_rank(); }

int Communicator::size() const { return endpoint_->group().global_size(); }

absl::string_view Communicator::backend() const {
  return endpoint_->backend().name();
}

bool Communicator::uses_gpu_memory() const {
  return endpoint_->backend().uses_gpu_memory();
}

absl::string_view Communicator::last_algorithm() const {
  return endpoint_->backend().algorithm();
}

absl::Status Communicator::AllReduce(const void* input, void* output,
                                     const TensorSpec& spec,
                                     Reduction reduction) {
  Call call = MakeCall(CallKind::kAllReduce, input, output, spec, 0, reduction);
  return endpoint_->Collective(call);
}

absl::Status Communicator::Reduce(const void* input, void* output,
                                  const TensorSpec& spec, Reduction reduction,
                                  int root) {
  Call call = MakeCall(CallKind::kReduce, input, output, spec, root, reduction);
  return endpoint_->Collective(call);
}

absl::Status Communicator::Broadcast(const void* input, void* output,
                                     const TensorSpec& spec, int root) {
  Call call = MakeCall(CallKind::kBroadcast, input, output, spec, root);
  return endpoint_->Collective(call);
}

absl::Status Communicator::AllGather(const void* input, void* output,
                                     const TensorSpec& spec,
                                     absl::Span<const int64_t> rows) {
  Call call = MakeCall(CallKind::kAllGather, input, output, spec);
  const absl::Status placed = PlaceRows(call, rows, rank(), size());
  if (!placed.ok()) return endpoint_->Refuse(call, placed);
  return endpoint_->Collective(call);
}

absl::StatusOr<std::vector<int64_t>> Communicator::AllGatherRows(
    const TensorSpec& spec) {
  std::vector<int64_t> rows(size());
  Call call = MakeCall(CallKind::kAllGatherRows, nullptr, nullptr, spec);
  PARDEV_RETURN_IF_ERROR(endpoint_->Collective(call));
  const internal::CallContext context = endpoint_->context();
  for (int peer = 0; peer < size(); ++peer) {
    rows[peer] = context.RowsOf(peer).size;
  }
  return rows;
}

absl::Status Communicator::ReduceScatter(const void* input, void* output,
                                         const TensorSpec& spec,
                                         Reduction reduction) {
  Call call =
      MakeCall(CallKind::kReduceScatter, input, output, spec, 0, reduction);
  return endpoint_->Collective(call);
}

absl::Status Communicator::AllToAll(const void* input, void* output,
                                    const TensorSpec& spec) {
  Call call = MakeCall(CallKind::kAllToAll, input, output, spec);
  return endpoint_->Collective(call);
}

absl::Status Communicator::Gather(const void* input, void* output,
                                  const TensorSpec& spec, int root,
                                  absl::Span<const int64_t> rows) {
  Call call = MakeCall(CallKind::kGather, input, output, spec, root);
  const absl::Status placed = PlaceRows(call, rows, rank(), size());
  if (!placed.ok()) return endpoint_->Refuse(call, placed);
  return endpoint_->Collective(call);
}

absl::Status Communicator::Scatter(const void* input, void* output,
                                   const TensorSpec& spec, int root) {
  Call call = MakeCall(CallKind::kScatter, input, output, spec, root);
  return endpoint_->Collective(call);
}

absl::Status Communicator::AllToAllUneven(
    const void* input, void* output, const TensorSpec& spec,
    absl::Span<const int64_t> send_rows,
    absl::Span<const int64_t> receive_rows) {
  Call call = MakeCall(CallKind::kAllToAllUneven, input, output, spec);
  return WithDetails(*endpoint_, call, [&] {
    std::vector<int64_t> offsets;
    PARDEV_RETURN_IF_ERROR(AppendSendOffsets(call, send_rows, size(), offsets));
    PARDEV_RETURN_IF_ERROR(
        AppendOffsets("receive_rows", receive_rows, size(), offsets));
    call.details = offsets;
    return endpoint_->Collective(call);
  });
}

absl::StatusOr<std::vector<int64_t>> Communicator::AllToAllRows(
    const TensorSpec& spec, absl::Span<const int64_t> send_rows) {
  Call call = MakeCall(CallKind::kAllToAllRows, nullptr, nullptr, spec);
  return WithDetails(*endpoint_, call,
                     [&]() -> absl::StatusOr<std::vector<int64_t>> {
                       std::vector<int64_t> offsets;
                       PARDEV_RETURN_IF_ERROR(
                           AppendSendOffsets(call, send_rows, size(), offsets));
                       call.details = offsets;
                       PARDEV_RETURN_IF_ERROR(endpoint_->Collective(call));
                       std::vector<int64_t> rows(size());
                       for (int peer = 0; peer < size(); ++peer) {
                         const absl::Span<const int64_t> theirs =
                             endpoint_->context().DetailsOf(peer);
                         rows[peer] = theirs[rank() + 1] - theirs[rank()];
                       }
                       return rows;
                     });
}

absl::StatusOr<std::unique_ptr<Communicator>> Communicator::Split(int color,
                                                                  int key) {
  return WithDetails(*endpoint_, {{.kind = CallKind::kSplit}},
                     [&] { return endpoint_->Split(color, key); });
}

absl::Status Communicator::Barrier() {
  Call call = {{.kind = CallKind::kBarrier}};
  return endpoint_->Collective(call);
}

absl::Status Communicator::Send(const void* input, const TensorSpec& spec,
                                int to) {
  Call send = MakeCall(CallKind::kSend, input, nullptr, spec, to);
  return endpoint_->Transfer(&send, nullptr);
}

absl::Status Communicator::Receive(void* output, const TensorSpec& spec,
                                   int from) {
  Call receive = MakeCall(CallKind::kReceive, nullptr, output, spec, from);
  return endpoint_->Transfer(nullptr, &receive);
}

absl::Status Communicator::SendReceive(const void* input,
                                       const TensorSpec& input_spec, int to,
                                       void* output,
                                       const TensorSpec& output_spec,
                                       int from) {
  Call send = MakeCall(CallKind::kSend, input, nullptr, input_spec, to);
  Call receive =
      MakeCall(CallKind::kReceive, nullptr, output, output_spec, from);
  return endpoint_->Transfer(&send, &receive);
}

Request Communicator::Start(
    absl::AnyInvocable<absl::Status(Communicator&)> work) {
  auto bound = [this, work = std::move(work)]() mutable {
    return work != nullptr ? work(*this)
                           : absl::InvalidArgumentError("the work is empty");
  };
  if (!uses_gpu_memory()) {
    return Request(endpoint_->BeginAsynchronous().Queue(std::move(bound)));
  }
  // Its calls belong on this thread's stream.
  auto request = std::make_shared<internal::RequestState>(endpoint_->group());
  const absl::Status status = internal::CatchExceptions(bound);
  request->Complete(status.ok() ? status : endpoint_->group().Abort(status));
  return Request(std::move(request));
}

Request Communicator::StartAllReduce(const void* input, void* output,
                                     const TensorSpec& spec,
                                     Reduction reduction) {
  return Start([=](Communicator& peers) {
    return peers.AllReduce(input, output, spec, reduction);
  });
}

Request Communicator::StartSend(const void* input, const TensorSpec& spec,
                                int to, int tag) {
  Call send = MakeCall(CallKind::kSend, input, nullptr, spec, to);
  send.tag = tag;
  return Request(endpoint_->BeginAsynchronous().StartTransfer(send));
}

Request Communicator::StartReceive(void* output, const TensorSpec& spec,
                                   int from, int tag) {
  Call receive = MakeCall(CallKind::kReceive, nullptr, output, spec, from);
  receive.tag = tag;
  return Request(endpoint_->BeginAsynchronous().StartTransfer(receive));
}

void Communicator::Abort(const absl::Status& cause) {
  endpoint_->group()
      .Abort(cause.ok() ? absl::CancelledError("aborted") : cause)
      .IgnoreError();
}

absl::Status Communicator::status() const {
  return endpoint_->group().status();
}

}  // namespace pardev
