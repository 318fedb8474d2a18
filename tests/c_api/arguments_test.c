// Programs of other releases, and bad arguments.

#define _DEFAULT_SOURCE  // NOLINT: for MAP_ANONYMOUS.

#include <math.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/c_api/check.h"

// Copies what an older program's struct would have: the first `size` bytes. To
// touch the byte after them is a crash.
static void* Shorter(const void* whole, size_t size) {
  static char* end;
  if (end == NULL) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    end = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE,
               MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(end != MAP_FAILED);
    end += page;
    CHECK(mprotect(end, page, PROT_NONE) == 0);
  }
  memcpy(end - size, whole, size);
  return memcpy(end - size, &size, sizeof(size));
}

static void OlderPrograms(pardev_device* cpu) {
  const pardev_parallel_options options = {.timeout = 60, .name = "named"};
  for (size_t size = sizeof(size); size <= sizeof(options); size += 8) {
    pardev_device* device;
    OK(pardev_parallel_create(&cpu, 1, Shorter(&options, size), &device));
    const pardev_device_info* info = Shorter(&(pardev_device_info){0}, 16);
    OK(pardev_device_get_info(device, (pardev_device_info*)info));
    const int named = size > offsetof(pardev_parallel_options, name);
    CHECK(info->struct_size == 16);
    CHECK(strcmp(info->name, named ? "named" : "parallel(CPU:0)") == 0);
    pardev_device_destroy(device);
  }
  pardev_device* device;
  FAILS(INVALID_ARGUMENT, "`copy_from_host` is null",
        pardev_device_create(Shorter(SIZED(pardev_device_table, "old"), 24),
                             &device));
}

static void NewerPrograms(pardev_device* cpu) {
  struct {
    pardev_context_options known;
    int64_t added;
  } options = {{sizeof(options)}, 0};
  pardev_context* context;
  OK(pardev_context_create(&options.known, &context));
  pardev_context_destroy(context);
  options.added = 1;
  FAILS(UNIMPLEMENTED, "lacks",
        pardev_context_create(&options.known, &context));

  struct {
    pardev_device_info known;
    int64_t added;
  } info = {{sizeof(info)}, 1};
  OK(pardev_device_get_info(cpu, &info.known));
  CHECK(strcmp(info.known.name, "CPU:0") == 0 && info.added == 0);
}

static void BadSizes(pardev_device* cpu) {
  const size_t sizes[] = {0, 4, 13, 1 << 20, SIZE_MAX};
  pardev_context* context;
  for (int i = 0; i < 5; ++i) {
    FAILS(INVALID_ARGUMENT, "struct_size",
          pardev_context_create(&(pardev_context_options){sizes[i]}, &context));
    FAILS(INVALID_ARGUMENT, "struct_size",
          pardev_device_get_info(cpu, &(pardev_device_info){sizes[i]}));
  }

  const pardev_spec specs[] = {{-1, 0, NULL},
                               {256, 0, NULL},
                               {PARDEV_RESOURCE, 0, NULL},
                               {PARDEV_INT8, -1, NULL},
                               {PARDEV_INT8, 65, (int64_t[]){1}},
                               {PARDEV_INT8, 1, NULL},
                               {PARDEV_INT8, 1, (int64_t[]){-1}},
                               {PARDEV_INT8, 1, (int64_t[]){2}}};
  pardev_tensor* tensor;
  for (int i = 0; i < 8; ++i) {
    FAILS(INVALID_ARGUMENT, "",
          pardev_tensor_from_host(cpu, &specs[i], "", 1, &tensor));
  }

  pardev_communicator* rank;
  pardev_device* device;
  FAILS(INVALID_ARGUMENT, "count",
        pardev_communicators_create(NULL, -1, &rank));
  FAILS(INVALID_ARGUMENT, "count",
        pardev_parallel_create(&cpu, SIZE_MAX, NULL, &device));
  FAILS(INVALID_ARGUMENT, "timeout",
        pardev_communicators_create(SIZED(pardev_communicator_options, NAN), 1,
                                    &rank));
  FAILS(INVALID_ARGUMENT, "`gpus`",
        pardev_communicators_create(
            SIZED(pardev_communicator_options, .backend = PARDEV_BACKEND_MPI,
                  .gpus = (int[]){0}),
            1, &rank));

  // The C++ library throws std::length_error.
  OK(pardev_communicators_create(NULL, 1, &rank));
  FAILS(UNKNOWN, "reserve",
        pardev_all_reduce_many(rank, &(pardev_operand){0},
                               PTRDIFF_MAX / sizeof(pardev_operand), 0));
  pardev_communicator_destroy(rank);
}

static void Errors(void) {
  const int codes[] = {PARDEV_OK, -1, 17};
  for (int i = 0; i < 3; ++i) {
    FAILS(UNKNOWN, "text", pardev_error_create(codes[i], "text"));
  }
  CHECK(pardev_abi_minor() == PARDEV_ABI_MINOR);
}

void TestArguments(void) {
  pardev_context* context;
  pardev_device* cpu;
  OK(pardev_context_create(SIZED(pardev_context_options, 1000), &context));
  OK(pardev_context_find_device(context, "cpu:0", &cpu));
  static const int kLarge[1000];
  pardev_tensor* tensor;
  FAILS(RESOURCE_EXHAUSTED, "",
        pardev_tensor_from_host(cpu, INTS(1000), kLarge, sizeof(kLarge),
                                &tensor));
  OlderPrograms(cpu);
  NewerPrograms(cpu);
  BadSizes(cpu);
  Errors();
  pardev_device_destroy(cpu);
  pardev_context_destroy(context);
}
