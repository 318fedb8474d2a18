// The table by which a library adds a URL scheme to pardev. It is C11, and a
// plugin links nothing of pardev's. docs/storage.md says how one is loaded, and
// examples/file_system_plugin.c is a whole one.

#ifndef PARDEV_C_FILE_SYSTEM_H_
#define PARDEV_C_FILE_SYSTEM_H_

// NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C.

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Changes only if an old table could not work. A new field goes at the end of
// its struct, and is optional.
#define PARDEV_FILE_SYSTEM_VERSION 1

// What a call returns. Any other of Abseil's status codes will do as well.
enum {
  PARDEV_FS_OK = 0,
  PARDEV_FS_CANCELLED = 1,
  PARDEV_FS_UNKNOWN = 2,
  PARDEV_FS_INVALID_ARGUMENT = 3,
  PARDEV_FS_DEADLINE_EXCEEDED = 4,
  // Only if it is known to be absent, since training then starts again.
  PARDEV_FS_NOT_FOUND = 5,
  PARDEV_FS_PERMISSION_DENIED = 7,
  PARDEV_FS_RESOURCE_EXHAUSTED = 8,
  PARDEV_FS_FAILED_PRECONDITION = 9,
  // The file is not of the version that was opened, or expected.
  PARDEV_FS_ABORTED = 10,
  PARDEV_FS_UNIMPLEMENTED = 12,
  PARDEV_FS_UNAVAILABLE = 14,
  PARDEV_FS_DATA_LOSS = 15
};

typedef struct pardev_fs_buffer {
  void* data;
  size_t size;
} pardev_fs_buffer;

// What pardev lends to one call, until it returns. Texts end with a zero byte,
// and are copied.
typedef struct pardev_fs_call pardev_fs_call;
struct pardev_fs_call {
  size_t struct_size;
  // PARDEV_FS_OK, or the code to return now, since the call has been cancelled
  // or its deadline has passed. Work that waits should ask every 50 ms or so.
  // Any thread may ask.
  int (*check)(const pardev_fs_call* call);
  // Gives the cause of a failure, without the URL. Returns `code`.
  int (*fail)(pardev_fs_call* call, int code, const char* message);
  // Gives a result: a version, or one name of a listing.
  void (*add_result)(pardev_fs_call* call, const char* text);
};

// The calls block, and several threads may make them at once, on one file too.
// `url` is whole, with its scheme. A version is any text but the empty one,
// which changes whenever the contents do.
typedef struct pardev_file_system {
  size_t struct_size;  // sizeof(pardev_file_system)
  uint32_t version;    // PARDEV_FILE_SYSTEM_VERSION
  const char* scheme;  // In lower case, without "://".
  void* context;       // The plugin's own.

  // Sets `file` and `size`, and gives the present version as its result.
  int (*open)(void* context, pardev_fs_call* call, const char* url, void** file,
              uint64_t* size);

  // Fills the buffers in turn from `offset` on, which pardev keeps within the
  // size. All bytes are of the version that was opened, or the call is ABORTED.
  int (*read)(void* file, pardev_fs_call* call, uint64_t offset,
              const pardev_fs_buffer* buffers, size_t count);

  // Called once for each `open` that succeeded.
  void (*close)(void* file);

  // Gives each name directly in the folder as a result, in any order, once or
  // more. That of a folder ends with '/'. `url` may end with one too.
  int (*list)(void* context, pardev_fs_call* call, const char* url);

  int (*remove)(void* context, pardev_fs_call* call, const char* url);

  // Makes the buffers, which it must not change, the contents of the file,
  // whole or not at all, and gives the new version as its result. ABORTED
  // unless the version at that instant is `expected`, which is empty for no
  // file, and NULL for any.
  int (*write)(void* context, pardev_fs_call* call, const char* url,
               const char* expected, const pardev_fs_buffer* buffers,
               size_t count);

  // The rest may be NULL, or lie beyond `struct_size`.

  // Sets `data` to all of the file, read-only, until it is closed.
  int (*map)(void* file, pardev_fs_call* call, const void** data);

  // Finds reasons for which `write` would fail, and changes nothing.
  int (*check_writable)(void* context, pardev_fs_call* call, const char* url);
} pardev_file_system;

// A plugin defines this. The table, and all that it points to, must last as
// long as the process.
__attribute__((visibility("default"))) const pardev_file_system*
pardev_file_system_plugin(void);

#ifdef __cplusplus
}  // extern "C"
#endif

// NOLINTEND(modernize-*, readability-identifier-naming)

#endif  // PARDEV_C_FILE_SYSTEM_H_
