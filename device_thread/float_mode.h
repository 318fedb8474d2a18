// A thread's floating-point mode: its rounding, whether it flushes subnormals,
// and which exceptions trap.

#ifndef PARDEV_DEVICE_THREAD_FLOAT_MODE_H_
#define PARDEV_DEVICE_THREAD_FLOAT_MODE_H_

#include <cstdint>

namespace pardev::internal {

// The control bits of the processor's register. <cfenv> has no call that reads
// them in a few cycles.
class FloatMode {
 public:
  // IEEE 754's defaults.
  FloatMode() = default;

  // The calling thread's.
  static FloatMode Current() { return FloatMode(ReadRegister() & ~kFlags); }

  // Gives it to the calling thread.
  void Apply() const { WriteRegister((ReadRegister() & kFlags) | bits_); }

  bool operator==(const FloatMode&) const = default;

 private:
#if defined(__x86_64__)
  using Register = uint32_t;
  static constexpr Register kDefault = 0x1F80;
  static constexpr Register kFlags = 0x3F;  // The exceptions raised so far.

  static Register ReadRegister() { return __builtin_ia32_stmxcsr(); }
  static void WriteRegister(Register bits) {
    asm volatile("ldmxcsr %0" : : "m"(bits) : "memory");
  }
#elif defined(__aarch64__)
  using Register = uint64_t;
  static constexpr Register kDefault = 0;
  static constexpr Register kFlags = 0;

  static Register ReadRegister() {
    Register bits = 0;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void WriteRegister(Register bits) {
    asm volatile("msr fpcr, %0" : : "r"(bits) : "memory");
  }
#else
#error "pardev supports x86-64 and 64-bit Arm"
#endif

  explicit FloatMode(Register bits) : bits_(bits) {}

  Register bits_ = kDefault;
};

// Gives the calling thread the default mode while it lives. All of the
// library's own arithmetic runs in one.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    if (outer_ != FloatMode()) FloatMode().Apply();
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() {
    if (outer_ != FloatMode()) outer_.Apply();
  }

 private:
  FloatMode outer_ = FloatMode::Current();
};

}  // namespace pardev::internal

#endif  // PARDEV_DEVICE_THREAD_FLOAT_MODE_H_
