#include <gtest/gtest.h>

#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "server/store/record_codec.h"

namespace rondo::test {
namespace {

std::vector<std::pair<int32_t, float>> PairsOf(const std::vector<SampledToken>& tokens) {
  std::vector<std::pair<int32_t, float>> pairs;
  pairs.reserve(tokens.size());
  for (const SampledToken& token : tokens) pairs.emplace_back(token.id, token.log_probability);
  return pairs;
}

// To compare records without EncodeRecord, which would hide any field that it leaves out.
auto FieldsOf(const SessionRecord& record) {
  const Generation& generation = record.generation.value();
  return std::tuple(record.opening_request, record.first_epoch, record.epoch, record.kept,
                    record.saved_by_client, record.resumed_epoch, record.resumed_position,
                    record.recent_commits, record.oldest_commit, generation.request_id,
                    generation.request_digest, generation.epoch, generation.start,
                    PairsOf(generation.tokens), PairsOf(generation.top), generation.finish,
                    generation.seed, generation.stop_string);
}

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

TEST(RecordTest, ReadsWhatItWroteAndTellsANewerVersionFromDamage) {
  SessionRecord record{.opening_request = "open",
                       .first_epoch = Epoch{3},
                       .epoch = Epoch{4},
                       .kept = true,
                       .saved_by_client = true,
                       .resumed_epoch = Epoch{3},
                       .resumed_position = Position{6}};
  RememberCommit(record, Epoch{3}, "append", Position{7});
  record.generation = {
      .request_id = "generate",
      .request_digest = 77,
      .epoch = Epoch{4},
      .start = Position{8},
      .tokens = {{.id = 5, .log_probability = -1}},
      .top = {{.id = 9, .log_probability = -0.5}, {.id = 5, .log_probability = -1}},
      .finish = FinishReason::kContextFull,
      .seed = 11,
      .stop_string = "stop"};
  std::string bytes = EncodeRecord(record);

  const SessionRecord read = DecodeRecord(bytes).value();
  EXPECT_EQ(EncodeRecord(read), bytes);
  EXPECT_EQ(FieldsOf(read), FieldsOf(record));
  EXPECT_TRUE(RemembersCommit(read, Epoch{3}, "append", Position{7}));
  EXPECT_FALSE(RemembersCommit(read, Epoch{4}, "append", Position{7}));
  EXPECT_TRUE(absl::IsDataLoss(DecodeRecord("").status()));
  EXPECT_TRUE(absl::IsDataLoss(DecodeRecord(bytes.substr(0, bytes.size() - 1)).status()));
  ++bytes[0];
  EXPECT_TRUE(absl::IsUnimplemented(DecodeRecord(bytes).status()));
}

// The bytes follow the table in docs/formats.md.
TEST(RecordTest, ReadsEveryFieldOfVersionOne) {
  std::string bytes;
  const auto put = [&](auto... fields) {
    (bytes.append(reinterpret_cast<const char*>(&fields), sizeof(fields)), ...);
  };
  put(uint8_t{1}, 1, 'o', 3L, 5L, true, 4L, 9L, 2, 11L, 12L);
  put(1, 'g', 77L, 5L, 10L, 1, 42, -1.5F, uint8_t{2});
  const SessionRecord expected{.opening_request = "o",
                               .first_epoch = Epoch{3},
                               .epoch = Epoch{5},
                               .kept = true,
                               .saved_by_client = true,
                               .resumed_epoch = Epoch{4},
                               .resumed_position = Position{9},
                               .recent_commits = {11, 12},
                               .generation = Generation{.request_id = "g",
                                                        .request_digest = 77,
                                                        .epoch = Epoch{5},
                                                        .start = Position{10},
                                                        .tokens = {{42, -1.5}},
                                                        .finish = FinishReason::kLength}};
  EXPECT_EQ(FieldsOf(DecodeRecord(bytes).value()), FieldsOf(expected));
  EXPECT_TRUE(absl::IsDataLoss(DecodeRecord(bytes.substr(0, bytes.size() - 1)).status()));
}

}  // namespace
}  // namespace rondo::test
