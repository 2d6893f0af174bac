#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <memory>
#include <random>
#include <string>
#include <vector>

#include "server/text/stop_strings.h"
#include "server/text/token_table.h"
#include "server/text/utf8_masks.h"
#include "utf8_validity.h"

namespace rondo::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(TokenTable, ReadsAByteLevelTokenizer) {
  const std::string json =
      "\xEF\xBB\xBF"
      R"({
    "decoder": {"type": "ByteLevel"},
    "model": {"vocab": {"Ġa": 0, "ĊĀ": 1, "Ã": 2, "ġŃ": 3, "beyond": 7, "odd": "8"}},
    "added_tokens": [{"id": 5, "content": "<é>", "special": true}, {"id": 4, "content": "<t>"},
                     {"id": 9, "content": "<far>", "special": true}]})";
  const TokenTable table = TokenTable::Parse(json, 7).value();
  EXPECT_THAT(table.bytes(),
              ElementsAre(" a", std::string("\n\0", 2), "\xC3", "\x7F\xAD", "<t>", "<é>", ""));
  EXPECT_THAT(table.special_ids(), ElementsAre(5));
}

TEST(TokenTable, ReadsASentencePieceTokenizer) {
  const std::string model = R"("model": {"vocab": [["▁a▁", 0], ["<0x0A>", 0], ["<0xZZ>", 0]]}})";
  const std::string with_bytes = R"({"decoder": {"type": "Sequence", "decoders": [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
    {"type": "Fuse"}, {"type": "Strip"}]},)";
  EXPECT_THAT(TokenTable::Parse(with_bytes + model, 3).value().bytes(),
              ElementsAre(" a ", "\n", "<0xZZ>"));
  const std::string without = R"({"decoder": {"type": "Metaspace", "replacement": "▁"},)";
  EXPECT_THAT(TokenTable::Parse(without + model, 2).value().bytes(), ElementsAre(" a ", "<0x0A>"));
}

TEST(TokenTable, NamesWhatIsWrong) {
  const auto error = [](const std::string& json) {
    return std::string(TokenTable::Parse(json, 4).status().message());
  };
  EXPECT_THAT(error(std::string(1'000'000, '[')), HasSubstr("not JSON"));
  EXPECT_THAT(error(R"({"decoder": {"type": "WordPiece"}})"), HasSubstr("decoder"));
  EXPECT_THAT(error(R"({"decoder": {"type": "ByteLevel"}, "model": 1})"), HasSubstr("vocabulary"));
}

TEST(Utf8, AcceptsExactlyWhatAValidatorAccepts) {
  // The bytes at either end of each range that UTF-8 tells apart.
  const std::string edges =
      "\x7f\x80\x8f\x90\x9f\xa0\xbf\xc1\xc2\xdf\xe0\xe1\xec\xed\xee\xef"
      "\xf0\xf1\xf3\xf4\xf5";
  for (const char first : edges) {
    for (const char second : edges) {
      for (const char* rest : {"", "\x80", "\xbf\x80", "\x80z", "z"}) {
        const std::string text = std::string{first, second} + rest;
        EXPECT_EQ(Advance(Utf8State::kBetween, text) == Utf8State::kBetween,
                  utf8_range::IsStructurallyValid(text))
            << testing::PrintToString(text);
      }
    }
  }
}

TEST(StopStrings, AgreeWithASearchOfTheWholeText) {
  std::mt19937 random(1);
  const auto word = [&](size_t least, size_t most) {
    std::string text(least + random() % (most - least + 1), 'a');
    for (char& letter : text) letter = "ab"[random() % 2];
    return text;
  };
  for (int round = 0; round < 200; ++round) {
    std::vector<std::string> bytes(8);
    for (std::string& token : bytes) token = word(0, 5);
    const std::vector<std::string> strings = {word(1, 7), word(3, 7), word(3, 7)};
    const StopStrings stops(std::make_shared<TokenTable>(bytes, std::vector<int32_t>()), strings);
    std::string text;
    std::string tail;
    for (int step = 0; step < 30; ++step) {
      const auto id = static_cast<int32_t>(random() % bytes.size());
      std::string expected;
      for (const char letter : bytes[id]) {
        text += letter;
        if (!expected.empty()) continue;
        for (const std::string& string : strings) {
          if (text.ends_with(string) && string.size() > expected.size()) expected = string;
        }
      }
      ASSERT_EQ(stops.Add(id, tail), expected) << text;
    }
  }
}

}  // namespace
}  // namespace rondo::test
