#ifndef PARDEV_TOOLS_TRAIN_FLAGS_H_
#define PARDEV_TOOLS_TRAIN_FLAGS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pardev/collectives/backend_kind.h"

namespace train {

struct DataFlags {
  std::string path = "/usr/share/datasets/fashion-mnist";
  bool mmap = false;
  bool scales = true;
};

struct Flags {
  std::vector<std::string> devices;  // Empty for DefaultDevices.
  std::optional<pardev::BackendKind> backend;
  bool alone = false;
  bool sharded = false;
  bool deterministic = false;
  double timeout = 0;  // In seconds.

  DataFlags data;
  int batch = 128;
  int accumulate = 1;
  int epochs = 3;
  int64_t seed = 0;

  std::vector<int64_t> hidden;
  double dropout = 0;
  bool batch_norm = false;

  std::string optimizer = "sgd";
  double learning_rate = 0.05;
  double momentum = 0.9;
  double weight_decay = 0;
  double clip = 0;
  std::string schedule = "constant";
  int warmup = 0;

  std::string checkpoint;
  bool resume = false;
  bool overwrite = false;
  std::string weights;
  std::string predict;

  bool json = false;
};

// Gives nothing if the user asked for help, which it has then printed.
absl::StatusOr<std::optional<Flags>> ParseFlags(int argc,
                                                const char* const* argv);

// The devices of this process, which is one of `processes`.
std::vector<std::string> DefaultDevices(int batch, int processes);

}  // namespace train

#endif  // PARDEV_TOOLS_TRAIN_FLAGS_H_
