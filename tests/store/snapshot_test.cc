#include "server/store/snapshot.h"

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_replace.h"
#include "gmock/gmock.h"
#include "server/store/snapshot_decoder.h"
#include "tests/e2e/harness/temporary_folder.h"
#include "tests/support/test_main.h"

namespace rondo {
namespace {

using absl::StatusCode;
using safetensors::Tensors;
using testing::HasSubstr;

// Not in the order of the names, which is how other programs arrange a file.
const SnapshotLayout kLayout = {"f00d", {{"z", {2, 3}}, {"a", {5}}}};
const std::vector<float> kState = {0, 0.5, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5};
const std::span<const std::byte> kBytes = std::as_bytes(std::span(kState));
const Tensors kTensors = {{"z", {DType::kFp32, {2, 3}, kBytes.first(24)}},
                          {"a", {DType::kFp32, {5}, kBytes.last(20)}}};

std::string Text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

std::string Encode(const SnapshotLayout& layout = kLayout) {
  return SnapshotEncoder(layout, {77}, kBytes).header() + Text(kBytes);
}

std::string Bare(const Tensors& tensors) {
  std::string file = safetensors::FormatHeader(tensors, {{"format", "pt"}}).value();
  for (const auto& [name, tensor] : tensors) file += Text(tensor.data);
  return file;
}

struct Decoded {
  bool operator==(const Decoded&) const = default;

  uint64_t position = 0;
  std::vector<float> state = std::vector<float>(kState.size(), -1);
};

absl::StatusOr<Decoded> Decode(std::string_view file, size_t piece_bytes = SIZE_MAX) {
  Decoded decoded;
  SnapshotDecoder decoder(kLayout, std::as_writable_bytes(std::span(decoded.state)));
  while (!file.empty()) {
    const std::string_view piece = file.substr(0, piece_bytes);
    std::span<const std::byte> unread = std::as_bytes(std::span(piece));
    ABSL_RETURN_IF_ERROR(decoder.Feed(unread));
    ABSL_RETURN_IF_ERROR(decoder.Feed(unread));  // With nothing left.
    file.remove_prefix(piece.size());
  }
  ABSL_RETURN_IF_ERROR(decoder.Finish());
  decoded.position = decoder.position().value();
  return decoded;
}

TEST(Snapshot, DecodesFromPiecesOfEverySize) {
  const std::string file = Encode();
  for (size_t piece_bytes = 1; piece_bytes <= file.size(); ++piece_bytes) {
    ASSERT_EQ(Decode(file, piece_bytes).value(), Decoded(77, kState)) << piece_bytes;
  }
}

// Python's safetensors wrote this file by the rules of docs/formats.md. It must never change.
TEST(Snapshot, ReadsVersionOneAsDocumented) {
  const std::string file = test::ReadFile(test::DataFolder() / "state/python-v1.safetensors");
  EXPECT_EQ(Decode(file).value(), Decoded(77, kState));
}

TEST(Snapshot, AFileWithoutRondosMetadataIsAtPositionZero) {
  EXPECT_EQ(Decode(Bare(kTensors), 7).value(), Decoded(0, kState));
}

TEST(Snapshot, NamesWhatIsWrong) {
  const auto edited = [](std::string_view from, std::string_view to) {
    return absl::StrReplaceAll(Encode(), {{from, to}});
  };
  const auto with = [](const std::string& name, const safetensors::Tensor& tensor) {
    Tensors tensors = kTensors;
    tensors[name] = tensor;
    return Bare(tensors);
  };
  const struct {
    std::string file;
    StatusCode code;
    std::string cause;
  } cases[] = {
      {"", StatusCode::kDataLoss, "truncated"},
      {Encode().substr(0, Encode().size() - 3), StatusCode::kDataLoss, "lacks 3 of its 44 bytes"},
      {Encode() + "x", StatusCode::kDataLoss, "follow the last tensor"},
      {"a text file", StatusCode::kDataLoss, "not a safetensors file"},
      {edited(R"("77")", R"("78")"), StatusCode::kDataLoss, "metadata does not match"},
      {edited(Text(kBytes.last(4)), "oops"), StatusCode::kDataLoss, "data does not match"},
      {edited(R"("1")", R"("2")"), StatusCode::kUnimplemented, "newer format: version 2"},
      {Encode({"beef", kLayout.tensors}), StatusCode::kFailedPrecondition, "another model"},
      {Bare({*kTensors.begin()}), StatusCode::kInvalidArgument, "'z' is missing"},
      {with("z", {DType::kFp32, {3, 2}, kBytes.first(24)}), StatusCode::kInvalidArgument,
       "[3, 2], not [2, 3]"},
      {with("z", {DType::kBf16, {2, 3}, kBytes.first(12)}), StatusCode::kInvalidArgument, "BF16"},
      {with(std::string(9999, '\n'), {DType::kFp32, {0}}), StatusCode::kInvalidArgument,
       R"(\n...' is not part)"},
  };
  for (const auto& [file, code, cause] : cases) {
    const absl::Status status = Decode(file).status();
    EXPECT_EQ(status.code(), code) << status;
    EXPECT_THAT(status.message(), HasSubstr(cause));
  }
}

TEST(Snapshot, NoTruncationOrFlippedBitGivesAnotherState) {
  const std::string good = Encode();
  for (size_t index = 0; index < good.size(); ++index) {
    EXPECT_THAT(Decode(good.substr(0, index)).status().message(), HasSubstr("truncated"));
    for (int bit = 0; bit < 8; ++bit) {
      std::string damaged = good;
      damaged[index] ^= 1 << bit;
      // The padding after the JSON is not covered, and means nothing.
      const absl::StatusOr<Decoded> decoded = Decode(damaged);
      EXPECT_TRUE(!decoded.ok() || *decoded == Decoded(77, kState)) << index << " " << bit;
    }
  }
}

}  // namespace
}  // namespace rondo
