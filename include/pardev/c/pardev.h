// pardev's C ABI, in C11. Link with `pkg-config --cflags --libs pardev`.
// Each call has the rules of the C++ one of that name, and docs/c.md has more.
//
// - A call returns NULL, or an error that the caller destroys. After an error
//   its results are unset. A null handle is INVALID_ARGUMENT.
// - A handle that a call makes is the caller's to destroy, in any order, and
//   destroying NULL does nothing. One that a callback gets is only lent.
// - A struct that begins with `struct_size` may grow. Zero it, and set that to
//   its sizeof. A zero field means the default, as do null options.
// - Arguments are copied, other than the buffers of collectives.
// - Times are in seconds, and may be INFINITY.
// - A callback returns NULL or an error, which pardev destroys. It must not
//   leave by longjmp or end its thread.

#ifndef PARDEV_C_PARDEV_H_
#define PARDEV_C_PARDEV_H_

// NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C.

#include <stddef.h>
#include <stdint.h>

#include "pardev/c/file_system.h"

#ifdef __cplusplus
extern "C" {
#endif

// The major version is the 1 of libpardev.so.1. The minor one grows with each
// release that adds a function, a field or a constant.
#define PARDEV_ABI_MAJOR 1
#define PARDEV_ABI_MINOR 0

// Of the library that is loaded: its release, such as "0.1.0", and its ABI.
const char* pardev_version(void);
int pardev_abi_minor(void);

typedef struct pardev_communicator pardev_communicator;
typedef struct pardev_context pardev_context;
typedef struct pardev_device pardev_device;
typedef struct pardev_error pardev_error;
typedef struct pardev_execution pardev_execution;
typedef struct pardev_file pardev_file;
typedef struct pardev_op pardev_op;
typedef struct pardev_outputs pardev_outputs;
typedef struct pardev_processes pardev_processes;
typedef struct pardev_replica pardev_replica;
typedef struct pardev_request pardev_request;
typedef struct pardev_store pardev_store;
typedef struct pardev_tensor pardev_tensor;

// Errors. The codes are those of Abseil and gRPC.

enum {
  PARDEV_OK = 0,
  PARDEV_CANCELLED = 1,
  PARDEV_UNKNOWN = 2,
  PARDEV_INVALID_ARGUMENT = 3,
  PARDEV_DEADLINE_EXCEEDED = 4,
  PARDEV_NOT_FOUND = 5,
  PARDEV_ALREADY_EXISTS = 6,
  PARDEV_PERMISSION_DENIED = 7,
  PARDEV_RESOURCE_EXHAUSTED = 8,
  PARDEV_FAILED_PRECONDITION = 9,
  PARDEV_ABORTED = 10,
  PARDEV_OUT_OF_RANGE = 11,
  PARDEV_UNIMPLEMENTED = 12,
  PARDEV_INTERNAL = 13,
  PARDEV_UNAVAILABLE = 14,
  PARDEV_DATA_LOSS = 15,
  PARDEV_UNAUTHENTICATED = 16
};

// Never NULL. A code that is not that of an error becomes UNKNOWN.
pardev_error* pardev_error_create(int code, const char* message);
// PARDEV_OK and "" for NULL. The message lasts as long as the error.
int pardev_error_code(const pardev_error* error);
const char* pardev_error_message(const pardev_error* error);
void pardev_error_destroy(pardev_error* error);

// Types and shapes.

enum {
  PARDEV_BOOL,
  PARDEV_INT8,
  PARDEV_UINT8,
  PARDEV_INT16,
  PARDEV_UINT16,
  PARDEV_INT32,
  PARDEV_UINT32,
  PARDEV_INT64,
  PARDEV_UINT64,
  PARDEV_FLOAT16,
  PARDEV_BFLOAT16,
  PARDEV_FLOAT32,
  PARDEV_FLOAT64,
  PARDEV_RESOURCE,  // A variable. This and the next have no bytes.
  PARDEV_OPAQUE,
  PARDEV_COMPLEX64,
  PARDEV_COMPLEX128,
  PARDEV_FLOAT8_E3M4,
  PARDEV_FLOAT8_E4M3,
  PARDEV_FLOAT8_E4M3B11FNUZ,
  PARDEV_FLOAT8_E4M3FN,
  PARDEV_FLOAT8_E4M3FNUZ,
  PARDEV_FLOAT8_E5M2,
  PARDEV_FLOAT8_E5M2FNUZ,
  PARDEV_FLOAT8_E8M0FNU
};

enum {
  PARDEV_SUM,
  PARDEV_PROD,
  PARDEV_MIN,
  PARDEV_MAX,
  PARDEV_MEAN,
  PARDEV_AND,
  PARDEV_OR,
  PARDEV_XOR
};

enum {
  PARDEV_BACKEND_BEST,
  PARDEV_BACKEND_SHARED_MEMORY,
  PARDEV_BACKEND_CUDA,
  PARDEV_BACKEND_NCCL,
  PARDEV_BACKEND_MPI
};

enum { PARDEV_MAX_NDIM = 64, PARDEV_ANY_SOURCE = -1 };

// Describes dense, row-major memory. It will never grow.
typedef struct pardev_spec {
  int32_t dtype;
  int32_t ndim;
  const int64_t* shape;
} pardev_spec;

// Stores, which serve to form a group of processes.

// A store of your own. Its keys are text, and its calls may come on any thread.
typedef struct pardev_store_table {
  size_t struct_size;
  void* context;
  // These two do what pardev_store_set and pardev_store_get do.
  pardev_error* (*set)(void* context, const char* key, const void* value,
                       size_t size);
  pardev_error* (*get)(void* context, const char* key, double timeout,
                       void* value, size_t* size);
  // Optional. Called with the store's destruction, if it was made.
  void (*destroy)(void* context);
} pardev_store_table;

pardev_error* pardev_store_create(const pardev_store_table* table,
                                  pardev_store** store);
pardev_error* pardev_store_create_in_folder(const char* folder,
                                            pardev_store** store);
pardev_error* pardev_store_set(pardev_store* store, const char* key,
                               const void* value, size_t size);
// Blocks until `key` has a value, or gives DEADLINE_EXCEEDED after `timeout`,
// which may be zero. `size` holds the room, and gets the value's size, even if
// that is OUT_OF_RANGE.
pardev_error* pardev_store_get(pardev_store* store, const char* key,
                               double timeout, void* value, size_t* size);
void pardev_store_destroy(pardev_store* store);

// Groups of processes.

typedef struct pardev_processes_info {
  size_t struct_size;
  int32_t index;
  int32_t size;
  int64_t index_on_host;
} pardev_processes_info;

// Those that a launcher started together, or else this process alone.
pardev_error* pardev_processes_world(pardev_processes** processes);
// Blocks until all `size` have called it, or for `timeout`.
pardev_error* pardev_processes_from_store(pardev_store* store, int index,
                                          int size, double timeout,
                                          pardev_processes** processes);
// `handle` is MPI_Comm_c2f(communicator).
pardev_error* pardev_processes_from_mpi(int handle,
                                        pardev_processes** processes);
pardev_error* pardev_processes_get_info(const pardev_processes* processes,
                                        pardev_processes_info* info);
void pardev_processes_destroy(pardev_processes* processes);

// Communicators. One thread at a time may call one, but any may abort it or ask
// for its status. Any failure, a bad argument too, aborts the group for good.

typedef struct pardev_communicator_options {
  size_t struct_size;
  double timeout;  // Of each call. The default is 10 minutes.
  const pardev_processes* processes;  // The default is this one alone.
  int32_t backend;                    // Any but NCCL.
  int32_t deterministic;
  // The GPU of each rank, within one process. The default is host memory.
  const int* gpus;
} pardev_communicator_options;

typedef struct pardev_communicator_info {
  size_t struct_size;
  int32_t rank;
  int32_t size;
  int32_t backend;
  int32_t uses_gpu_memory;
} pardev_communicator_info;

// Makes this process's `count` ranks. Blocks until every process has called it.
pardev_error* pardev_communicators_create(
    const pardev_communicator_options* options, int count,
    pardev_communicator** communicators);
// One process fills the 128 bytes of `id`, and all ranks join with them. Of the
// options, only `timeout` and `deterministic` apply.
pardev_error* pardev_nccl_id_create(void* id);
pardev_error* pardev_communicator_create_nccl(
    const pardev_communicator_options* options, const void* id, int rank,
    int size, int gpu, pardev_communicator** communicator);
// A collective. Gives NULL for a negative `color`.
pardev_error* pardev_communicator_split(pardev_communicator* communicator,
                                        int color, int key,
                                        pardev_communicator** group);
pardev_error* pardev_communicator_get_info(
    const pardev_communicator* communicator, pardev_communicator_info* info);
// Does not block. The caller keeps `cause`, whose default is CANCELLED.
pardev_error* pardev_communicator_abort(pardev_communicator* communicator,
                                        const pardev_error* cause);
// Why the group was aborted, if it was.
pardev_error* pardev_communicator_status(
    const pardev_communicator* communicator);
// Cancels and waits for its started calls.
void pardev_communicator_destroy(pardev_communicator* communicator);

// The collectives, which block. `spec` describes this rank's input. A list of
// rows has one entry per rank; a gather's may be NULL if all are equal.
pardev_error* pardev_all_reduce(pardev_communicator* communicator,
                                const void* input, void* output,
                                const pardev_spec* spec, int reduction);
pardev_error* pardev_reduce(pardev_communicator* communicator,
                            const void* input, void* output,
                            const pardev_spec* spec, int reduction, int root);
pardev_error* pardev_reduce_scatter(pardev_communicator* communicator,
                                    const void* input, void* output,
                                    const pardev_spec* spec, int reduction);
pardev_error* pardev_broadcast(pardev_communicator* communicator,
                               const void* input, void* output,
                               const pardev_spec* spec, int root);
pardev_error* pardev_all_gather(pardev_communicator* communicator,
                                const void* input, void* output,
                                const pardev_spec* spec, const int64_t* rows);
pardev_error* pardev_all_gather_rows(pardev_communicator* communicator,
                                     const pardev_spec* spec, int64_t* rows);
pardev_error* pardev_gather(pardev_communicator* communicator,
                            const void* input, void* output,
                            const pardev_spec* spec, int root,
                            const int64_t* rows);
pardev_error* pardev_scatter(pardev_communicator* communicator,
                             const void* input, void* output,
                             const pardev_spec* spec, int root);
pardev_error* pardev_all_to_all(pardev_communicator* communicator,
                                const void* input, void* output,
                                const pardev_spec* spec);
pardev_error* pardev_all_to_all_uneven(pardev_communicator* communicator,
                                       const void* input, void* output,
                                       const pardev_spec* spec,
                                       const int64_t* send_rows,
                                       const int64_t* receive_rows);
pardev_error* pardev_all_to_all_rows(pardev_communicator* communicator,
                                     const pardev_spec* spec,
                                     const int64_t* send_rows,
                                     int64_t* receive_rows);
pardev_error* pardev_barrier(pardev_communicator* communicator);
pardev_error* pardev_send(pardev_communicator* communicator, const void* input,
                          const pardev_spec* spec, int to);
pardev_error* pardev_receive(pardev_communicator* communicator, void* output,
                             const pardev_spec* spec, int from);
pardev_error* pardev_send_receive(pardev_communicator* communicator,
                                  const void* input,
                                  const pardev_spec* input_spec, int to,
                                  void* output, const pardev_spec* output_spec,
                                  int from);

// One of the tensors of a call that takes several. It will never grow.
typedef struct pardev_operand {
  const void* input;
  void* output;
  pardev_spec spec;
  const char* name;  // Optional. The ranks compare it.
} pardev_operand;

pardev_error* pardev_all_reduce_many(pardev_communicator* communicator,
                                     const pardev_operand* operands,
                                     size_t count, int reduction);
pardev_error* pardev_broadcast_many(pardev_communicator* communicator,
                                    const pardev_operand* operands,
                                    size_t count, int root);

// Started calls. Their buffers must stay untouched until they have finished.

// Makes any blocking calls on `communicator`, on a thread of pardev's.
typedef pardev_error* (*pardev_work)(void* context,
                                     pardev_communicator* communicator);

pardev_error* pardev_start(pardev_communicator* communicator, pardev_work work,
                           void* context, pardev_request** request);
pardev_error* pardev_start_all_reduce(pardev_communicator* communicator,
                                      const void* input, void* output,
                                      const pardev_spec* spec, int reduction,
                                      pardev_request** request);
pardev_error* pardev_start_send(pardev_communicator* communicator,
                                const void* input, const pardev_spec* spec,
                                int to, int tag, pardev_request** request);
pardev_error* pardev_start_receive(pardev_communicator* communicator,
                                   void* output, const pardev_spec* spec,
                                   int from, int tag, pardev_request** request);
// Blocks, and returns the outcome. `source`, if given, gets a receive's sender.
pardev_error* pardev_request_wait(const pardev_request* request, int* source);
// Blocks for at most `duration`, which is zero to poll.
pardev_error* pardev_request_wait_for(const pardev_request* request,
                                      double duration, int* finished);
// Aborts the group, unless the call has finished. Does not block.
pardev_error* pardev_request_cancel(const pardev_request* request);
// Cancels and waits, unless the call has finished.
void pardev_request_destroy(pardev_request* request);

// Ops. pardev/hosts/eager/ops.h has those of the embedded runtime.

enum {
  PARDEV_ATTRIBUTE_INTEGER,
  PARDEV_ATTRIBUTE_BOOL,
  PARDEV_ATTRIBUTE_DTYPE,
  PARDEV_ATTRIBUTE_REAL,
  PARDEV_ATTRIBUTE_TEXT,
  PARDEV_ATTRIBUTE_LIST
};

typedef struct pardev_attribute {
  size_t struct_size;
  const char* name;
  int64_t type;
  int64_t integer;  // Also a bool or a dtype.
  double real;
  const char* text;
  const int64_t* list;
  size_t list_size;
} pardev_attribute;

typedef struct pardev_op_info {
  size_t struct_size;
  const char* name;
  size_t num_attributes;
} pardev_op_info;

pardev_error* pardev_op_create(const char* name, pardev_op** op);
// Adds or replaces one. No other call may be using the op.
pardev_error* pardev_op_set_attribute(pardev_op* op,
                                      const pardev_attribute* attribute);
// What these two point to lasts until the op is changed or destroyed.
pardev_error* pardev_op_get_info(const pardev_op* op, pardev_op_info* info);
pardev_error* pardev_op_get_attribute(const pardev_op* op, size_t index,
                                      pardev_attribute* attribute);
void pardev_op_destroy(pardev_op* op);

// Devices, which are thread-safe.

typedef struct pardev_context_options {
  size_t struct_size;
  size_t memory_limit;  // In bytes, for each device. The default is none.
  size_t cache_limit;   // The default is 256 MiB.
} pardev_context_options;

pardev_error* pardev_context_create(const pardev_context_options* options,
                                    pardev_context** context);
// Gives a device of the embedded runtime, such as "cpu:0" or "gpu:1".
pardev_error* pardev_context_find_device(pardev_context* context,
                                         const char* name,
                                         pardev_device** device);
void pardev_context_destroy(pardev_context* context);
// Starts the CUDA runtime, if there is a driver.
pardev_error* pardev_gpu_count(int* count);

// A device of your own. A `value` is whatever it keeps for a tensor, and never
// changes. A parallel device runs `execute` on one thread per replica; the
// other calls may come on any thread, several at once.
typedef struct pardev_device_table {
  size_t struct_size;
  const char* name;
  void* context;
  pardev_error* (*copy_from_host)(void* context, const pardev_spec* spec,
                                  const void* data, size_t size, void** value);
  pardev_error* (*copy_to_host)(void* context, void* value, void* data,
                                size_t size);
  // Called once for each value.
  void (*release)(void* context, void* value);
  // The inputs are on this device. `replica` is NULL unless a parallel device
  // runs the op.
  pardev_error* (*execute)(void* context, const pardev_op* op,
                           pardev_tensor* const* inputs, size_t num_inputs,
                           pardev_replica* replica, pardev_outputs* outputs);
  // Optional. Waits for the device's work, and returns any late error.
  pardev_error* (*synchronize)(void* context);
  // Optional. Called once the device, if it was made, and its tensors are gone.
  void (*destroy)(void* context);
} pardev_device_table;

typedef struct pardev_device_info {
  size_t struct_size;
  const char* name;  // Lasts as long as the handle.
  // The rest are zero unless the device is parallel.
  int32_t num_components;
  int32_t size;  // The replicas in this process.
  int32_t first_rank;
  int32_t global_size;
  int64_t backend;
} pardev_device_info;

typedef struct pardev_call_options {
  size_t struct_size;
  double timeout;  // Replaces a parallel device's. A file's default is none.
} pardev_call_options;

pardev_error* pardev_device_create(const pardev_device_table* table,
                                   pardev_device** device);
pardev_error* pardev_device_get_info(const pardev_device* device,
                                     pardev_device_info* info);
// Blocks. Here and below, `count` holds the room in `outputs`, and gets their
// number, even if that is OUT_OF_RANGE. NULL is room for none.
pardev_error* pardev_execute(pardev_device* device, const pardev_op* op,
                             pardev_tensor* const* inputs, size_t num_inputs,
                             const pardev_call_options* options,
                             pardev_tensor** outputs, size_t* count);
// Blocks until all work so far has finished.
pardev_error* pardev_device_synchronize(pardev_device* device);
// For a parallel device, cancels its pending work.
void pardev_device_destroy(pardev_device* device);

// These append a callback's result. The caller keeps `tensor`. `value` is for
// the `execute` of a device's table, which gives it up only on success.
pardev_error* pardev_outputs_add(pardev_outputs* outputs,
                                 const pardev_tensor* tensor);
pardev_error* pardev_outputs_add_value(pardev_outputs* outputs,
                                       const pardev_spec* spec, void* value);

// Tensors, which are immutable and keep their device alive.

struct DLManagedTensorVersioned;

typedef struct pardev_tensor_info {
  size_t struct_size;
  int32_t dtype;
  int32_t ndim;
  const void* data;  // In its device's memory, if that is exposed.
  void* value;       // If its device is a table's.
  // -1 where the components of a parallel tensor differ.
  int64_t shape[PARDEV_MAX_NDIM];
} pardev_tensor_info;

typedef struct pardev_dlpack_options {
  size_t struct_size;
  void* stream;     // The consumer's cudaStream_t.
  int32_t copy;     // Even if the memory could be shared.
  int32_t to_host;  // A copy in host memory, if it lives elsewhere.
} pardev_dlpack_options;

// These two block, and `size` must be that of the whole value.
pardev_error* pardev_tensor_from_host(pardev_device* device,
                                      const pardev_spec* spec, const void* data,
                                      size_t size, pardev_tensor** tensor);
pardev_error* pardev_tensor_to_host(const pardev_tensor* tensor, void* data,
                                    size_t size);
// Takes `source` over, even on failure. Shares its memory if it can. `stream`
// is the producer's cudaStream_t, or NULL.
pardev_error* pardev_tensor_from_dlpack(pardev_device* device,
                                        struct DLManagedTensorVersioned* source,
                                        void* stream, pardev_tensor** tensor);
// The caller calls the result's deleter.
pardev_error* pardev_tensor_to_dlpack(const pardev_tensor* tensor,
                                      const pardev_dlpack_options* options,
                                      struct DLManagedTensorVersioned** result);
pardev_error* pardev_tensor_get_info(const pardev_tensor* tensor,
                                     pardev_tensor_info* info);
void pardev_tensor_destroy(pardev_tensor* tensor);

// The parallel device. These calls refuse any other.

typedef struct pardev_parallel_options {
  size_t struct_size;
  double timeout;                     // The default is 10 minutes.
  const pardev_processes* processes;  // The default is this one alone.
  int32_t backend;
  int32_t deterministic;
  int32_t strict;
  int32_t native_reductions;
  int64_t max_pending;  // The default is 64.
  const char* name;
  const char* trace_file;
} pardev_parallel_options;

// Called on all replicas at once. The i-th tensors that they add to `outputs`
// are packed into the i-th result.
typedef pardev_error* (*pardev_closure)(void* context, pardev_replica* replica,
                                        pardev_outputs* outputs);

// Starts its threads. Blocks until every process has called it.
pardev_error* pardev_parallel_create(pardev_device* const* components,
                                     size_t count,
                                     const pardev_parallel_options* options,
                                     pardev_device** device);
// In these two, `count` is the number of components.
pardev_error* pardev_pack(pardev_device* device,
                          pardev_tensor* const* components, size_t count,
                          pardev_tensor** tensor);
pardev_error* pardev_unpack(pardev_device* device, const pardev_tensor* tensor,
                            pardev_tensor** components, size_t count);
// These two block until every replica has returned.
pardev_error* pardev_parallel_all_reduce(pardev_device* device,
                                         const pardev_tensor* input,
                                         int reduction,
                                         const pardev_call_options* options,
                                         pardev_tensor** output);
pardev_error* pardev_run(pardev_device* device, pardev_closure closure,
                         void* context, const pardev_call_options* options,
                         pardev_tensor** outputs, size_t* count);
// These two block only while max_pending executions are pending. `context` must
// last until the execution is joined or destroyed.
pardev_error* pardev_start_execute(pardev_device* device, const pardev_op* op,
                                   pardev_tensor* const* inputs,
                                   size_t num_inputs,
                                   const pardev_call_options* options,
                                   pardev_execution** execution);
pardev_error* pardev_start_run(pardev_device* device, pardev_closure closure,
                               void* context,
                               const pardev_call_options* options,
                               pardev_execution** execution);
// Does not block.
pardev_error* pardev_cancel_all(pardev_device* device);

// Blocks until every replica has returned. It may be called again only if
// `outputs` had too little room.
pardev_error* pardev_execution_join(pardev_execution* execution,
                                    pardev_tensor** outputs, size_t* count);
// Blocks for at most `duration`. Not during a join.
pardev_error* pardev_execution_wait_for(const pardev_execution* execution,
                                        double duration, int* finished);
// Does not block. Any thread may call it, during a join too.
pardev_error* pardev_execution_cancel(const pardev_execution* execution);
// Cancels and joins, unless it has been joined.
void pardev_execution_destroy(pardev_execution* execution);

// A replica, within the callback that gets it.

typedef struct pardev_replica_info {
  size_t struct_size;
  int32_t rank;
  int32_t size;
  int32_t local_rank;
  // The execution has failed or been cancelled. Long work should poll this.
  int32_t stop_requested;
  pardev_device* device;  // Lent.
} pardev_replica_info;

pardev_error* pardev_replica_get_info(pardev_replica* replica,
                                      pardev_replica_info* info);
// This replica's component of a parallel tensor. Any other is mirrored.
pardev_error* pardev_replica_local(pardev_replica* replica,
                                   const pardev_tensor* tensor,
                                   pardev_tensor** local);
// These two block. A parallel tensor stands for this replica's component.
pardev_error* pardev_replica_execute(pardev_replica* replica,
                                     const pardev_op* op,
                                     pardev_tensor* const* inputs,
                                     size_t num_inputs, pardev_tensor** outputs,
                                     size_t* count);
pardev_error* pardev_replica_all_reduce(pardev_replica* replica,
                                        const pardev_tensor* input,
                                        int reduction, pardev_tensor** output);
// Lends the communicator, for every other collective. Blocks until earlier
// executions have finished. Destroy its groups before the callback returns.
pardev_error* pardev_replica_communicator(pardev_replica* replica,
                                          pardev_communicator** communicator);

// Files, at a path or a URL. These calls block, and are thread-safe.

typedef struct pardev_file_info {
  size_t struct_size;
  uint64_t size;
  const char* version;  // Lasts as long as the handle.
} pardev_file_info;

typedef pardev_error* (*pardev_visitor)(void* context, const char* name);

// These add a scheme, for good: by a table, which must last as long as the
// process, or by a plugin's.
pardev_error* pardev_file_system_register(const pardev_file_system* table);
pardev_error* pardev_file_system_load(const char* library);
// Opens the present version. A read is ABORTED once that is gone.
pardev_error* pardev_file_open(const char* url,
                               const pardev_call_options* options,
                               pardev_file** file);
pardev_error* pardev_file_get_info(const pardev_file* file,
                                   pardev_file_info* info);
pardev_error* pardev_file_read(const pardev_file* file, uint64_t offset,
                               void* data, size_t size,
                               const pardev_call_options* options);
void pardev_file_destroy(pardev_file* file);
// Writes the file whole or not at all. ABORTED unless its version is
// `expected`, which is empty for no file, and NULL for any.
pardev_error* pardev_file_write(const char* url, const void* data, size_t size,
                                const char* expected,
                                const pardev_call_options* options);
pardev_error* pardev_file_delete(const char* url,
                                 const pardev_call_options* options);
// Visits the names directly in a folder, in order, until an error.
pardev_error* pardev_file_list(const char* url, pardev_visitor visit,
                               void* context,
                               const pardev_call_options* options);

#ifdef __cplusplus
}  // extern "C"
#endif

// NOLINTEND(modernize-*, readability-identifier-naming)

#endif  // PARDEV_C_PARDEV_H_
