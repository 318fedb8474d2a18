#ifndef PARDEV_COLLECTIVES_MPI_SCRATCH_H_
#define PARDEV_COLLECTIVES_MPI_SCRATCH_H_

#include <cstddef>
#include <cstdlib>
#include <memory>

namespace pardev::internal::mpi {

// Aligned memory that only grows, and then loses its contents.
class Scratch {
 public:
  std::byte* Reserve(size_t bytes);
  std::byte* data() const { return bytes_.get(); }

 private:
  struct Free {
    void operator()(std::byte* bytes) const { std::free(bytes); }
  };

  std::unique_ptr<std::byte, Free> bytes_;
  size_t size_ = 0;
};

}  // namespace pardev::internal::mpi

#endif  // PARDEV_COLLECTIVES_MPI_SCRATCH_H_
