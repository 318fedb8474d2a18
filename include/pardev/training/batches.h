// Decides which examples each step trains on, whatever the number of devices.

#ifndef PARDEV_TRAINING_BATCHES_H_
#define PARDEV_TRAINING_BATCHES_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"

namespace pardev {

struct BatchOptions {
  int64_t examples = 0;    // In the data set.
  int64_t batch_size = 0;  // Over all replicas.
  // An epoch's order depends only on this, the epoch and `examples`. It is the
  // same on every platform and in every release.
  uint64_t seed = 0;
  // Otherwise the examples come in order, as for evaluation.
  bool shuffle = true;
};

// How far training has come.
struct DataPosition {
  int64_t epoch = 0;   // The epochs finished.
  int64_t offset = 0;  // The examples finished in the next one.

  bool operator==(const DataPosition&) const = default;
};

// One replica's part of a global batch: the places from `first` up to
// `first + rows.size()`.
struct BatchShard {
  std::vector<int64_t> rows;  // The examples' indices. There may be none.
  int64_t first = 0;
  int64_t global_size = 0;
};

// A cursor over global batches. An epoch has every example once, and ends with
// a short batch if some are left over. It is a few numbers, so each replica can
// advance a copy of its own. No call blocks.
class Batches {
 public:
  // `position` may have been reached with another batch size. INVALID_ARGUMENT
  // if it is outside the data, or if a size is not positive.
  static absl::StatusOr<Batches> Create(const BatchOptions& options,
                                        DataPosition position = {});

  const BatchOptions& options() const { return options_; }
  DataPosition position() const { return position_; }

  // The number of examples in the batch at position().
  int64_t size() const;

  // That batch's part for replica `rank` of `replicas`. Parts lie in rank order
  // and differ by at most one example. A rank outside the group gets none.
  BatchShard ShardFor(int rank, int replicas) const;

  // Moves past that batch, into the next epoch if it was the last.
  void Advance();

 private:
  Batches(const BatchOptions& options, DataPosition position)
      : options_(options), position_(position) {}

  BatchOptions options_;
  DataPosition position_;
};

}  // namespace pardev

#endif  // PARDEV_TRAINING_BATCHES_H_
