#include "server/rpc/wire.h"

#include <string>

#include "absl/strings/ascii.h"
#include "gmock/gmock.h"
#include "server/rpc/append_codec.h"

namespace rondo {
namespace {

using testing::HasSubstr;

constexpr Limits kLimits{.max_message_bytes = 4096, .max_appends_per_message = 2};

std::optional<Refusal> DecodeBytes(const std::string& wire) {
  grpc::Slice slice(wire);
  grpc::ByteBuffer bytes(&slice, 1);
  v1::AppendRequest request;
  std::optional<Refusal> refusal = Decode(kLimits, bytes, request);
  EXPECT_TRUE(refusal || request.ByteSizeLong() == wire.size());
  return refusal;
}

std::string Message(int appends, int tensors_each, int tensor_bytes) {
  v1::AppendRequest request;
  while (request.appends_size() < appends) {
    v1::SessionAppend& append = *request.add_appends();
    append.set_session("id");
    while (append.inputs_size() < tensors_each) {
      append.add_inputs()->set_data(std::string(tensor_bytes, '\n'));  // The tag of an append.
    }
  }
  return request.SerializeAsString();
}

TEST(WireTest, EveryReasonKeepsItsName) {
  for (int value = 0; value < kNumReasons; ++value) {
    const auto reason = static_cast<Reason>(value);
    EXPECT_EQ(v1::Reason_Name(ToWire(reason)), "REASON_" + absl::AsciiStrToUpper(NameOf(reason)));
  }
}

TEST(DecodeTest, AcceptsMessagesWithinTheLimits) {
  EXPECT_FALSE(DecodeBytes(""));
  EXPECT_FALSE(DecodeBytes(Message(2, 5, 300)));
}

TEST(DecodeTest, NamesTheLimitThatAMessageExceeds) {
  EXPECT_THAT(DecodeBytes(Message(1, 1, 4096)).value().message, HasSubstr("max_message_bytes"));
  EXPECT_THAT(DecodeBytes(Message(3, 1, 1)).value().message, HasSubstr("3 appends"));
  EXPECT_THAT(DecodeBytes(Message(2, 500, 0)).value().message, HasSubstr("1000 tensors"));
}

TEST(DecodeTest, CountsPastUnknownFieldsOfEveryWireType) {
  // Field 15 as a varint, 8 bytes, a string, a group around a varint, and 4 bytes.
  const std::string unknown =
      "\x78\x81\x01"
      "y12345678"
      "z\x02\n\n"
      "{\x78\x01|"
      "}1234";
  EXPECT_FALSE(DecodeBytes(unknown + Message(2, 5, 300)));
  EXPECT_THAT(DecodeBytes(unknown + Message(3, 1, 1)).value().message, HasSubstr("3 appends"));
}

TEST(DecodeTest, RefusesEveryTruncationAndBadText) {
  std::string wire = Message(1, 2, 200);
  for (size_t size = 1; size < wire.size(); ++size) {
    EXPECT_EQ(DecodeBytes(wire.substr(0, size)).value().reason, Reason::kBadRequest) << size;
  }
  wire[wire.find("id")] = '\xff';
  EXPECT_THAT(DecodeBytes(wire).value().message, HasSubstr("UTF-8"));
}

}  // namespace
}  // namespace rondo
