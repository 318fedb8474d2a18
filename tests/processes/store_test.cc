// The file store, and groups that are formed through it.

#include "pardev/collectives/store.h"

#include <string>

#include "absl/time/time.h"
#include "tests/processes/children.h"

namespace pardev::testing {
namespace {

class StoreTest : public ::testing::Test {
 protected:
  TemporaryFolder folder_;
  const std::unique_ptr<Store> store_ =
      CreateFileStore(folder_.path() / "a/b").value();
};

TEST_F(StoreTest, KeysAndValuesAreAnyBytes) {
  const std::string keys[] = {"", "../up", std::string("a\0b", 3),
                              std::string("a\0c", 3), std::string(99, '\xFF')};
  for (const std::string& key : keys) {
    EXPECT_ERROR(store_->Get(key, absl::ZeroDuration()), kDeadlineExceeded);
    EXPECT_OK(store_->Set(key, "an earlier and longer value"));
    EXPECT_OK(store_->Set(key, key));
  }
  for (const std::string& key : keys)
    EXPECT_EQ(store_->Get(key, absl::ZeroDuration()).value(), key);
  EXPECT_EQ(folder_.List().size(), 1);

  folder_.Write("file", "");
  EXPECT_FALSE(CreateFileStore(folder_.path() / "file/below").ok());
  std::filesystem::remove_all(folder_.path() / "a");
  EXPECT_ERROR(store_->Set("key", ""), kNotFound, "a/b");
}

TEST_F(StoreTest, AReaderWaitsAndSeesOnlyWholeValues) {
  const Children children(3, [&](int index) {
    for (int i = 0; i < 100; ++i) {
      if (index != 0) {
        ASSERT_OK(store_->Set("key", std::string(20000, static_cast<char>(i))));
        continue;
      }
      const std::string value = store_->Get("key", absl::Minutes(1)).value();
      ASSERT_TRUE(value == std::string(20000, value[0]));
    }
  });
}

TEST_F(StoreTest, OneStoreServesGroupAfterGroup) {
  for (int job = 0; job < 2; ++job) {  // The second finds the first's keys.
    const Children children(3, [&](int index) {
      for (const int shift : {0, 0, 1}) {
        const int place = (index + shift) % 3;
        const auto peers =
            Connect(ProcessGroup::FromStore(*store_, place, 3).value());
        EXPECT_EQ(peers->rank(), place);
        EXPECT_EQ(peers->backend(), "shared_memory");
        EXPECT_OK(Sum(*peers));
      }
    });
  }
}

TEST_F(StoreTest, BadPlacesAndAMissingProcess) {
  const Children children(1, [&](int) {
    EXPECT_ERROR(ProcessGroup::FromStore(*store_, 2, 2), kInvalidArgument);
    EXPECT_ERROR(ProcessGroup::FromStore(*store_, -1, 2), kInvalidArgument);
    EXPECT_ERROR(ProcessGroup::FromStore(*store_, 0, 0), kInvalidArgument);
    EXPECT_EQ(ProcessGroup::FromStore(*store_, 0, 1).value().size(), 1);
    EXPECT_ERROR(
        ProcessGroup::FromStore(*store_, 0, 2, absl::Milliseconds(100)),
        kDeadlineExceeded, "process 1");
    EXPECT_ERROR(
        ProcessGroup::FromStore(*store_, 1, 2, absl::Milliseconds(100)),
        kDeadlineExceeded, "process 0");
  });
}

}  // namespace
}  // namespace pardev::testing
