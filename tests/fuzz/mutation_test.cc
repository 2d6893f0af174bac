#include <cstdint>
#include <iterator>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "gtest/gtest.h"
#include "tests/fuzz/fuzzer.h"

namespace rondo::fuzz {
namespace {

using namespace std::string_view_literals;

// Edges of JSON's numbers, of varints and of floats.
constexpr std::string_view kTokens[] = {"0",
                                        "-1",
                                        "1e9",
                                        "4294967296",
                                        "9223372036854775807",
                                        "[]",
                                        "null",
                                        "\\u0000",
                                        "\0"sv,
                                        "\xff\xff\xff\xff\x07",
                                        "\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01",
                                        "\x80\x7f",
                                        "\xc0\xff"};

void Mutate(std::string& input, std::string_view other, std::mt19937& random) {
  const auto below = [&](size_t limit) { return random() % (limit + 1); };
  const size_t at = below(input.size());
  const std::string_view text = below(1) == 0 ? kTokens[below(std::size(kTokens) - 1)]
                                              : other.substr(below(other.size()), 1 + below(8));
  switch (below(5)) {
    case 0:
      input.erase(at, below(1) == 0 ? 1 + below(8) : std::string::npos);
      break;
    case 1:
      input.insert(at, text);
      break;
    case 2:
    case 3:  // Lengths stay valid, so these reach furthest.
      input.replace(at, text.size(), text);
      break;
    default:
      if (at < input.size()) input[at] ^= 1 << below(7);
  }
}

void Try(const std::string& input) {
  // With no room to spare, so that ASan sees a read past the end.
  const std::vector<uint8_t> bytes(input.begin(), input.end());
  LLVMFuzzerTestOneInput(bytes.data(), bytes.size());
}

TEST(Fuzzer, SurvivesMutationsOfItsSeeds) {
  const std::vector<std::string> seeds = Seeds();
  for (const std::string& seed : seeds) Try(seed);
  ASSERT_EQ(accepted, seeds.size());

  constexpr int kRuns = 10'000;
  std::mt19937 random(1);
  accepted = 0;
  for (int run = 0; run < kRuns; ++run) {
    std::string input = seeds[run % seeds.size()];
    do {
      Mutate(input, seeds[random() % seeds.size()], random);
    } while (random() % 2 == 0);
    Try(input);
  }
  EXPECT_GT(accepted, kRuns / 100);
  EXPECT_LT(accepted, kRuns);
}

}  // namespace
}  // namespace rondo::fuzz
