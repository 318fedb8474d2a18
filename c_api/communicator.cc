// Communicators, their collectives and their started calls.

#include "pardev/collectives/communicator.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "c_api/boundary.h"
#include "c_api/handles.h"
#include "pardev/c/pardev.h"
#include "pardev/collectives/backend_kind.h"
#include "pardev/collectives/nccl_communicator.h"
#include "pardev/collectives/process_group.h"
#include "pardev/collectives/request.h"

struct pardev_request {  // NOLINT(readability-identifier-naming)
  pardev::Request request;
};

namespace pardev::internal::c {
namespace {

Communicator& CommunicatorFrom(const pardev_communicator* communicator) {
  return *Need(communicator, "communicator")->communicator;
}

pardev_communicator* NewCommunicator(std::unique_ptr<Communicator> owner) {
  if (owner == nullptr) return nullptr;
  return new pardev_communicator{owner.get(), std::move(owner)};
}

// Guards a call that peers wait for. A bad argument aborts the group, as it
// does in C++, or they would pair this call with the next.
template <typename Body>
pardev_error* GuardGroup(pardev_communicator* communicator, Body body) {
  absl::Status outcome;
  pardev_error* const refusal =
      Guard([&] { outcome = body(CommunicatorFrom(communicator)); });
  if (refusal == nullptr) return outcome.ok() ? nullptr : NewError(outcome);
  pardev_error_destroy(pardev_communicator_abort(communicator, refusal));
  return refusal;
}

template <typename Body>
pardev_error* GuardStart(pardev_communicator* communicator,
                         pardev_request** request, Body body) {
  return GuardGroup(communicator, [&](Communicator& group) {
    Need(request, "request");
    *request = new pardev_request{body(group)};
    return absl::OkStatus();
  });
}

absl::Span<const int64_t> RowsFrom(const Communicator& group,
                                   const int64_t* rows) {
  return SpanOf(rows, rows == nullptr ? 0 : group.size(), "rows");
}

absl::Status CopyRows(const absl::StatusOr<std::vector<int64_t>>& from,
                      int64_t* to) {
  if (from.ok()) std::copy(from->begin(), from->end(), to);
  return from.status();
}

std::vector<Operand> OperandsFrom(const pardev_operand* operands,
                                  size_t count) {
  const auto given = SpanOf(operands, count, "operands");
  std::vector<Operand> result;
  result.reserve(count);
  for (const auto& [input, output, spec, name] : given) {
    result.push_back(
        {input, output, SpecFrom(&spec), name == nullptr ? "" : name});
  }
  return result;
}

absl::StatusOr<std::vector<std::unique_ptr<Communicator>>> CreateRanks(
    const pardev_communicator_options& options, int count) {
  const CommunicatorOptions common = {
      .timeout = TimeoutFrom(options.timeout).value_or(kDefaultTimeout)};
  const ProcessGroup processes = ProcessesFrom(options.processes);
  const std::optional<BackendKind> backend = BackendFrom(options.backend);
  InRange(count, "count", 1, kMaxDevices);
  if (options.gpus == nullptr) {
    return CreateCommunicators(processes, count,
                               {common, options.deterministic != 0, backend});
  }
  if (processes.size() > 1 ||
      backend.value_or(BackendKind::kCuda) != BackendKind::kCuda) {
    return absl::InvalidArgumentError(
        "`gpus` is for the back end cuda, in one process; use "
        "pardev_communicator_create_nccl, or a parallel device");
  }
  return CreateCudaCommunicators(SpanOf(options.gpus, count, "gpus"), common);
}

}  // namespace

extern "C" {

pardev_error* pardev_communicators_create(
    const pardev_communicator_options* options, int count,
    pardev_communicator** communicators) {
  return Guard([&] {
    Need(communicators, "communicators");
    std::vector<std::unique_ptr<pardev_communicator>> made;
    for (auto& rank : Value(CreateRanks(Read(options, "options"), count))) {
      made.emplace_back().reset(NewCommunicator(std::move(rank)));
    }
    for (auto& rank : made) *communicators++ = rank.release();
  });
}

pardev_error* pardev_nccl_id_create(void* id) {
  return Guard([&] {
    Need(id, "id");
    std::memcpy(id, Value(CreateNcclId()).data(), sizeof(NcclId));
  });
}

pardev_error* pardev_communicator_create_nccl(
    const pardev_communicator_options* options, const void* id, int rank,
    int size, int gpu, pardev_communicator** communicator) {
  return Guard([&] {
    const pardev_communicator_options known = Read(options, "options");
    NcclId copy;
    std::memcpy(copy.data(), Need(id, "id"), sizeof(copy));
    Need(communicator, "communicator");
    *communicator = NewCommunicator(Value(CreateNcclCommunicator(
        copy, rank, size, gpu,
        {{TimeoutFrom(known.timeout).value_or(kDefaultTimeout)},
         known.deterministic != 0})));
  });
}

pardev_error* pardev_communicator_split(pardev_communicator* communicator,
                                        int color, int key,
                                        pardev_communicator** group) {
  return GuardGroup(communicator, [&](Communicator& whole) {
    Need(group, "group");
    *group = NewCommunicator(Value(whole.Split(color, key)));
    return absl::OkStatus();
  });
}

pardev_error* pardev_communicator_get_info(
    const pardev_communicator* communicator, pardev_communicator_info* info) {
  return Guard([&] {
    const Communicator& group = CommunicatorFrom(communicator);
    int backend = PARDEV_BACKEND_MPI;
    while (backend > 0 && BackendName(static_cast<BackendKind>(backend - 1)) !=
                              group.backend()) {
      --backend;
    }
    Write({.rank = group.rank(),
           .size = group.size(),
           .backend = backend,
           .uses_gpu_memory = group.uses_gpu_memory()},
          info);
  });
}

pardev_error* pardev_communicator_abort(pardev_communicator* communicator,
                                        const pardev_error* cause) {
  return Guard([&] {
    Communicator& group = CommunicatorFrom(communicator);
    cause == nullptr ? group.Abort() : group.Abort(StatusOf(cause));
  });
}

pardev_error* pardev_communicator_status(
    const pardev_communicator* communicator) {
  return Guard([&] { return CommunicatorFrom(communicator).status(); });
}

void pardev_communicator_destroy(pardev_communicator* communicator) {
  if (communicator != nullptr && communicator->owner) delete communicator;
}

pardev_error* pardev_all_reduce(pardev_communicator* communicator,
                                const void* input, void* output,
                                const pardev_spec* spec, int reduction) {
  return GuardGroup(communicator, [&](Communicator& group) {
    return group.AllReduce(input, output, SpecFrom(spec),
                           ReductionFrom(reduction));
  });
}

pardev_error* pardev_reduce(pardev_communicator* communicator,
                            const void* input, void* output,
                            const pardev_spec* spec, int reduction, int root) {
  return GuardGroup(communicator, [&](Communicator& group) {
    return group.Reduce(input, output, SpecFrom(spec), ReductionFrom(reduction),
                        root);
  });
}

pardev_error* pardev_reduce_scatter(pardev_communicator* communicator,
                                    const void* input, void* output,
                                    const pardev_spec* spec, int reduction) {
  return GuardGroup(communicator, [&](Communicator& group) {
    return group.ReduceScatter(input, output, SpecFrom(spec),
                               ReductionFrom(reduction));
  });
}

pardev_error* pardev_broadcast(pardev_communicator* communicator,
                               const void* input, void* output,
                               const pardev_spec* spec, int root) {
  return GuardGroup(communicator, [&](Communicator& group) {
    return group.Broadcast(input, output, SpecFrom(spec), root);
  });
}

pardev_error* pardev_all_gather(pardev_communicator* communicator,
                                const void* input, void* output,
                                const pardev_spec* spec, const int64_t* rows) {
  return GuardGroup(communicator, [&](Communicator& group) {
    return group.AllGather(input, output, SpecFrom(spec),
                           RowsFrom(group, rows));
  });
}

pardev_error* pardev_all_gather_rows(pardev_communicator* communicator,
                                     const pardev_spec* spec, int64_t* rows) {
  return GuardGroup(communicator, [&](Communicator& group) {
    Need(rows, "rows");
    return CopyRows(group.AllGatherRows(SpecFrom(spec)), rows);
  });
}

pardev_error* pardev_gather(pardev_communicator* communicator,
                            const void* input, void* output,
                            const pardev_spec* spec, int root,
                            const int64_t* rows) {
  return GuardGroup(communicator, [&](Communicator& group) {
    return group.Gather(input, output, SpecFrom(spec), root,
                        RowsFrom(group, rows));
  });
}

pardev_error* pardev_scatter(pardev_communicator* communicator,
                             const void* input, void* output,
                             const pardev_spec* spec, int root) {
  return GuardGroup(communicator, [&](Communicator& group) {
    return group.Scatter(input, output, SpecFrom(spec), root);
  });
}

pardev_error* pardev_all_to_all(pardev_communicator* communicator,
                                const void* input, void* output,
                                const pardev_spec* spec) {
  return GuardGroup(communicator, [&](Communicator& group) {
    return group.AllToAll(input, output, SpecFrom(spec));
  });
}

pardev_error* pardev_all_to_all_uneven(pardev_communicator* communicator,
                                       const void* input, void* output,
                                       const pardev_spec* spec,
                                       const int64_t* send_rows,
                                       const int64_t* receive_rows) {
  return GuardGroup(communicator, [&](Communicator& group) {
    return group.AllToAllUneven(input, output, SpecFrom(spec),
                                RowsFrom(group, send_rows),
                                RowsFrom(group, receive_rows));
  });
}

pardev_error* pardev_all_to_all_rows(pardev_communicator* communicator,
                                     const pardev_spec* spec,
                                     const int64_t* send_rows,
                                     int64_t* receive_rows) {
  return GuardGroup(communicator, [&](Communicator& group) {
    Need(receive_rows, "receive_rows");
    return CopyRows(
        group.AllToAllRows(SpecFrom(spec), RowsFrom(group, send_rows)),
        receive_rows);
  });
}

pardev_error* pardev_barrier(pardev_communicator* communicator) {
  return GuardGroup(communicator,
                    [](Communicator& group) { return group.Barrier(); });
}

pardev_error* pardev_send(pardev_communicator* communicator, const void* input,
                          const pardev_spec* spec, int to) {
  return GuardGroup(communicator, [&](Communicator& group) {
    return group.Send(input, SpecFrom(spec), to);
  });
}

pardev_error* pardev_receive(pardev_communicator* communicator, void* output,
                             const pardev_spec* spec, int from) {
  return GuardGroup(communicator, [&](Communicator& group) {
    return group.Receive(output, SpecFrom(spec), from);
  });
}

pardev_error* pardev_send_receive(pardev_communicator* communicator,
                                  const void* input,
                                  const pardev_spec* input_spec, int to,
                                  void* output, const pardev_spec* output_spec,
                                  int from) {
  return GuardGroup(communicator, [&](Communicator& group) {
    return group.SendReceive(input, SpecFrom(input_spec), to, output,
                             SpecFrom(output_spec), from);
  });
}

pardev_error* pardev_all_reduce_many(pardev_communicator* communicator,
                                     const pardev_operand* operands,
                                     size_t count, int reduction) {
  return GuardGroup(communicator, [&](Communicator& group) {
    return group.AllReduceMany(OperandsFrom(operands, count),
                               ReductionFrom(reduction));
  });
}

pardev_error* pardev_broadcast_many(pardev_communicator* communicator,
                                    const pardev_operand* operands,
                                    size_t count, int root) {
  return GuardGroup(communicator, [&](Communicator& group) {
    return group.BroadcastMany(OperandsFrom(operands, count), root);
  });
}

pardev_error* pardev_start(pardev_communicator* communicator, pardev_work work,
                           void* context, pardev_request** request) {
  return GuardStart(communicator, request, [&](Communicator& group) {
    Need(work, "work");
    return group.Start([work, context](Communicator& same) {
      pardev_communicator lent = {&same};
      return Consume(work(context, &lent));
    });
  });
}

pardev_error* pardev_start_all_reduce(pardev_communicator* communicator,
                                      const void* input, void* output,
                                      const pardev_spec* spec, int reduction,
                                      pardev_request** request) {
  return GuardStart(communicator, request, [&](Communicator& group) {
    return group.StartAllReduce(input, output, SpecFrom(spec),
                                ReductionFrom(reduction));
  });
}

pardev_error* pardev_start_send(pardev_communicator* communicator,
                                const void* input, const pardev_spec* spec,
                                int to, int tag, pardev_request** request) {
  return GuardStart(communicator, request, [&](Communicator& group) {
    return group.StartSend(input, SpecFrom(spec), to, tag);
  });
}

pardev_error* pardev_start_receive(pardev_communicator* communicator,
                                   void* output, const pardev_spec* spec,
                                   int from, int tag,
                                   pardev_request** request) {
  return GuardStart(communicator, request, [&](Communicator& group) {
    return group.StartReceive(output, SpecFrom(spec), from, tag);
  });
}

pardev_error* pardev_request_wait(const pardev_request* request, int* source) {
  return Guard([&] {
    absl::Status status = Need(request, "request")->request.Wait();
    if (status.ok() && source != nullptr) *source = request->request.source();
    return status;
  });
}

pardev_error* pardev_request_wait_for(const pardev_request* request,
                                      double duration, int* finished) {
  return Guard([&] {
    Need(finished, "finished");
    *finished = Need(request, "request")
                    ->request.WaitFor(DurationFrom(duration, "duration"));
  });
}

pardev_error* pardev_request_cancel(const pardev_request* request) {
  return Guard([&] { Need(request, "request")->request.Cancel(); });
}

void pardev_request_destroy(pardev_request* request) { delete request; }

}  // extern "C"
}  // namespace pardev::internal::c
