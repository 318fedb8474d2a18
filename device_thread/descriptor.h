#ifndef PARDEV_DEVICE_THREAD_DESCRIPTOR_H_
#define PARDEV_DEVICE_THREAD_DESCRIPTOR_H_

#include <unistd.h>

#include <utility>

namespace pardev::internal {

// Owns a file descriptor.
class Descriptor {
 public:
  // A negative `descriptor`, as from a failed open(), stands for none.
  explicit Descriptor(int descriptor = -1) : descriptor_(descriptor) {}
  Descriptor(Descriptor&& other) noexcept
      : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Descriptor() {
    if (is_open()) close(descriptor_);
  }

  bool is_open() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }

 private:
  int descriptor_;
};

}  // namespace pardev::internal

#endif  // PARDEV_DEVICE_THREAD_DESCRIPTOR_H_
