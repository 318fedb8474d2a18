#include <stdio.h>

#include "tests/c_api/check.h"

static pardev_error* Append(void* names, const char* name) {
  const size_t size = strlen(names);
  snprintf((char*)names + size, 32 - size, "%s,", name);
  return NULL;
}

static pardev_error* Stop(void* message, const char* name) {
  CHECK(name != NULL);
  return pardev_error_create(PARDEV_CANCELLED, message);
}

void TestFiles(void) {
  // That of examples/file_system_plugin.c, as an older program would have it.
  static pardev_file_system table;
  table = *pardev_file_system_plugin();
  table.struct_size = 0;
  FAILS(FAILED_PRECONDITION, "struct_size",
        pardev_file_system_register(&table));
  table.struct_size = offsetof(pardev_file_system, map);
  FAILS(UNIMPLEMENTED, "mem://", pardev_file_delete("mem://a/b", NULL));
  OK(pardev_file_system_register(&table));
  FAILS(FAILED_PRECONDITION, "absent.so",
        pardev_file_system_load("./absent.so"));

  pardev_file* file;
  FAILS(NOT_FOUND, "", pardev_file_open("mem://a/b", NULL, &file));
  OK(pardev_file_write("mem://a/b", "hello", 5, "", NULL));
  OK(pardev_file_write("mem://a/a", NULL, 0, NULL, NULL));
  FAILS(ABORTED, "", pardev_file_write("mem://a/b", "again", 5, "", NULL));

  OK(pardev_file_open("mem://a/b", SIZED(pardev_call_options, 60), &file));
  pardev_file_info info = {sizeof(info)};
  OK(pardev_file_get_info(file, &info));
  char text[32] = "";
  OK(pardev_file_read(file, 1, text, 4, NULL));
  CHECK(info.size == 5 && strcmp(text, "ello") == 0);
  FAILS(OUT_OF_RANGE, "of 5", pardev_file_read(file, 2, text, 4, NULL));
  FAILS(OUT_OF_RANGE, "of 5",
        pardev_file_read(file, UINT64_MAX, text, 4, NULL));
  OK(pardev_file_write("mem://a/b", "again", 5, info.version, NULL));
  FAILS(ABORTED, "",
        pardev_file_write("mem://a/b", "late", 4, info.version, NULL));
  pardev_file_destroy(file);

  text[0] = '\0';
  OK(pardev_file_list("mem://a", Append, text, NULL));
  FAILS(CANCELLED, "enough", pardev_file_list("mem://a", Stop, "enough", NULL));
  OK(pardev_file_delete("mem://a/a", NULL));
  OK(pardev_file_list("mem://a", Append, text, NULL));
  CHECK(strcmp(text, "a,b,b,") == 0);
}
