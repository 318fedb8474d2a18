// What the tests of the C ABI share. They are C, as its users are. A failed
// check ends the program.

#ifndef PARDEV_TESTS_C_API_CHECK_H_
#define PARDEV_TESTS_C_API_CHECK_H_

#include <string.h>

#include "pardev/c/pardev.h"

void Check(int holds, const char* what, const char* file, int line);
void CheckError(pardev_error* error, int code, const char* text,
                const char* file, int line);

#define CHECK(...) Check(__VA_ARGS__, #__VA_ARGS__, __FILE__, __LINE__)
#define OK(...) CheckError(__VA_ARGS__, PARDEV_OK, "", __FILE__, __LINE__)
// The call fails with that code, and a message that has `text` in it.
#define FAILS(code, text, ...) \
  CheckError(__VA_ARGS__, PARDEV_##code, text, __FILE__, __LINE__)
// The array of ints begins with these.
#define HOLDS(array, ...) \
  CHECK(memcmp(array, (int[]){__VA_ARGS__}, sizeof((int[]){__VA_ARGS__})) == 0)

// A pointer to the spec of `size` ints, and to a struct with its size set.
#define INTS(size) (&(pardev_spec){PARDEV_INT32, 1, (int64_t[]){size}})
#define SIZED(type, ...) (&(type){.struct_size = sizeof(type), __VA_ARGS__})

// Calls `body` for two ranks, each on a thread, and destroys them.
void OnBoth(pardev_communicator** ranks,
            void (*body)(pardev_communicator*, int rank));

void TestArguments(void);
void TestCommunicators(void);
void TestDevices(void);
void TestFiles(void);

#endif  // PARDEV_TESTS_C_API_CHECK_H_
