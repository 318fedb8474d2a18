#ifndef PARDEV_EXAMPLES_TRAIN_FLAGS_H_
#define PARDEV_EXAMPLES_TRAIN_FLAGS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace train {

struct Flags {
  std::vector<std::string> devices;
  std::string data = "/usr/share/datasets/fashion-mnist";
  int hidden = 256;
  int batch = 128;
  double learning_rate = 0.05;
  double momentum = 0.9;
  int epochs = 3;
  int64_t seed = 0;
  bool json = false;
};

// Gives nothing if the user asked for help, which it has then printed.
absl::StatusOr<std::optional<Flags>> ParseFlags(int argc,
                                                const char* const* argv);

}  // namespace train

#endif  // PARDEV_EXAMPLES_TRAIN_FLAGS_H_
