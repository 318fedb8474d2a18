// Writes IDX files for tests.

#ifndef PARDEV_TESTS_TRAINING_IDX_FILES_H_
#define PARDEV_TESTS_TRAINING_IDX_FILES_H_

#include <zlib.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <system_error>
#include <vector>

#include "gtest/gtest.h"

namespace pardev::testing {

inline constexpr char kIdxUint8 = 0x08;

inline std::string IdxBytes(char type, const std::vector<uint32_t>& shape,
                            const std::string& data) {
  std::string bytes = {0, 0, type, static_cast<char>(shape.size())};
  for (const uint32_t dimension : shape) {
    for (const int shift : {24, 16, 8, 0}) {
      bytes.push_back(static_cast<char>(dimension >> shift));
    }
  }
  return bytes + data;
}

// A new folder, removed with all it holds.
class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string name = ::testing::TempDir() + "pardev-XXXXXX";
    EXPECT_NE(mkdtemp(name.data()), nullptr);
    path_ = name;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }

  std::filesystem::path Write(const std::string& name,
                              const std::string& bytes) const {
    std::ofstream(path_ / name, std::ios::binary) << bytes;
    return path_ / name;
  }

  std::filesystem::path WriteGzip(const std::string& name,
                                  const std::string& bytes) const {
    gzFile file = gzopen((path_ / name).c_str(), "wb");
    EXPECT_EQ(gzfwrite(bytes.data(), 1, bytes.size(), file), bytes.size());
    EXPECT_EQ(gzclose(file), Z_OK);
    return path_ / name;
  }

  std::string Read(const std::string& name) const {
    std::ostringstream bytes;
    bytes << std::ifstream(path_ / name, std::ios::binary).rdbuf();
    return bytes.str();
  }

  // The names in it, sorted.
  std::vector<std::string> List() const {
    std::vector<std::string> names;
    for (const auto& entry : std::filesystem::directory_iterator(path_)) {
      names.push_back(entry.path().filename());
    }
    std::sort(names.begin(), names.end());
    return names;
  }

 private:
  std::filesystem::path path_;
};

}  // namespace pardev::testing

#endif  // PARDEV_TESTS_TRAINING_IDX_FILES_H_
