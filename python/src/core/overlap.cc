#include "python/src/core/overlap.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "hosts/eager/dense_tensor.h"
#include "hosts/eager/dlpack/foreign_array.h"
#include "pardev/parallel_device/device.h"
#include "pardev/parallel_device/tensor.h"
#include "python/src/core/collective.h"

namespace pardev::python {

using Kind = Collective::Kind;

Region::Region(const internal::dlpack::ForeignArray& array)
    : first_(array.data()), dense_(array.IsDense()) {
  const absl::Span<const std::byte> extent = array.Extent();
  begin_ = reinterpret_cast<uintptr_t>(extent.data());
  end_ = begin_ + extent.size();
  has_gaps_ = extent.size() > array.byte_size();
}

Region::Region(const Tensor& tensor) {
  const auto* const dense = internal::DenseTensor::From(tensor);
  if (dense == nullptr || !dense->device()->traits().host_memory) return;
  first_ = static_cast<const std::byte*>(dense->memory().data);
  begin_ = reinterpret_cast<uintptr_t>(first_);
  end_ = begin_ + dense->byte_size();
}

bool Region::MayOverlap(const Region& other) const {
  return std::max(begin_, other.begin_) < std::min(end_, other.end_);
}

bool Region::HoldsAnEndOf(const Region& other) const {
  return !has_gaps_ && (begin_ <= other.begin_ || other.end_ <= end_);
}

bool Region::SurelyOverlaps(const Region& other) const {
  return MayOverlap(other) &&
         (begin_ == other.begin_ || end_ == other.end_ || HoldsAnEndOf(other) ||
          other.HoldsAnEndOf(*this));
}

OverlapCheck::Entry::Entry(OverlapCheck& check, int local_rank)
    : check_(check),
      local_rank_(local_rank),
      begin_(check.ranks_[local_rank].next_number),
      end_(begin_) {}

OverlapCheck::Entry::~Entry() {
  std::erase_if(check_.ranks_[local_rank_].in_use,
                [this](const Arrays& arrays) {
                  return begin_ <= arrays.number && arrays.number < end_;
                });
}

absl::Status OverlapCheck::Entry::Add(Kind kind, const Region& input,
                                      const Region& out) {
  Rank& own = check_.ranks_[local_rank_];
  const uint64_t number = own.next_number++;
  end_ = own.next_number;
  own.in_use.push_back({number, input, out});
  // Writing a value over itself does no harm.
  const bool broadcasts = kind == Kind::kBroadcast;
  const bool results_are_equal =
      broadcasts || kind == Kind::kAllReduce || kind == Kind::kAllGather;
  const auto conflicts = [](const Region& written, const Region& other,
                            bool may_be_same) {
    return written.SurelyOverlaps(other) && !(may_be_same && written == other);
  };
  const auto error = [&](int writer, absl::string_view what, int owner) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the out of rank ", check_.first_rank_ + writer,
        " shares memory with the ", what, " of rank ",
        check_.first_rank_ + owner, "; give each replica an array of its own"));
  };
  for (int rank = 0; rank < std::ssize(check_.ranks_); ++rank) {
    const std::vector<Arrays>& all = check_.ranks_[rank].in_use;
    const auto peer =
        std::ranges::lower_bound(all, number, {}, &Arrays::number);
    if (rank == local_rank_ || peer == all.end() || peer->number != number)
      continue;
    if (conflicts(out, peer->input, broadcasts)) {
      return error(local_rank_, "input", rank);
    }
    if (conflicts(peer->out, input, broadcasts)) {
      return error(rank, "input", local_rank_);
    }
    if (conflicts(out, peer->out, results_are_equal)) {
      return error(local_rank_, "out", rank);
    }
  }
  return absl::OkStatus();
}

OverlapCheck& OverlapCheck::Split(int local_rank, int color) {
  std::unique_ptr<OverlapCheck>& group =
      groups_[{ranks_[local_rank].next_number++, color}];
  if (group == nullptr)
    group = std::make_unique<OverlapCheck>(first_rank_, std::ssize(ranks_));
  return *group;
}

}  // namespace pardev::python
