// The records that shards keep on disk.
#include <gmock/gmock.h>
#include <unistd.h>

#include "driver/shards/shard_record.hpp"
#include "report/json.hpp"
#include "support/text_file.hpp"
#include "tests/support/errors.hpp"

namespace attnfuzz::driver {
namespace {

class Records : public ::testing::Test {
 protected:
  Records() { prepare_folder(path_.parent_path()); }
  ~Records() override { std::filesystem::remove_all(path_.parent_path()); }

  static ShardRecord stored(int version, int shard) {
    return load_record(ATTNFUZZ_SOURCE_DIR "/tests/cli/records/version-" + std::to_string(version) + "/" +
                       record_name(shard, 2));
  }

  const std::filesystem::path path_ =
      ::testing::TempDir() + "attnfuzz-records-" + std::to_string(getpid()) + "/" + record_name(2, 2);
};

TEST_F(Records, KeepTheirResultsWhenStoredAgain) {
  const auto json = [](const ShardRecord& record) {
    return report::result_json({.subjects = {record.subjects.at(0).result.value()}});
  };
  for (int version = 1; version <= kRecordVersion; ++version) {
    const ShardRecord record = stored(version, 2);
    EXPECT_EQ(record.version, version);
    EXPECT_FALSE(record.subjects.at(0).result.value().findings.empty());
    store_record(path_, record);
    EXPECT_EQ(json(load_record(path_)), json(record));
  }
}

TEST_F(Records, AreRefusedIfAnyByteIsChangedOrLost) {
  store_record(path_, stored(kRecordVersion, 2));
  const std::string whole = read_file(path_);
  for (std::size_t at = 0; at < whole.size(); at += 37) {
    std::string changed = whole;
    changed[at] ^= 1;
    for (const std::string& bytes : {changed, whole.substr(0, at)}) {
      replace_file(path_, bytes);
      ASSERT_THAT(error_of(load_record, path_), ::testing::HasSubstr(path_.string())) << at;
    }
  }
}

TEST_F(Records, NameTheSettingInWhichTwoRunsDiffer) {
  const ShardRecord first = stored(kRecordVersion, 1);
  ShardRecord second = stored(kRecordVersion, 2);
  EXPECT_EQ(difference(first, second, Builds::same), std::nullopt);
  second.subjects.at(0).build = "another";
  EXPECT_THAT(difference(first, second, Builds::same).value_or(""), ::testing::HasSubstr("the build of"));
  EXPECT_EQ(difference(first, second, Builds::any), std::nullopt);
  ++second.seed;
  EXPECT_THAT(difference(first, second, Builds::any).value_or(""), ::testing::HasSubstr("the seed"));
}

}  // namespace
}  // namespace attnfuzz::driver
