#include <math.h>
#include <stdio.h>

#include "tests/c_api/check.h"

static void Collectives(pardev_communicator* self, int rank) {
  pardev_communicator_info info = {sizeof(info)};
  OK(pardev_communicator_get_info(self, &info));
  CHECK(info.rank == rank && info.size == 2 && !info.uses_gpu_memory);
  CHECK(info.backend == PARDEV_BACKEND_SHARED_MEMORY);

  const int in[] = {1 + (10 * rank), 2 + (10 * rank)};  // 1 2, and 11 12.
  int out[4] = {0};
  OK(pardev_all_reduce(self, in, out, INTS(2), PARDEV_SUM));
  HOLDS(out, 12, 14);
  OK(pardev_reduce(self, in, out, INTS(2), PARDEV_PROD, 1));
  HOLDS(out, rank ? 11 : 12, rank ? 24 : 14);
  OK(pardev_reduce_scatter(self, in, out, INTS(2), PARDEV_MEAN));
  HOLDS(out, 6 + rank);
  OK(pardev_broadcast(self, in, out, INTS(2), 1));
  HOLDS(out, 11, 12);
  OK(pardev_all_gather(self, in, out, INTS(2), NULL));
  HOLDS(out, 1, 2, 11, 12);
  OK(pardev_scatter(self, in, out, INTS(2), 1));
  HOLDS(out, 11 + rank);
  OK(pardev_all_to_all(self, in, out, INTS(2)));
  HOLDS(out, 1 + rank, 11 + rank);

  int64_t rows[2];
  OK(pardev_all_gather_rows(self, INTS(1 + rank), rows));
  CHECK(rows[0] == 1 && rows[1] == 2);
  OK(pardev_gather(self, in, out, INTS(1 + rank), 1, rows));
  if (rank == 1) HOLDS(out, 1, 11, 12);
  OK(pardev_all_gather(self, in, out, INTS(1 + rank), rows));
  HOLDS(out, 1, 11, 12);

  const int64_t send_rows[] = {2 - rank, rank};
  OK(pardev_all_to_all_rows(self, INTS(2), send_rows, rows));
  CHECK(rows[0] == (rank ? 0 : 2) && rows[1] == 1);
  OK(pardev_all_to_all_uneven(self, in, out, INTS(2), send_rows, rows));
  rank == 0 ? HOLDS(out, 1, 2, 11) : HOLDS(out, 12);

  const pardev_operand operands[] = {{in, out, *INTS(2), "weights"},
                                     {in + 1, out + 2, *INTS(1), NULL}};
  OK(pardev_all_reduce_many(self, operands, 2, PARDEV_MAX));
  HOLDS(out, 11, 12, 12);
  OK(pardev_broadcast_many(self, operands, 2, 1));
  HOLDS(out, 11, 12, 12);
  OK(pardev_broadcast_many(self, operands, 2, 0));
  HOLDS(out, 1, 2, 2);

  OK(rank ? pardev_send(self, in, INTS(2), 0)
          : pardev_receive(self, out, INTS(2), 1));
  if (rank == 0) HOLDS(out, 11, 12);
  OK(pardev_send_receive(self, in, INTS(1 + rank), 1 - rank, out,
                         INTS(2 - rank), 1 - rank));
  HOLDS(out, rank ? 1 : 11);
  OK(pardev_barrier(self));
  OK(pardev_communicator_status(self));
}

static void Groups(pardev_communicator* self, int rank) {
  pardev_communicator* group = self;
  OK(pardev_communicator_split(self, rank - 1, 0, &group));
  CHECK((group == NULL) == (rank == 0));
  pardev_communicator_destroy(group);

  OK(pardev_communicator_split(self, 0, -rank, &group));
  int out[2];
  OK(pardev_all_gather(group, &rank, out, INTS(1), NULL));
  HOLDS(out, 1, 0);
  OK(pardev_barrier(self));
  pardev_communicator_destroy(group);
}

static pardev_error* BroadcastLater(void* value, pardev_communicator* self) {
  pardev_communicator_destroy(self);  // It is only lent, so this does nothing.
  return pardev_broadcast(self, value, value, INTS(1), 1);
}

static void StartedCalls(pardev_communicator* self, int rank) {
  int sum = rank + 1, shared = rank + 5, sent = rank + 7, received = 0;
  pardev_request* requests[4];
  OK(pardev_start_all_reduce(self, &sum, &sum, INTS(1), PARDEV_SUM, requests));
  OK(pardev_start(self, BroadcastLater, &shared, requests + 1));
  OK(pardev_start_send(self, &sent, INTS(1), 1 - rank, 3, requests + 2));
  OK(pardev_start_receive(self, &received, INTS(1), PARDEV_ANY_SOURCE, 3,
                          requests + 3));
  int source = -1;
  for (int i = 0; i < 4; ++i) {
    int finished = 0;
    OK(pardev_request_wait_for(requests[i], INFINITY, &finished));
    CHECK(finished);
    OK(pardev_request_wait(requests[i], &source));
    pardev_request_destroy(requests[i]);
  }
  CHECK(sum == 3 && shared == 6 && received == 8 - rank && source == 1 - rank);
}

static void Cancellation(pardev_communicator* self, int rank) {
  if (rank == 1) return;
  int value = 0, finished = 1;
  pardev_request* request;
  OK(pardev_start_all_reduce(self, &value, &value, INTS(1), 0, &request));
  OK(pardev_request_wait_for(request, 0, &finished));
  CHECK(!finished);
  OK(pardev_request_cancel(request));
  FAILS(CANCELLED, "", pardev_request_wait(request, NULL));
  FAILS(CANCELLED, "", pardev_communicator_status(self));
  pardev_request_destroy(request);
}

static void Abort(pardev_communicator* self, int rank) {
  if (rank == 1) {
    pardev_error* cause = pardev_error_create(PARDEV_DATA_LOSS, "a bad batch");
    OK(pardev_communicator_abort(self, cause));
    pardev_error_destroy(cause);
  }
  FAILS(DATA_LOSS, "a bad batch", pardev_barrier(self));
}

static void ABadArgumentReachesThePeer(pardev_communicator* self, int rank) {
  int value = 0;
  FAILS(INVALID_ARGUMENT, "`reduction` is 256",
        pardev_all_reduce(self, &value, &value, INTS(1), 256 * rank));
}

static void Timeout(pardev_communicator* self, int rank) {
  if (rank == 0) FAILS(DEADLINE_EXCEEDED, "rank 1", pardev_barrier(self));
}

static void Run(void (*body)(pardev_communicator*, int), double timeout) {
  pardev_communicator* ranks[2];
  OK(pardev_communicators_create(
      SIZED(pardev_communicator_options, .timeout = timeout), 2, ranks));
  OnBoth(ranks, body);
}

static void DestructionInAnyOrder(void) {
  pardev_communicator *ranks[2], *whole, *group;
  pardev_request* request;
  int value = 0;
  OK(pardev_communicators_create(NULL, 2, ranks));
  OK(pardev_start_receive(ranks[0], &value, INTS(1), 1, 0, &request));
  pardev_communicator_destroy(ranks[0]);
  pardev_communicator_destroy(ranks[1]);
  OK(pardev_request_cancel(request));
  FAILS(CANCELLED, "", pardev_request_wait(request, NULL));
  pardev_request_destroy(request);

  OK(pardev_communicators_create(NULL, 1, &whole));
  OK(pardev_communicator_split(whole, 0, 0, &group));
  pardev_communicator_destroy(whole);
  OK(pardev_barrier(group));
  pardev_communicator_destroy(group);
}

// A store of one key.
static struct {
  char key[16], value[3000];
  size_t size;
  int destroyed;
} stored;

static pardev_error* Set(void* context, const char* key, const void* value,
                         size_t size) {
  CHECK(context == &stored);
  snprintf(stored.key, sizeof(stored.key), "%s", key);
  memcpy(stored.value, value, stored.size = size);
  return NULL;
}

static pardev_error* Get(void* context, const char* key, double timeout,
                         void* value, size_t* size) {
  CHECK(context == &stored && timeout == 0.5);
  if (strcmp(key, stored.key) != 0) {
    return pardev_error_create(PARDEV_DEADLINE_EXCEEDED, "no such key");
  }
  const size_t room = *size;
  *size = stored.size;
  if (room < stored.size) return pardev_error_create(PARDEV_OUT_OF_RANGE, NULL);
  memcpy(value, stored.value, stored.size);
  return NULL;
}

static void Destroy(void* context) { stored.destroyed += context == &stored; }

static void TableStore(void) {
  pardev_store* store;
  OK(pardev_store_create(SIZED(pardev_store_table, &stored, Set, Get, Destroy),
                         &store));
  char value[3000] = {[2999] = 7}, found[3000];
  size_t size = 10;
  OK(pardev_store_set(store, "key", value, sizeof(value)));
  FAILS(DEADLINE_EXCEEDED, "no such key",
        pardev_store_get(store, "other", 0.5, found, &size));
  FAILS(OUT_OF_RANGE, "3000",
        pardev_store_get(store, "key", 0.5, found, &size));
  OK(pardev_store_get(store, "key", 0.5, found, &size));
  CHECK(size == sizeof(value) && memcmp(found, value, size) == 0);
  pardev_store_destroy(store);
  CHECK(stored.destroyed == 1);
}

void TestCommunicators(void) {
  Run(Collectives, 60);
  Run(Groups, 60);
  Run(StartedCalls, INFINITY);
  Run(Cancellation, 60);
  Run(Abort, 60);
  Run(ABadArgumentReachesThePeer, 60);
  Run(Timeout, 0.05);
  DestructionInAnyOrder();
  TableStore();
}
