#include <gtest/gtest.h>

#include "server/engine/record_codec.h"

namespace rondo::test {
namespace {

TEST(RecordTest, GoesOnForgettingTheOldestCommitAfterItIsReadBack) {
  SessionRecord record{.first_epoch = Epoch{1}, .epoch = Epoch{1}};
  for (size_t commit = 0; commit < kRecentCommits + 10; ++commit) {
    if (commit == kRecentCommits + 5) record = DecodeRecord(EncodeRecord(record)).value();
    RememberCommit(record, Epoch{1}, "append", Position{commit});
  }
  for (size_t commit = 0; commit < kRecentCommits + 10; ++commit) {
    EXPECT_EQ(RemembersCommit(record, Epoch{1}, "append", Position{commit}), commit >= 10);
  }
}

TEST(RecordTest, ReadsWhatItWroteAndNothingCutShortOrNewer) {
  SessionRecord record{.opening_request = "open", .first_epoch = Epoch{3}, .epoch = Epoch{4}};
  RememberCommit(record, Epoch{3}, "append", Position{7});
  const size_t without_generation = EncodeRecord(record).size();
  record.generation = {.request_id = "generate", .tokens = {{.id = 5, .log_probability = -1}}};
  std::string bytes = EncodeRecord(record);

  const SessionRecord read = DecodeRecord(bytes).value();
  EXPECT_EQ(EncodeRecord(read), bytes);
  EXPECT_TRUE(RemembersCommit(read, Epoch{3}, "append", Position{7}));
  EXPECT_FALSE(RemembersCommit(read, Epoch{4}, "append", Position{7}));
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_EQ(DecodeRecord(bytes.substr(0, size)).has_value(), size == without_generation) << size;
  }
  ++bytes[0];
  EXPECT_FALSE(DecodeRecord(bytes));
}

}  // namespace
}  // namespace rondo::test
