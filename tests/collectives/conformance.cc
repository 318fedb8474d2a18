#include "tests/collectives/conformance.h"

#include <algorithm>
#include <cstddef>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "pardev/collectives/communicator.h"
#include "pardev/collectives/dtype.h"
#include "tests/collectives/reference.h"

namespace pardev::test {

absl::Status Rank::Check(
    const Call& call,
    absl::FunctionRef<absl::Status(const void*, void*)> collective) {
  const int rank = communicator_.rank();
  const bool in_place = call.placement == Placement::kInPlace ||
                        (call.placement == Placement::kMixed && rank % 2 == 1);
  const size_t guard = 128 + ((++calls_ * (rank + 1) % 17) *
                              ElementSize(RealType(call.spec.dtype)));
  const size_t input = guard + (in_place ? call.input_offset : 0);
  const size_t output =
      guard + (in_place ? call.output_offset : call.input.size() + guard);
  const size_t size =
      std::max(input + call.input.size(), output + call.expected.size()) +
      guard;

  Bytes image(size, static_cast<char>(0xA0 + rank));
  const auto write = [&image](size_t offset, ByteView bytes) {
    bytes.copy(image.data() + offset, bytes.size());
  };
  write(output, Inverted(call.expected));
  write(input, call.input);
  const std::unique_ptr<Buffer> buffer = backend_.Allocate(size);
  buffer->Upload(0, image);

  const absl::Status status =
      collective(buffer->data() + input, buffer->data() + output);
  write(output, call.expected);
  const std::string problem =
      status.ok() ? FirstDifference(buffer->Download(0, size), image)
                  : status.ToString();
  if (problem.empty()) return absl::OkStatus();
  return absl::InternalError(
      absl::StrCat(call.name, " of ", call.spec.ToString(), " on rank ", rank,
                   ", with the input at byte ", input,
                   " and the output at byte ", output, ": ", problem));
}

void ConformanceTest::OnRanks(
    int ranks, absl::FunctionRef<absl::Status(Rank&)> body) const {
  if (!backend_->CanRun(ranks, 0)) {
    GTEST_SKIP() << "cannot run " << ranks << " ranks here";
  }
  const absl::Status started =
      backend_->RunRanks(ranks, [&](Communicator& communicator) {
        Rank rank(*backend_, communicator);
        const absl::Status status = body(rank);
        if (status.ok()) return;
        ADD_FAILURE() << status;
        communicator.Abort(absl::CancelledError("another rank failed"));
      });
  EXPECT_EQ(started, absl::OkStatus());
}

}  // namespace pardev::test
