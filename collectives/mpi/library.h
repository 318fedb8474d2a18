// MPI, loaded at run time. One build serves Open MPI and the MPICH family.

#ifndef PARDEV_COLLECTIVES_MPI_LIBRARY_H_
#define PARDEV_COLLECTIVES_MPI_LIBRARY_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace pardev::internal::mpi {

// A communicator, type, operation or request: a pointer in Open MPI and an int
// in MPICH. Either is passed in one word, and is written to a word's low end,
// so one that MPI is to fill in must start as 0.
using Handle = uintptr_t;

inline constexpr int kThreadSerialized = 2;
inline constexpr int kUndefined = -32766;

// Each function is the MPI_ function of that name.
struct Library {
  // UNAVAILABLE, with MPI's text, unless `result` is success.
  absl::Status Check(int result, absl::string_view doing) const {
    return result == 0 ? absl::OkStatus() : Error(result, doing);
  }
  absl::Status Error(int result, absl::string_view doing) const;

  // Whether `request` has completed, which frees it. Lets MPI make progress.
  absl::StatusOr<bool> Test(Handle& request) const;

  // Translate what MPI_Comm_c2f gives.
  absl::StatusOr<Handle> FromFortran(int communicator) const;
  int ToFortran(Handle communicator) const;

  std::string file;

  Handle world, self, null_communicator, errors_return;
  Handle byte, int32, int64, float32, float64;
  Handle sum, prod, min, max, band, bor, bxor;
  int any_source;
  void* ignore_status;
  const void* in_place;

  using DeleteAttribute = int(Handle, int, void*, void*);
  using CopyAttribute = int(Handle, int, void*, void*, void*, int*);

  int (*initialized)(int*);
  int (*finalized)(int*);
  int (*init_thread)(int*, char***, int, int*);
  int (*finalize)();
  int (*query_thread)(int*);
  int (*error_string)(int, char*, int*);
  Handle (*comm_f2c)(int);  // These two are null where handles are ints.
  int (*comm_c2f)(Handle);
  int (*comm_rank)(Handle, int*);
  int (*comm_size)(Handle, int*);
  int (*comm_test_inter)(Handle, int*);
  int (*comm_idup)(Handle, Handle*, Handle*);
  int (*comm_split)(Handle, int, int, Handle*);
  int (*comm_free)(Handle*);
  int (*comm_set_errhandler)(Handle, Handle);
  int (*comm_create_keyval)(CopyAttribute*, DeleteAttribute*, int*, void*);
  int (*comm_set_attr)(Handle, int, void*);
  int (*isend)(const void*, int, Handle, int, int, Handle, Handle*);
  int (*irecv)(void*, int, Handle, int, int, Handle, Handle*);
  int (*test)(Handle*, int*, void*);
  int (*cancel)(Handle*);
  int (*ibarrier)(Handle, Handle*);
  int (*ibcast)(void*, int, Handle, int, Handle, Handle*);
  int (*iallgatherv)(const void*, int, Handle, void*, const int*, const int*,
                     Handle, Handle, Handle*);
  int (*ialltoallv)(const void*, const int*, const int*, Handle, void*,
                    const int*, const int*, Handle, Handle, Handle*);
  int (*iallreduce)(const void*, void*, int, Handle, Handle, Handle, Handle*);
  int (*ireduce)(const void*, void*, int, Handle, Handle, int, Handle, Handle*);
  int (*ireduce_scatter)(const void*, void*, const int*, Handle, Handle, Handle,
                         Handle*);
};

inline int NeverCopyAttribute(Handle /*communicator*/, int /*key*/,
                              void* /*state*/, void* /*value*/, void* /*copy*/,
                              int* copied) {
  return *copied = 0;
}

// Whether the application has loaded an MPI library. Loads nothing.
bool IsLibraryLoaded();

// The application's MPI, or else the file that PARDEV_MPI_LIBRARY names, or
// else the one that suits the launcher. It is never unloaded.
absl::StatusOr<const Library*> LoadLibrary();

}  // namespace pardev::internal::mpi

#endif  // PARDEV_COLLECTIVES_MPI_LIBRARY_H_
