// Linked into every sanitized program, so that one run by hand has the same
// settings as under CTest. ASAN_OPTIONS and its kin override them.

// NOLINTBEGIN(readability-identifier-naming): the sanitizers chose the names.
extern "C" {

// An allocation that fails is an error that pardev reports, not a crash.
const char* __asan_default_options() {
  return "allocator_may_return_null=1:detect_stack_use_after_return=1";
}

const char* __ubsan_default_options() { return "print_stacktrace=1"; }

const char* __tsan_default_options() {
  return "allocator_may_return_null=1:halt_on_error=1:second_deadlock_stack=1:"
         "atexit_sleep_ms=50";
}

// Only for code that was built without ThreadSanitizer, and never for pardev's.
const char* __tsan_default_suppressions() {
  // The last owner of an absl::Status frees it after a decrement that happens
  // inside libabsl_status, so it seems to race with the other owners' reads.
  // Unref does nothing but call the library, which leaves no frame of its own.
  return "race:absl::*Status::Unref\n";
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
