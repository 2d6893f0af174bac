#include "server/rpc/packing.h"

#include <limits>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/cord.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/random_operator.h"

namespace rondo::test {
namespace {

using ::testing::HasSubstr;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The parameter is the number of helper threads.
class Packing : public ::testing::TestWithParam<unsigned> {
 protected:
  struct Packed {
    std::vector<std::byte> records;
    Append append;
  };

  // Splits each tensor's bytes into chunks that end in the middle of tokens and of elements.
  v1::SessionAppend RequestOf(const Tokens& tokens) const {
    constexpr size_t kChunk = 5001;
    v1::SessionAppend request;
    for (const InputTensor& input : model_.inputs) {
      const std::vector<std::byte> dense = tokens.Dense(input.role);
      const std::string_view bytes(reinterpret_cast<const char*>(dense.data()), dense.size());
      absl::Cord data;
      for (size_t at = 0; at < bytes.size(); at += kChunk) {
        data.Append(absl::Cord(bytes.substr(at, kChunk)));
      }
      v1::Tensor& tensor = *request.add_inputs();
      tensor.set_name(input.name);
      tensor.set_data(data);
    }
    return request;
  }

  std::vector<Packed> Pack(const std::vector<Tokens>& appends, bool has_room = true) {
    std::vector<v1::SessionAppend> requests(appends.size());
    std::vector<Packed> packed(appends.size());
    std::vector<HostPacking> packings;
    for (size_t index = 0; index < appends.size(); ++index) {
      requests[index] = RequestOf(appends[index]);
      auto& [records, append] = packed[index];
      records = Tokens(spec_, appends[index].count(), 999).records();  // For their padding.
      append.tokens = appends[index].count();
      packings.push_back({model_, requests[index], has_room ? records.data() : nullptr, append});
    }
    PackInputs(packings, helpers_);
    return packed;
  }

  void ExpectWhole(const Packed& packed, const Tokens& tokens) const {
    EXPECT_FALSE(packed.append.refusal);
    EXPECT_TRUE(packed.records == tokens.records()) << tokens.count() << " tokens";
  }

  // A record is over 8 KiB, so 200 tokens are many pieces.
  const OperatorSpec spec_ = MakeSpec(Family::kKda, DType::kBf16, 32, 32, 32, 32);
  const Model model_{"kda", RandomOperator(spec_, 1)};
  TaskPool helpers_{"test", GetParam()};
};

TEST_P(Packing, EveryTokenOfEveryAppendLandsInItsRecord) {
  std::vector<Tokens> appends;
  for (const int count : {1, 200, 0, 15, 16, 31}) appends.emplace_back(spec_, count, count);
  const std::vector<Packed> packed = Pack(appends);
  for (size_t index = 0; index < appends.size(); ++index) {
    ExpectWhole(packed[index], appends[index]);
  }
}

TEST_P(Packing, AnAppendIsRefusedForItsEarliestBadValueAndOthersAreNot) {
  std::vector<Tokens> appends(4, Tokens(spec_, 200, 1));
  for (int token = 77; token < 200; ++token) appends[0].Set(Role::kValue, token, 5, kInfinity);
  appends[2].Set(Role::kKey, 199, 1023, -kInfinity);

  const std::vector<Packed> packed = Pack(appends);
  EXPECT_THAT(packed[0].append.refusal.value_or(Refusal{}).message,
              HasSubstr("'v' has inf at token 77, element 5,"));
  EXPECT_THAT(packed[2].append.refusal.value_or(Refusal{}).message,
              HasSubstr("'k' has -inf at token 199, element 1023,"));
  ExpectWhole(packed[1], appends[1]);
  ExpectWhole(packed[3], appends[3]);
}

TEST_P(Packing, ADigestDependsOnEveryValueAndItsPlaceAndOnNothingElse) {
  std::vector<Tokens> appends(5, Tokens(spec_, 200, 1));
  appends[2].Set(Role::kKey, 199, 1023, 77);
  appends[3].Set(Role::kKey, 198, 1023, 77);
  appends[4].Set(Role::kValue, 199, 1023, 77);
  std::set<uint64_t> digests;
  for (const bool has_room : {true, false}) {
    for (const Packed& packed : Pack(appends, has_room)) digests.insert(packed.append.input_digest);
  }
  EXPECT_EQ(digests.size(), 4);
}

TEST_P(Packing, OnlyAValueThatCanOverflowAStateIsOutsized) {
  std::vector<Tokens> appends(3, Tokens(spec_, 200, 1));
  appends[1].Set(Role::kGate, 3, 5, -1e30);
  appends[2].Set(Role::kValue, 3, 5, -1e20);
  const std::vector<Packed> packed = Pack(appends);
  EXPECT_FALSE(packed[0].append.outsized);
  EXPECT_FALSE(packed[1].append.outsized);
  EXPECT_TRUE(packed[2].append.outsized);
}

INSTANTIATE_TEST_SUITE_P(Helpers, Packing, ::testing::Values(0, 3));

}  // namespace
}  // namespace rondo::test
