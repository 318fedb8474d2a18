#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "tests/c_api/check.h"

static pardev_tensor* Make(pardev_device* device, int value) {
  pardev_tensor* tensor;
  OK(pardev_tensor_from_host(device, INTS(1), &value, sizeof(value), &tensor));
  return tensor;
}

// Reads and destroys.
static int Take(pardev_tensor* tensor) {
  int value;
  OK(pardev_tensor_to_host(tensor, &value, sizeof(value)));
  pardev_tensor_destroy(tensor);
  return value;
}

static int TakeBoth(pardev_device* device, pardev_tensor* tensor, int a,
                    int b) {
  pardev_tensor* parts[2];
  OK(pardev_unpack(device, tensor, parts, 2));
  pardev_tensor_destroy(tensor);
  const int values[] = {Take(parts[0]), Take(parts[1])};
  return values[0] == a && values[1] == b;
}

// A device whose tensors are one int, with the ops Square and Total.
static atomic_int live_values, live_devices;

static int* NewValue(int number) {
  int* value = malloc(sizeof(int));
  *value = number;
  ++live_values;
  return value;
}

static pardev_error* FromHost(void* context, const pardev_spec* spec,
                              const void* data, size_t size, void** value) {
  CHECK(context == &live_devices);
  if (spec->dtype != PARDEV_INT32 || size != sizeof(int)) {
    return pardev_error_create(PARDEV_UNIMPLEMENTED, "only one int");
  }
  *value = NewValue(*(const int*)data);
  return NULL;
}

static pardev_error* ToHost(void* context, void* value, void* data,
                            size_t size) {
  CHECK(context == &live_devices && size == sizeof(int));
  memcpy(data, value, size);
  return NULL;
}

static void Release(void* context, void* value) {
  CHECK(context == &live_devices);
  --live_values;
  free(value);
}

static pardev_error* Execute(void* context, const pardev_op* op,
                             pardev_tensor* const* inputs, size_t num_inputs,
                             pardev_replica* replica, pardev_outputs* outputs) {
  CHECK(context == &live_devices && num_inputs == 1);
  pardev_op_info info = {sizeof(info)};
  pardev_tensor_info input = {sizeof(input)};
  OK(pardev_op_get_info(op, &info));
  OK(pardev_tensor_get_info(inputs[0], &input));
  int number = *(int*)input.value;
  if (strcmp(info.name, "Square") == 0) {
    number *= number;
  } else if (strcmp(info.name, "Total") == 0) {
    pardev_communicator* group;
    OK(pardev_replica_communicator(replica, &group));
    OK(pardev_all_reduce(group, &number, &number, INTS(1), PARDEV_SUM));
  } else {
    OK(pardev_outputs_add_value(outputs, INTS(1), NewValue(0)));  // No leak.
    return pardev_error_create(PARDEV_NOT_FOUND, "an unknown op");
  }
  return pardev_outputs_add_value(outputs, INTS(1), NewValue(number));
}

static pardev_error* Synchronize(void* context) {
  CHECK(context == &live_devices);
  return pardev_error_create(PARDEV_DATA_LOSS, "a late error");
}

static void Destroy(void* context) { --*(atomic_int*)context; }

static pardev_device* NewTableDevice(const char* name) {
  pardev_device* device;
  OK(pardev_device_create(
      SIZED(pardev_device_table, name, &live_devices, FromHost, ToHost, Release,
            Execute, Synchronize, Destroy),
      &device));
  ++live_devices;
  return device;
}

static pardev_op* NewOp(const char* name) {
  pardev_op* op;
  OK(pardev_op_create(name, &op));
  return op;
}

// Returns the sum of the squares, and the replica's own part.
static pardev_error* SumSquares(void* input, pardev_replica* replica,
                                pardev_outputs* outputs) {
  pardev_op* square = NewOp("Square");
  pardev_tensor *local, *squared, *sum;
  size_t count = 1;
  OK(pardev_replica_local(replica, input, &local));
  OK(pardev_replica_execute(replica, square, &local, 1, &squared, &count));
  OK(pardev_replica_all_reduce(replica, squared, PARDEV_SUM, &sum));
  OK(pardev_outputs_add(outputs, sum));
  OK(pardev_outputs_add(outputs, local));
  FAILS(FAILED_PRECONDITION, "pardev_outputs_add",
        pardev_outputs_add_value(outputs, INTS(1), NULL));
  pardev_tensor_destroy(local);
  pardev_tensor_destroy(squared);
  pardev_tensor_destroy(sum);
  pardev_op_destroy(square);
  return NULL;
}

static pardev_error* Ranks(void* unused, pardev_replica* replica,
                           pardev_outputs* outputs) {
  pardev_replica_info info = {sizeof(info)};
  OK(pardev_replica_get_info(replica, &info));
  CHECK(unused == NULL && info.size == 2 && info.local_rank == info.rank);
  pardev_device_destroy(info.device);  // It is only lent.
  pardev_tensor* rank = Make(info.device, info.rank);
  OK(pardev_outputs_add(outputs, rank));
  pardev_tensor_destroy(rank);
  return NULL;
}

// Spins until it is stopped. With a message, rank 1 fails with that instead.
static pardev_error* Spin(void* message, pardev_replica* replica,
                          pardev_outputs* outputs) {
  CHECK(outputs != NULL);
  pardev_replica_info info = {sizeof(info)};
  while (!info.stop_requested) {
    OK(pardev_replica_get_info(replica, &info));
    if (message != NULL && info.rank == 1) {
      return pardev_error_create(PARDEV_OUT_OF_RANGE, message);
    }
    sched_yield();
  }
  return NULL;
}

// Ignores its error, and goes on to a call that must not pair with its peer's.
static pardev_error* SkipOne(void* input, pardev_replica* replica,
                             pardev_outputs* outputs) {
  pardev_replica_info info = {sizeof(info)};
  OK(pardev_replica_get_info(replica, &info));
  pardev_tensor* sum;
  if (info.rank == 1) {
    FAILS(INVALID_ARGUMENT, "",
          pardev_replica_all_reduce(replica, input, -1, &sum));
  }
  pardev_error* error = pardev_replica_all_reduce(replica, input, 0, &sum);
  CHECK(error != NULL && outputs != NULL);
  return error;
}

// Takes the components over.
static void Parallel(pardev_device* a, pardev_device* b, int tables) {
  pardev_device* device;
  OK(pardev_parallel_create((pardev_device*[]){a, b}, 2,
                            SIZED(pardev_parallel_options, 60, .name = "pair"),
                            &device));
  pardev_device_info info = {sizeof(info)};
  OK(pardev_device_get_info(device, &info));
  CHECK(strcmp(info.name, "pair") == 0 && info.num_components == 2);
  CHECK(info.size == 2 && info.first_rank == 0 && info.global_size == 2);
  CHECK(info.backend == PARDEV_BACKEND_SHARED_MEMORY);

  pardev_tensor *parts[] = {Make(a, 3), Make(a, 4)}, *x, *out[2];
  OK(pardev_pack(device, parts, 2, &x));
  FAILS(INVALID_ARGUMENT, "not a parallel device",
        pardev_pack(a, parts, 2, out));
  FAILS(INVALID_ARGUMENT, "`count` is 1", pardev_unpack(device, x, out, 1));
  pardev_device_destroy(a);
  pardev_device_destroy(b);
  CHECK(Take(parts[0]) == 3 && Take(parts[1]) == 4);

  pardev_op* square = NewOp("Square");
  size_t count = 2;
  OK(pardev_execute(device, square, &x, 1, NULL, out, &count));
  CHECK(count == 1 && TakeBoth(device, out[0], 9, 16));
  OK(pardev_parallel_all_reduce(device, x, PARDEV_PROD, NULL, out));
  CHECK(TakeBoth(device, out[0], 12, 12));

  pardev_execution* execution;
  OK(pardev_start_execute(device, square, &x, 1, NULL, &execution));
  pardev_op_destroy(square);
  count = 0;
  FAILS(OUT_OF_RANGE, "room", pardev_execution_join(execution, NULL, &count));
  OK(pardev_execution_join(execution, out, &count));
  CHECK(count == 1 && TakeBoth(device, out[0], 9, 16));
  FAILS(FAILED_PRECONDITION, "joined",
        pardev_execution_join(execution, out, &count));
  pardev_execution_destroy(execution);

  count = 2;
  OK(pardev_run(device, SumSquares, x, NULL, out, &count));
  CHECK(TakeBoth(device, out[0], 25, 25) && TakeBoth(device, out[1], 3, 4));

  FAILS(OUT_OF_RANGE, "too far",
        pardev_run(device, Spin, "too far", NULL, NULL, NULL));
  FAILS(INVALID_ARGUMENT, "`reduction`",
        pardev_run(device, SkipOne, x, NULL, NULL, NULL));
  FAILS(DEADLINE_EXCEEDED, "",
        pardev_run(device, Spin, NULL, SIZED(pardev_call_options, 0.02), NULL,
                   NULL));
  for (int way = 0; way < 3; ++way) {
    int finished = 1;
    OK(pardev_start_run(device, Spin, NULL, NULL, &execution));
    OK(pardev_execution_wait_for(execution, 0.001, &finished));
    CHECK(!finished);
    if (way < 2) {
      OK(way ? pardev_cancel_all(device) : pardev_execution_cancel(execution));
      FAILS(CANCELLED, "", pardev_execution_join(execution, NULL, NULL));
    }
    pardev_execution_destroy(execution);
  }
  OK(pardev_run(device, Ranks, NULL, NULL, out, &count));
  CHECK(TakeBoth(device, out[0], 0, 1));

  pardev_op *total = NewOp("Total"), *unknown = NewOp("Unknown");
  FAILS(NOT_FOUND, "",
        pardev_execute(device, unknown, &x, 1, NULL, out, &count));
  if (tables == 2) {
    OK(pardev_execute(device, total, &x, 1, NULL, out, &count));
    CHECK(TakeBoth(device, out[0], 7, 7));
    FAILS(DATA_LOSS, "a late error", pardev_device_synchronize(device));
  }
  pardev_op_destroy(total);
  pardev_op_destroy(unknown);

  pardev_device_destroy(device);
  CHECK(live_devices == tables);  // The tensor keeps them.
  pardev_tensor_destroy(x);
  CHECK(live_devices == 0 && live_values == 0);
}

static void Attributes(pardev_device* cpu) {
  const int64_t list[] = {4, 5};
  const pardev_attribute given[] = {
      *SIZED(pardev_attribute, "a", PARDEV_ATTRIBUTE_INTEGER, -3),
      *SIZED(pardev_attribute, "b", PARDEV_ATTRIBUTE_BOOL, 1),
      *SIZED(pardev_attribute, "c", PARDEV_ATTRIBUTE_DTYPE, PARDEV_INT8),
      *SIZED(pardev_attribute, "d", PARDEV_ATTRIBUTE_REAL, .real = 0.5),
      *SIZED(pardev_attribute, "e", PARDEV_ATTRIBUTE_TEXT, .text = "Add"),
      *SIZED(pardev_attribute, "f", PARDEV_ATTRIBUTE_LIST, .list = list, 2)};
  pardev_op* op = NewOp("Any");
  pardev_attribute got = {sizeof(got)};
  for (size_t i = 0; i < 6; ++i) {
    FAILS(OUT_OF_RANGE, "index", pardev_op_get_attribute(op, i, &got));
    OK(pardev_op_set_attribute(op, &given[i]));
    OK(pardev_op_get_attribute(op, i, &got));
    CHECK(strcmp(got.name, given[i].name) == 0 && got.type == given[i].type);
    CHECK(got.integer == given[i].integer && got.real == given[i].real);
    if (i == 4) CHECK(strcmp(got.text, "Add") == 0);
  }
  CHECK(got.list_size == 2 && got.list[1] == 5);
  pardev_op_destroy(op);

  op = NewOp("Cast");
  OK(pardev_op_set_attribute(
      op, SIZED(pardev_attribute, "dtype", PARDEV_ATTRIBUTE_DTYPE,
                PARDEV_FLOAT64)));
  pardev_tensor *input = Make(cpu, 7), *output;
  size_t count = 1;
  OK(pardev_execute(cpu, op, &input, 1, NULL, &output, &count));
  pardev_tensor_info info = {sizeof(info)};
  OK(pardev_tensor_get_info(output, &info));
  CHECK(info.dtype == PARDEV_FLOAT64 && info.ndim == 1 && info.shape[0] == 1);
  CHECK(*(const double*)info.data == 7 && info.value == NULL);
  FAILS(INVALID_ARGUMENT, "null",
        pardev_execute(cpu, op, (pardev_tensor*[]){NULL}, 1, NULL, &output,
                       &count));
  pardev_tensor_destroy(input);
  pardev_tensor_destroy(output);
  pardev_op_destroy(op);
}

static void TableRefusals(void) {
  pardev_device* device = NewTableDevice("own");
  pardev_tensor* tensor;
  int values[2] = {0};
  FAILS(INVALID_ARGUMENT, "has 4 bytes",
        pardev_tensor_from_host(device, INTS(1), values, 8, &tensor));
  FAILS(UNIMPLEMENTED, "only one int",
        pardev_tensor_from_host(device, INTS(2), values, 8, &tensor));
  tensor = Make(device, 1);
  FAILS(INVALID_ARGUMENT, "has 4 bytes",
        pardev_tensor_to_host(tensor, values, 8));
  pardev_tensor_destroy(tensor);
  pardev_device_destroy(device);
}

void TestDevices(void) {
  pardev_context* context;
  pardev_device *cpus[3], *missing;
  OK(pardev_context_create(NULL, &context));
  for (int i = 0; i < 3; ++i) {
    OK(pardev_context_find_device(context, i ? "cpu:1" : "cpu:0", &cpus[i]));
  }
  FAILS(NOT_FOUND, "", pardev_context_find_device(context, "tpu:0", &missing));
  pardev_context_destroy(context);

  Attributes(cpus[0]);
  TableRefusals();
  Parallel(cpus[0], cpus[1], 0);
  Parallel(cpus[2], NewTableDevice("own"), 1);
  Parallel(NewTableDevice("first"), NewTableDevice("second"), 2);
}
