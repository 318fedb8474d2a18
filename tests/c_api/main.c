#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/c_api/check.h"

void Check(int holds, const char* what, const char* file, int line) {
  if (holds) return;
  fprintf(stderr, "%s:%d: failed: %s\n", file, line, what);
  abort();
}

void CheckError(pardev_error* error, int code, const char* text,
                const char* file, int line) {
  const char* message = pardev_error_message(error);
  if (pardev_error_code(error) != code || strstr(message, text) == NULL) {
    fprintf(stderr, "%s:%d: expected %d \"%s\", got %d \"%s\"\n", file, line,
            code, text, pardev_error_code(error), message);
    abort();
  }
  pardev_error_destroy(error);
}

struct Second {
  pardev_communicator* communicator;
  void (*body)(pardev_communicator*, int);
};

static void* RunSecond(void* argument) {
  const struct Second* second = argument;
  second->body(second->communicator, 1);
  return NULL;
}

void OnBoth(pardev_communicator** ranks,
            void (*body)(pardev_communicator*, int)) {
  struct Second second = {ranks[1], body};
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, RunSecond, &second) == 0);
  body(ranks[0], 0);
  pthread_join(thread, NULL);
  pardev_communicator_destroy(ranks[0]);
  pardev_communicator_destroy(ranks[1]);
}

int main(void) {
  TestCommunicators();
  TestDevices();
  TestFiles();
  TestArguments();
  puts("passed");
  return 0;
}
