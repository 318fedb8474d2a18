#include "io/plugin.h"

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string>

#include "gtest/gtest.h"
#include "pardev/c/file_system.h"
#include "pardev/io/file_system.h"
#include "tests/support/status_matchers.h"

namespace pardev::testing {
namespace {

pardev_file_system ExampleTable(const char* scheme) {
  pardev_file_system table = **internal::OpenPlugin(PARDEV_EXAMPLE_PLUGIN);
  table.scheme = scheme;
  return table;
}

TEST(PluginTest, RefusesABadTableByName) {
  const auto changed = [](auto field, auto value) {
    pardev_file_system table = ExampleTable("refused");
    table.*field = value;
    return RegisterFileSystem(table);
  };
  using Table = pardev_file_system;
  EXPECT_ERROR(changed(&Table::version, 0), kFailedPrecondition, "too old");
  EXPECT_ERROR(changed(&Table::version, 2), kFailedPrecondition, "too new");
  EXPECT_ERROR(changed(&Table::struct_size, 0), kFailedPrecondition,
               "incomplete", "struct_size");
  EXPECT_ERROR(changed(&Table::struct_size, offsetof(Table, write) + 4),
               kFailedPrecondition, "incomplete", "`write`");
  EXPECT_ERROR(changed(&Table::read, nullptr), kFailedPrecondition, "`read`");
  EXPECT_ERROR(changed(&Table::scheme, nullptr), kFailedPrecondition, "scheme");
  EXPECT_ERROR(changed(&Table::scheme, "a://"), kInvalidArgument, "a://");
  EXPECT_ERROR(changed(&Table::scheme, "s3"), kAlreadyExists, "s3://");
  EXPECT_ERROR(FileSystemFor("refused://a"), kUnimplemented, "refused://",
               "gs://", "PARDEV_FILE_SYSTEM_PLUGINS");
}

TEST(PluginTest, TakesAShorterOrALongerTable) {
  static struct {
    pardev_file_system table = ExampleTable("longer");
    void* later_field = nullptr;
  } longer;
  longer.table.struct_size = sizeof(longer);
  EXPECT_OK(RegisterFileSystem(longer.table));

  static pardev_file_system shorter = ExampleTable("shorter");
  shorter.struct_size = offsetof(pardev_file_system, map);
  ASSERT_OK(RegisterFileSystem(shorter));
  FileSystem& system = **FileSystemFor("SHORTER://a");
  ASSERT_OK(system.Write("shorter://a", {}, {}));
  EXPECT_ERROR((*system.Open("shorter://a", {}))->Map({}), kUnimplemented);
}

TEST(PluginTest, ReportsAPluginThatBreaksItsContract) {
  static pardev_file_system table = ExampleTable("broken");
  table.write = [](void*, pardev_fs_call*, const char*, const char*,
                   const pardev_fs_buffer*, size_t) { return 0; };
  table.remove = [](void*, pardev_fs_call*, const char*) { return -1; };
  ASSERT_OK(RegisterFileSystem(table));
  FileSystem& system = **FileSystemFor("broken://a");
  EXPECT_ERROR(system.Write("broken://a", {}, {}), kInternal, "version");
  EXPECT_ERROR(system.Delete("broken://a", {}), kUnknown, "no cause");
}

TEST(PluginTest, NamesALibraryThatItCannotUse) {
  EXPECT_ERROR(LoadFileSystemPlugin("/absent/plugin.so"), kFailedPrecondition,
               "/absent/plugin.so");
  EXPECT_ERROR(LoadFileSystemPlugin("libm.so.6"), kFailedPrecondition,
               "libm.so.6", "pardev_file_system_plugin");
  EXPECT_ERROR(FileSystemFor(std::string("a\0b", 3)), kInvalidArgument, "zero");
}

}  // namespace
}  // namespace pardev::testing
