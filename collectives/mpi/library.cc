#include "collectives/mpi/library.h"

#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "collectives/distributed/launch_environment.h"
#include "device_thread/shared_library.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::mpi {
namespace {

static_assert(std::endian::native == std::endian::little,
              "MPICH's handles must be the low half of a Handle");

constexpr char kVariable[] = "PARDEV_MPI_LIBRARY";
// The longest text that either family writes.
constexpr int kMaxText = 8192;

std::vector<const char*> UsualFiles() {
  std::vector<const char*> files = {"libmpi.so.12", "libmpich.so.12"};
  files.insert(distributed::LaunchedByHydra() ? files.end() : files.begin(),
               "libmpi.so.40");
  return files;
}

// MPI's symbols must be global, for its plugins.
std::optional<SharedLibrary> LoadedLibrary() {
  return SharedLibrary::FindLoaded("MPI_Init_thread", UsualFiles(),
                                   SharedLibrary::Scope::kGlobal);
}

// Remembers the first symbol that is missing.
class Finder {
 public:
  explicit Finder(const SharedLibrary& library) : library_(library) {}

  template <typename Result>
  void operator()(const char* name, Result& result) {
    if (!library_.Find(name, result).ok() && missing_ == nullptr)
      missing_ = name;
  }

  const char* missing() const { return missing_; }

 private:
  const SharedLibrary& library_;
  const char* missing_ = nullptr;
};

void FindFunctions(Library& mpi, Finder& find) {
  find("MPI_Initialized", mpi.initialized);
  find("MPI_Finalized", mpi.finalized);
  find("MPI_Init_thread", mpi.init_thread);
  find("MPI_Finalize", mpi.finalize);
  find("MPI_Query_thread", mpi.query_thread);
  find("MPI_Error_string", mpi.error_string);
  find("MPI_Comm_rank", mpi.comm_rank);
  find("MPI_Comm_size", mpi.comm_size);
  find("MPI_Comm_test_inter", mpi.comm_test_inter);
  find("MPI_Comm_idup", mpi.comm_idup);
  find("MPI_Comm_split", mpi.comm_split);
  find("MPI_Comm_free", mpi.comm_free);
  find("MPI_Comm_set_errhandler", mpi.comm_set_errhandler);
  find("MPI_Comm_create_keyval", mpi.comm_create_keyval);
  find("MPI_Comm_set_attr", mpi.comm_set_attr);
  find("MPI_Isend", mpi.isend);
  find("MPI_Irecv", mpi.irecv);
  find("MPI_Test", mpi.test);
  find("MPI_Cancel", mpi.cancel);
  find("MPI_Ibarrier", mpi.ibarrier);
  find("MPI_Ibcast", mpi.ibcast);
  find("MPI_Iallgatherv", mpi.iallgatherv);
  find("MPI_Ialltoallv", mpi.ialltoallv);
  find("MPI_Iallreduce", mpi.iallreduce);
  find("MPI_Ireduce", mpi.ireduce);
  find("MPI_Ireduce_scatter", mpi.ireduce_scatter);
}

// NOLINTBEGIN(performance-no-int-to-ptr): the two ABIs define these addresses.
void UseOpenMpi(Library& mpi, Finder& find) {
  find("MPI_Comm_f2c", mpi.comm_f2c);
  find("MPI_Comm_c2f", mpi.comm_c2f);
  find("ompi_mpi_comm_self", mpi.self);
  find("ompi_mpi_comm_null", mpi.null_communicator);
  find("ompi_mpi_errors_return", mpi.errors_return);
  find("ompi_mpi_byte", mpi.byte);
  find("ompi_mpi_int32_t", mpi.int32);
  find("ompi_mpi_int64_t", mpi.int64);
  find("ompi_mpi_float", mpi.float32);
  find("ompi_mpi_double", mpi.float64);
  find("ompi_mpi_op_sum", mpi.sum);
  find("ompi_mpi_op_prod", mpi.prod);
  find("ompi_mpi_op_min", mpi.min);
  find("ompi_mpi_op_max", mpi.max);
  find("ompi_mpi_op_band", mpi.band);
  find("ompi_mpi_op_bor", mpi.bor);
  find("ompi_mpi_op_bxor", mpi.bxor);
  mpi.any_source = -1;
  mpi.ignore_status = nullptr;
  mpi.in_place = reinterpret_cast<void*>(1);
}

// The values are those of the MPICH ABI.
void UseMpich(Library& mpi) {
  mpi.world = 0x44000000;
  mpi.self = 0x44000001;
  mpi.null_communicator = 0x04000000;
  mpi.errors_return = 0x54000001;
  mpi.byte = 0x4c00010d;
  mpi.int32 = 0x4c000439;
  mpi.int64 = 0x4c00083a;
  mpi.float32 = 0x4c00040a;
  mpi.float64 = 0x4c00080b;
  mpi.max = 0x58000001;
  mpi.min = 0x58000002;
  mpi.sum = 0x58000003;
  mpi.prod = 0x58000004;
  mpi.band = 0x58000006;
  mpi.bor = 0x58000008;
  mpi.bxor = 0x5800000a;
  mpi.any_source = -2;
  mpi.ignore_status = reinterpret_cast<void*>(1);
  mpi.in_place = reinterpret_cast<void*>(-1);
}
// NOLINTEND(performance-no-int-to-ptr)

bool HasMpichAbi(const Library& mpi, Finder& find) {
  int (*get_version)(char*, int*) = nullptr;
  find("MPI_Get_library_version", get_version);
  std::string text(kMaxText, '\0');
  int size = 0;
  if (get_version != nullptr) get_version(text.data(), &size);
  // MPICH also comes with the standard ABI of MPI 5, whose handles differ.
  return !absl::StrContains(mpi.file, "libmpi_abi") &&
         (absl::StrContains(text, "MPICH") ||
          absl::StrContains(text, "MVAPICH") ||
          absl::StrContains(text, "Intel"));
}

absl::StatusOr<const Library*> Load() {
  std::optional<SharedLibrary> library = LoadedLibrary();
  if (!library) {
    PARDEV_ASSIGN_OR_RETURN(
        const SharedLibrary opened,
        SharedLibrary::Open(UsualFiles(),
                            "the launcher's libmpi, of Open MPI or MPICH",
                            kVariable, SharedLibrary::Scope::kGlobal));
    library =
        LoadedLibrary().value_or(opened);  // That has the file's whole path.
  }
  Library mpi = {.file = library->file()};
  Finder find(*library);
  FindFunctions(mpi, find);
  if (library->Find("ompi_mpi_comm_world", mpi.world).ok()) {
    UseOpenMpi(mpi, find);
  } else if (HasMpichAbi(mpi, find)) {
    UseMpich(mpi);
  } else if (find.missing() == nullptr) {
    return absl::FailedPreconditionError(absl::StrCat(
        mpi.file,
        " has the ABI of neither Open MPI nor MPICH; use one that has"));
  }
  if (find.missing() != nullptr) {
    return absl::FailedPreconditionError(
        absl::StrCat(mpi.file, " has no ", find.missing(),
                     "; pardev needs MPI 3.0 or later"));
  }
  return new Library(mpi);
}

}  // namespace

absl::Status Library::Error(int result, absl::string_view doing) const {
  std::string text(kMaxText, '\0');
  int size = 0;
  error_string(result, text.data(), &size);
  text.resize(size);
  return absl::UnavailableError(absl::StrCat(
      "MPI failed on ", distributed::HostName(), " while ", doing, ": ", text));
}

absl::StatusOr<bool> Library::Test(Handle& request) const {
  int done = 0;
  const int result = test(&request, &done, ignore_status);
  if (result != 0) return Error(result, "waiting for another process");
  return done != 0;
}

absl::StatusOr<Handle> Library::FromFortran(int communicator) const {
  Handle handle = static_cast<uint32_t>(communicator);
  if (comm_f2c != nullptr) {
    handle = comm_f2c(communicator);
  } else if ((handle & 0x3c000000) != null_communicator) {
    handle = 0;  // Those bits say what kind of object it is.
  }
  if (handle != 0 && handle != null_communicator) return handle;
  return absl::InvalidArgumentError(
      absl::StrCat(communicator,
                   " is not the handle of a live MPI communicator; pass the "
                   "result of MPI_Comm_c2f"));
}

int Library::ToFortran(Handle communicator) const {
  return comm_c2f != nullptr ? comm_c2f(communicator)
                             : static_cast<int>(communicator);
}

bool IsLibraryLoaded() { return LoadedLibrary().has_value(); }

absl::StatusOr<const Library*> LoadLibrary() {
  static const auto* const library = new absl::StatusOr<const Library*>(Load());
  return *library;
}

}  // namespace pardev::internal::mpi
