#include "server/store/tombstone_log.h"

#include <future>

#include "tests/store/folder_fixture.h"

namespace rondo::test {
namespace {

using testing::ElementsAre;

class Tombstones : public testing::Test {
 protected:
  static constexpr int64_t kLimit = 4;

  // One run of a server with that model, in which these sessions end. Returns the ids that it
  // found.
  std::vector<std::string> RunWith(const std::vector<std::string>& closed,
                                   const std::string& model = "m") {
    found_.clear();
    TombstoneLog log(folder_.path(), {{model, "f00d"}}, kLimit, found_);
    for (const std::string& id : closed) log.Append({{{0, id}, "open", Reason::kSessionClosed}});
    std::vector<std::string> ids;
    ids.reserve(found_.size());
    for (const Tombstone& tombstone : found_) ids.push_back(tombstone.key.id);
    return ids;
  }

  const TemporaryFolder folder_;
  std::vector<Tombstone> found_;
};

TEST_F(Tombstones, AreReadBackEvenIfTheModelsAreReordered) {
  const SessionKey key{.model = 1, .id = std::string("a\0\xff", 3), .owner = "owner"};
  TombstoneLog(folder_.path(), {{"other", "beef"}, {"m", "f00d"}}, kLimit, found_)
      .Append({{key, "open", Reason::kSessionExpired, Epoch{9}}});
  RunWith({});
  EXPECT_THAT(found_, ElementsAre(testing::FieldsAre(SessionKey{0, key.id, key.owner}, "open",
                                                     Reason::kSessionExpired, Epoch{9})));
}

TEST_F(Tombstones, AWaiterIsCalledOnceTheEntriesBeforeItAreInTheFile) {
  TombstoneLog log(folder_.path(), {{"m", "f00d"}}, /*limit=*/1000, found_);
  uintmax_t before = 0;
  for (int index = 0; index < 100; ++index) {
    std::promise<uintmax_t> size;
    std::future<uintmax_t> after = size.get_future();
    log.Append({{{0, std::to_string(index)}, "open", Reason::kSessionLost}});
    log.AfterWriting([this, size = std::move(size)]() mutable {
      size.set_value(std::filesystem::file_size(folder_ / "tombstones"));
    });
    const uintmax_t now = after.get();
    ASSERT_GT(now, before);
    before = now;
  }
}

TEST_F(Tombstones, ATornEntryLosesOnlyItself) {
  RunWith({"a", "b"});
  const std::string file = folder_ / "tombstones";
  std::filesystem::resize_file(file, std::filesystem::file_size(file) - 3);
  EXPECT_THAT(RunWith({"c"}), ElementsAre("a"));
  EXPECT_THAT(RunWith({}), ElementsAre("a", "c"));
}

TEST_F(Tombstones, TheLogKeepsTheLatestAndThoseOfAbsentModels) {
  RunWith({"of another model"}, "other");
  for (int run = 0; run < 20; ++run) RunWith({std::to_string(run)});
  EXPECT_LE(std::ssize(RunWith({})), 4 * kLimit);
  RunWith({"a", "b", "c", "d", "e", "f", "g", "h"});
  EXPECT_THAT(RunWith({}), ElementsAre("e", "f", "g", "h"));
  EXPECT_THAT(RunWith({}, "other"), ElementsAre("of another model"));
}

TEST_F(Tombstones, ShortLivedSessionsDoNotCrowdOutOneThatIsStillOpen) {
  std::vector<Tombstone> entries = {{{0, "open"}, "open", Reason::kSessionLost}};
  for (int index = 0; index < 20; ++index) {
    for (const Reason why : {Reason::kSessionLost, Reason::kSessionClosed}) {
      entries.push_back({{0, std::to_string(index)}, "open", why});
    }
  }
  TombstoneLog(folder_.path(), {{"m", "f00d"}}, kLimit, found_).Append(entries);
  EXPECT_THAT(RunWith({}), ElementsAre("open", "16", "17", "18", "19"));
  EXPECT_EQ(found_.back().why, Reason::kSessionClosed);
}

}  // namespace
}  // namespace rondo::test
