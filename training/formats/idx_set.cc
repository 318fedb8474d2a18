// Finds IDX files by their names.

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "device_thread/errors.h"
#include "io/input_file.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/io/file_system.h"
#include "pardev/training/idx.h"

namespace pardev {
namespace {

// By the path that their files' names begin with.
using IdxSets = std::map<std::filesystem::path, IdxSet>;

// torchvision keeps a set in ROOT/MNIST/raw.
constexpr int kLevelsSearched = 3;
// A folder of images may have a thousand, and each may cost a request.
constexpr size_t kFoldersSearchedPerLevel = 64;

// The first four are MNIST's own.
constexpr std::pair<const char*, std::filesystem::path IdxSet::*> kIdxRoles[] =
    {{"train-images-idx3-ubyte", &IdxSet::train_images},
     {"train-labels-idx1-ubyte", &IdxSet::train_labels},
     {"t10k-images-idx3-ubyte", &IdxSet::test_images},
     {"t10k-labels-idx1-ubyte", &IdxSet::test_labels},
     {"test-images-idx3-ubyte", &IdxSet::test_images},
     {"test-labels-idx1-ubyte", &IdxSet::test_labels},
     {"train-labels-idx2-int", &IdxSet::train_labels},
     {"test-labels-idx2-int", &IdxSet::test_labels}};

std::string PlainSpelling(absl::string_view name) {
  return absl::StrReplaceAll(absl::StripSuffix(name, ".gz"),
                             {{".idx", "-idx"}});
}

absl::Status MissingIdx(const std::string& file) {
  return absl::NotFoundError(file + " is missing, and so is its .gz");
}

void AddSets(const std::filesystem::path& folder,
             const std::vector<std::string>& names, IdxSets& sets) {
  for (const std::string& name : names) {
    const std::string plain = PlainSpelling(name);
    for (const auto& [suffix, role] : kIdxRoles) {
      absl::string_view stem = plain;
      if (name[0] == '.' || !absl::ConsumeSuffix(&stem, suffix)) continue;
      std::filesystem::path& file = sets[folder / std::string(stem)].*role;
      if (file.empty()) file = folder / name;
    }
  }
}

// Those on the first level that has any.
absl::StatusOr<IdxSets> SetsUnder(const std::filesystem::path& top,
                                  const IoOptions& io) {
  IdxSets sets;
  std::vector<std::filesystem::path> folders = {top};
  for (int level = 0; level < kLevelsSearched && sets.empty(); ++level) {
    for (const std::filesystem::path& folder : std::exchange(folders, {})) {
      const auto names = internal::ListFolder(folder, io);
      if (level > 0 && absl::IsPermissionDenied(names.status())) continue;
      PARDEV_RETURN_IF_ERROR(names.status());
      AddSets(folder, *names, sets);
      for (const std::string& name : *names) {
        if (name.ends_with('/') && name[0] != '.' && name[0] != '/' &&
            folders.size() < kFoldersSearchedPerLevel) {
          folders.push_back(folder / name);
        }
      }
    }
  }
  return sets;
}

}  // namespace

absl::StatusOr<std::filesystem::path> FindIdx(
    const std::filesystem::path& folder, absl::string_view name) {
  const auto names = internal::ListFolder(folder, {});
  if (!names.ok()) {
    return internal::WithContext(
        names.status(),
        absl::StrCat("cannot look for ", name, " in ", folder.string()));
  }
  for (const std::string& spelling :
       {std::string(name), absl::StrReplaceAll(name, {{"-idx", ".idx"}})}) {
    for (const std::string& file : {spelling, spelling + ".gz"}) {
      if (std::ranges::binary_search(*names, file)) return folder / file;
    }
  }
  return MissingIdx(folder / std::string(name));
}

absl::StatusOr<IdxSet> FindIdxSet(const std::filesystem::path& place,
                                  const IoOptions& io) {
  absl::StatusOr<IdxSets> sets = SetsUnder(place, io);
  if (absl::IsNotFound(sets.status())) {
    const std::string text = place;
    const std::string folder = text.substr(0, text.rfind('/') + 1);
    const auto names = internal::ListFolder(folder.empty() ? "." : folder, io);
    IdxSets beside;
    if (names.ok()) AddSets(folder, *names, beside);
    if (auto named = beside.extract(text + "-")) {
      sets = IdxSets{{named.key(), named.mapped()}};
    }
  }
  if (!sets.ok()) return internal::WithContext(sets.status(), place.string());
  // MNIST's own names, in the folder itself, come before any others.
  auto chosen = sets->find(place / "");
  if (sets->empty()) chosen = sets->try_emplace(place / "").first;
  if (sets->size() == 1) chosen = sets->begin();
  if (chosen == sets->end()) {
    std::string choices;
    for (const auto& [stem, set] : *sets) {
      absl::StrAppend(&choices, choices.empty() ? "" : ", ",
                      absl::StripSuffix(stem.string(), "-"));
    }
    return absl::InvalidArgumentError(absl::StrCat(
        place.string(), " holds several data sets; name one of ", choices));
  }
  for (const auto& [suffix, role] : kIdxRoles) {
    if ((chosen->second.*role).empty()) {
      return MissingIdx(chosen->first.string() + suffix);
    }
  }
  return chosen->second;
}

}  // namespace pardev
