// A file-system plugin in plain C, for mem:// URLs: files in the memory of the
// process. To build and use it:
//
//   cc -shared -fPIC -I include examples/file_system_plugin.c -o mem.so
//   PARDEV_FILE_SYSTEM_PLUGINS=./mem.so pardev_train --checkpoint mem://a

#define _POSIX_C_SOURCE 200809L

#include <pardev/c/file_system.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// One version of a file. It never changes, and lives while it is in the list or
// open.
typedef struct File {
  struct File* next;
  atomic_int users;
  char* url;
  char version[24];
  size_t size;
  _Alignas(16) char bytes[];
} File;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;  // Guards these two.
static File* files;
static size_t writes;

// The link to the file, or the null one at the list's end.
static File** Find(const char* url) {
  File** link = &files;
  while (*link != NULL && strcmp((*link)->url, url) != 0) link = &(*link)->next;
  return link;
}

static void Close(void* handle) {
  File* file = handle;
  if (--file->users > 0) return;
  free(file->url);
  free(file);
}

static void Unlink(File** link) {
  File* file = *link;
  if (file == NULL) return;
  *link = file->next;
  Close(file);
}

static int Open(void* context, pardev_fs_call* call, const char* url,
                void** handle, uint64_t* size) {
  (void)context;
  pthread_mutex_lock(&mutex);
  File* file = *Find(url);
  if (file != NULL) ++file->users;
  pthread_mutex_unlock(&mutex);
  if (file == NULL)
    return call->fail(call, PARDEV_FS_NOT_FOUND, "no such file");
  *handle = file;
  *size = file->size;
  call->add_result(call, file->version);
  return PARDEV_FS_OK;
}

static int Read(void* handle, pardev_fs_call* call, uint64_t offset,
                const pardev_fs_buffer* buffers, size_t count) {
  const File* file = handle;
  for (size_t i = 0; i < count; offset += buffers[i++].size) {
    const int code = call->check(call);
    if (code != PARDEV_FS_OK) return call->fail(call, code, "stopped");
    memcpy(buffers[i].data, file->bytes + offset, buffers[i].size);
  }
  return PARDEV_FS_OK;
}

static int Map(void* handle, pardev_fs_call* call, const void** data) {
  (void)call;
  *data = ((const File*)handle)->bytes;
  return PARDEV_FS_OK;
}

static int List(void* context, pardev_fs_call* call, const char* url) {
  (void)context;
  const size_t length = strlen(url) - (url[strlen(url) - 1] == '/');
  int code = PARDEV_FS_NOT_FOUND;
  pthread_mutex_lock(&mutex);
  for (const File* file = files; file != NULL; file = file->next) {
    if (strncmp(file->url, url, length) != 0 || file->url[length] != '/') {
      continue;
    }
    const char* rest = file->url + length + 1;
    char* name = strndup(rest, strcspn(rest, "/") + 1);
    call->add_result(call, name);  // NULL fails the call.
    free(name);
    code = PARDEV_FS_OK;
  }
  pthread_mutex_unlock(&mutex);
  return code == PARDEV_FS_OK ? code : call->fail(call, code, "no such folder");
}

static int Remove(void* context, pardev_fs_call* call, const char* url) {
  (void)context;
  (void)call;
  pthread_mutex_lock(&mutex);
  Unlink(Find(url));
  pthread_mutex_unlock(&mutex);
  return PARDEV_FS_OK;
}

static int Write(void* context, pardev_fs_call* call, const char* url,
                 const char* expected, const pardev_fs_buffer* buffers,
                 size_t count) {
  (void)context;
  size_t size = 0;
  for (size_t i = 0; i < count; ++i) size += buffers[i].size;
  File* file = calloc(1, sizeof(File) + size);
  if (file == NULL || (file->url = strdup(url)) == NULL) {
    free(file);
    return call->fail(call, PARDEV_FS_RESOURCE_EXHAUSTED, "out of memory");
  }
  file->users = 1;
  for (size_t i = 0; i < count; file->size += buffers[i++].size) {
    memcpy(file->bytes + file->size, buffers[i].data, buffers[i].size);
  }

  pthread_mutex_lock(&mutex);
  File** old = Find(url);
  const int allowed =
      expected == NULL || strcmp(expected, *old ? (*old)->version : "") == 0;
  if (allowed) {
    Unlink(old);
    snprintf(file->version, sizeof(file->version), "%zu", ++writes);
    call->add_result(call, file->version);
    file->next = files;
    files = file;
  }
  pthread_mutex_unlock(&mutex);
  if (allowed) return PARDEV_FS_OK;
  Close(file);
  return call->fail(call, PARDEV_FS_ABORTED, "it has another version");
}

const pardev_file_system* pardev_file_system_plugin(void) {
  static const pardev_file_system table = {
      .struct_size = sizeof(pardev_file_system),
      .version = PARDEV_FILE_SYSTEM_VERSION,
      .scheme = "mem",
      .open = Open,
      .read = Read,
      .close = Close,
      .list = List,
      .remove = Remove,
      .write = Write,
      .map = Map};
  return &table;
}
