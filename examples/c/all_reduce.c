// Sums an array over two threads. Under a launcher, such as `pardev_run -n 2`,
// sums it over the two threads of every process.
//
//   cc all_reduce.c $(pkg-config --cflags --libs pardev)

#include <pardev/c/pardev.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

static void Check(pardev_error* error) {
  if (error == NULL) return;
  fprintf(stderr, "all_reduce: %s\n", pardev_error_message(error));
  pardev_error_destroy(error);
  exit(1);
}

static void* RunRank(void* communicator) {
  pardev_communicator_info info = {.struct_size = sizeof(info)};
  Check(pardev_communicator_get_info(communicator, &info));

  float values[] = {(float)info.rank + 1, 10};
  const int64_t shape[] = {2};
  const pardev_spec spec = {PARDEV_FLOAT32, 1, shape};
  Check(pardev_all_reduce(communicator, values, values, &spec, PARDEV_SUM));
  printf("rank %d of %d: %g %g\n", info.rank, info.size, values[0], values[1]);
  return NULL;
}

int main(void) {
  pardev_processes* world = NULL;
  Check(pardev_processes_world(&world));
  const pardev_communicator_options options = {
      .struct_size = sizeof(options), .timeout = 60, .processes = world};
  pardev_communicator* ranks[2];
  Check(pardev_communicators_create(&options, 2, ranks));

  pthread_t other;
  if (pthread_create(&other, NULL, RunRank, ranks[1]) != 0) {
    Check(pardev_error_create(PARDEV_UNAVAILABLE, "cannot start a thread"));
  }
  RunRank(ranks[0]);
  pthread_join(other, NULL);

  pardev_communicator_destroy(ranks[0]);
  pardev_communicator_destroy(ranks[1]);
  pardev_processes_destroy(world);
  return 0;
}
