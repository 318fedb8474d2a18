// The tests that every back end of Communicator must pass. A back end
// implements Backend and ends its test file with PARDEV_CONFORMANCE_SUITE.

#ifndef PARDEV_TESTS_COLLECTIVES_CONFORMANCE_H_
#define PARDEV_TESTS_COLLECTIVES_CONFORMANCE_H_

#include <cstddef>
#include <memory>
#include <ostream>
#include <tuple>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "gtest/gtest.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/dtype.h"
#include "tests/collectives/reference.h"

namespace pardev::test {

// Memory that a back end's collectives can use. Transfers block, and are
// ordered with the rank's collectives.
class Buffer {
 public:
  virtual ~Buffer() = default;

  // Aligned for every element type; not necessarily readable by the host.
  virtual std::byte* data() = 0;
  virtual void Upload(size_t offset, ByteView bytes) = 0;
  virtual Bytes Download(size_t offset, size_t size) = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  // Whether this machine can run `ranks` ranks with `bytes` of buffers each.
  virtual bool CanRun(int ranks, size_t bytes) const = 0;

  // False if AllToAllRows is UNIMPLEMENTED.
  virtual bool HasAllToAllRows() const { return true; }

  // Makes a group that combines values in rank order, calls `body` for each of
  // its ranks in this process, all at once, and waits for them.
  virtual absl::Status RunRanks(
      int ranks, absl::FunctionRef<void(Communicator&)> body) const = 0;

  // Called from `body`, by the rank that will use the buffer.
  virtual std::unique_ptr<Buffer> Allocate(size_t size) const = 0;
};

struct BackendFactory {
  std::unique_ptr<Backend> (*make)();

  // Keeps addresses out of the tests' names.
  friend std::ostream& operator<<(std::ostream& out, const BackendFactory&) {
    return out << "backend";
  }
};

enum class Placement {
  kOutOfPlace,
  kInPlace,
  kMixed,  // In place on the odd ranks.
};

inline constexpr Placement kPlacements[] = {
    Placement::kOutOfPlace, Placement::kInPlace, Placement::kMixed};

// One rank's side of one call.
struct Call {
  absl::string_view name;
  TensorSpec spec;
  ByteView input;     // Empty if this rank's is unused.
  ByteView expected;  // The output; empty if this rank must get none.
  Placement placement = Placement::kOutOfPlace;
  // In place: how far into the output the input starts, or the reverse.
  size_t input_offset = 0;
  size_t output_offset = 0;
};

// One rank of a test.
class Rank {
 public:
  Rank(const Backend& backend, Communicator& communicator)
      : backend_(backend), communicator_(communicator) {}

  Communicator* operator->() const { return &communicator_; }

  std::unique_ptr<Buffer> Allocate(size_t size) const {
    return backend_.Allocate(size);
  }

  // Calls `collective` with the input and a poisoned output, at an alignment
  // that varies from call to call. Fails unless the output is as expected, and
  // the input and the guard bytes around both are unchanged.
  absl::Status Check(
      const Call& call,
      absl::FunctionRef<absl::Status(const void*, void*)> collective);

 private:
  const Backend& backend_;
  Communicator& communicator_;
  size_t calls_ = 0;
};

class ConformanceTest : public ::testing::Test {
 protected:
  explicit ConformanceTest(BackendFactory factory) : backend_(factory.make()) {}

  // Runs `body` on every rank. The first error fails the test and stops the
  // other ranks. Skips the test if the back end cannot run that many.
  void OnRanks(int ranks, absl::FunctionRef<absl::Status(Rank&)> body) const;

  const Backend& backend() const { return *backend_; }

 private:
  std::unique_ptr<Backend> backend_;
};

// Crosses counts, types, reductions and placements for one number of ranks.
class SweepTest
    : public ConformanceTest,
      public ::testing::WithParamInterface<std::tuple<BackendFactory, int>> {
 protected:
  SweepTest() : ConformanceTest(std::get<0>(GetParam())) {}
  static int ranks() { return std::get<1>(GetParam()); }
};

// Particular inputs, with their results written out.
class ValueTest : public ConformanceTest,
                  public ::testing::WithParamInterface<BackendFactory> {
 protected:
  ValueTest() : ConformanceTest(GetParam()) {}
};

template <typename T>
BackendFactory FactoryOf() {
  return {[]() -> std::unique_ptr<Backend> { return std::make_unique<T>(); }};
}

// Use in namespace pardev::test.
#define PARDEV_CONFORMANCE_SUITE(BackendType)                         \
  INSTANTIATE_TEST_SUITE_P(                                           \
      BackendType, SweepTest,                                         \
      ::testing::Combine(::testing::Values(FactoryOf<BackendType>()), \
                         ::testing::Values(1, 2, 3, 4, 7)));          \
  INSTANTIATE_TEST_SUITE_P(BackendType, ValueTest,                    \
                           ::testing::Values(FactoryOf<BackendType>()))

}  // namespace pardev::test

#endif  // PARDEV_TESTS_COLLECTIVES_CONFORMANCE_H_
