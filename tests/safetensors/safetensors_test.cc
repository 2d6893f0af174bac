#include "safetensors/safetensors.h"

#include <sys/stat.h>

#include <cstdint>
#include <filesystem>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "gmock/gmock.h"
#include "safetensors/header.h"
#include "tests/e2e/harness/temporary_folder.h"
#include "tests/support/test_main.h"

namespace rondo::safetensors {
namespace {

namespace fs = std::filesystem;
using test::ReadFile;
using test::WriteFile;
using testing::AllOf;
using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::HasSubstr;

std::span<const std::byte> Bytes(std::string_view text) { return std::as_bytes(std::span(text)); }

std::string Compose(const std::string& json, size_t data_bytes) {
  const uint64_t length = json.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + json +
         std::string(data_bytes, 'x');
}

class Safetensors : public testing::Test {
 protected:
  int64_t CountFiles() const { return std::distance(fs::directory_iterator(folder_.path()), {}); }

  const test::TemporaryFolder folder_;
  const std::string path_ = folder_ / "file.safetensors";
  const Tensors tensors_ = {{"empty", {DType::kFp16, {0, 3}, {}}},
                            {"ids", {ElementType::Int32(), {2}, Bytes("12345678")}},
                            {"long", {ElementType::Int64(), {1}, Bytes("87654321")}},
                            {"odd \"é\"", {DType::kBf16, {3, 1}, Bytes("abcdef")}},
                            {"scalar", {DType::kFp32, {}, Bytes("wxyz")}}};
};

TEST_F(Safetensors, ReadsWhatItWrote) {
  const Metadata metadata = {{"position", "7"}};
  ASSERT_EQ(Write(path_, tensors_, metadata), absl::OkStatus());
  const File file = File::Open(path_).value();
  EXPECT_EQ(file.metadata(), metadata);
  EXPECT_EQ(file.tensors().size(), tensors_.size());
  for (const auto& [name, expected] : tensors_) {
    const Tensor got = file.Find(name).value();
    EXPECT_EQ(got.dtype, expected.dtype);
    EXPECT_EQ(got.shape, expected.shape);
    EXPECT_THAT(got.data, ElementsAreArray(expected.data));
  }
  EXPECT_THAT(file.Find("other").status().message(),
              AllOf(HasSubstr(path_), HasSubstr("'other'"), HasSubstr("scalar")));
}

TEST_F(Safetensors, ReadsAFileOfThePythonLibrary) {
  const File file = File::Open(test::DataFolder() / "vectors/kda/input.safetensors").value();
  EXPECT_EQ(file.tensors().size(), 5);
  EXPECT_EQ(file.Find("v").value().dtype, DType::kBf16);
  EXPECT_THAT(file.Find("v").value().shape, ElementsAre(83, 2, 128));
}

TEST_F(Safetensors, ReadsTypesThatRondoDoesNotComputeWith) {
  const std::vector<std::pair<std::string, int>> bytes_of_four = {
      {"F4", 2},  {"F6_E3M2", 3}, {"BOOL", 4}, {"F8_E4M3", 4},
      {"I16", 8}, {"U32", 16},    {"F64", 32}, {"C64", 32}};
  for (const auto& [name, bytes] : bytes_of_four) {
    WriteFile(path_, Compose(R"({"t":{"dtype":")" + name + R"(","shape":[4],"data_offsets":[0,)" +
                                 std::to_string(bytes) + "]}}",
                             bytes));
    const ElementType type = File::Open(path_).value().Find("t").value().dtype;
    EXPECT_EQ(type.name(), name);
    EXPECT_EQ(type.AsDType(), std::nullopt);
  }
}

TEST_F(Safetensors, NamesTheFileAndTheFault) {
  const auto tensor = [](const std::string& shape, const std::string& offsets) {
    return R"({"dtype":"F32","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}";
  };
  const auto one = [](const std::string& entry) { return Compose(R"({"t":)" + entry + "}", 8); };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "empty"},
      {"short", "too short"},
      {std::string(16, '\xff'), "claims a header"},
      {Compose("{", 0), "JSON"},
      {Compose("{} x", 0), "JSON"},
      {Compose("{\"\xff\":3}", 0), "JSON"},
      {Compose(std::string(100'000, '[') + std::string(100'000, ']'), 0), "nested"},
      {Compose("[" + std::string(5'000'000, ','), 0), "values"},
      {Compose(R"({"\"[[[[[[[[[[[[[[[[[[[[":3})", 0), "no dtype"},
      {Compose(R"({"__metadata__":{"a":1}})", 0), "__metadata__"},
      {one("3"), "no dtype"},
      {one(R"({"dtype":"I63","shape":[1],"data_offsets":[0,8]})"), "I63"},
      {one(R"({"dtype":"F4","shape":[17],"data_offsets":[0,8]})"), "F4 [17]"},
      {one(tensor("[-2]", "[0,8]")), "shape"},
      {one(tensor("[2.0]", "[0,8]")), "shape"},
      {one(tensor("[18446744073709551615]", "[0,8]")), "shape"},
      {one(tensor("[3]", "[0,8]")), "8 bytes"},
      {one(tensor("[4611686018427387906]", "[0,8]")), "8 bytes"},
      {one(tensor("[2]", "[8,0]")), "data_offsets"},
      {one(tensor("[2]", "[0]")), "data_offsets"},
      {one(tensor("[3]", "[0,12]")), "truncated in tensor 't'"},
      {one(tensor("[1]", "[0,4]")), "follow the last"},
      {one(tensor("[1]", "[4,8]")), "gap"},
      {one(tensor("[2]", "[0,8]") + R"(,"u":)" + tensor("[1]", "[4,8]")), "overlap"},
  };
  for (const auto& [bytes, fault] : cases) {
    WriteFile(path_, bytes);
    const absl::Status status = File::Open(path_).status();
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << status;
    EXPECT_THAT(status.message(), AllOf(HasSubstr(path_), HasSubstr(fault)));
  }
}

TEST_F(Safetensors, RefusesWhatIsNotAFile) {
  EXPECT_TRUE(absl::IsNotFound(File::Open(path_).status()));
  ASSERT_EQ(mkfifo(path_.c_str(), S_IRWXU), 0);
  EXPECT_THAT(File::Open(path_).status().message(), HasSubstr("not a regular file"));
  EXPECT_THAT(File::Open(folder_.path()).status().message(), HasSubstr("not a regular file"));
}

TEST_F(Safetensors, DamagedFilesNeverYieldBytesFromOutside) {
  ASSERT_EQ(Write(path_, tensors_, {{"key", "value"}}), absl::OkStatus());
  const std::string good = ReadFile(path_);
  for (size_t size = 0; size < good.size(); ++size)
    EXPECT_FALSE(Parse(Bytes(good).first(size)).ok());

  int accepted = 0;
  for (int seed = 0; seed < 5000; ++seed) {
    std::mt19937 random(seed);
    std::string damaged = good;
    damaged[random() % good.size()] = good[random() % good.size()];
    const std::span<const std::byte> file = Bytes(damaged);
    const absl::StatusOr<Contents> contents = Parse(file);
    if (!contents.ok()) continue;
    ++accepted;
    for (const auto& [name, tensor] : contents->tensors) {
      EXPECT_TRUE(tensor.data.data() >= file.data() &&
                  tensor.data.data() + tensor.data.size() <= file.data() + file.size());
    }
  }
  EXPECT_GT(accepted, 0);
}

TEST_F(Safetensors, OnlyASuccessfulCommitReplacesAFile) {
  WriteFile(path_, "precious");
  fs::permissions(path_, fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_TRUE(Writer::Create(path_, 1 << 20).ok());
  EXPECT_THAT(Write(path_, {{"t", {DType::kFp32, {2}, Bytes("four")}}}).message(),
              HasSubstr("'t'"));
  EXPECT_FALSE(Writer::Create(path_, int64_t{1} << 62).ok());
  EXPECT_EQ(ReadFile(path_), "precious");
  EXPECT_EQ(CountFiles(), 1);

  ASSERT_EQ(Writer::Create(path_, 1 << 20).value().Commit(tensors_), absl::OkStatus());
  EXPECT_TRUE(File::Open(path_).ok());
  EXPECT_EQ(fs::status(path_).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(CountFiles(), 1);
}

TEST_F(Safetensors, WritesThroughALink) {
  WriteFile(path_, "old");
  fs::create_symlink(path_, folder_ / "link");
  ASSERT_EQ(Write(folder_ / "link", tensors_), absl::OkStatus());
  EXPECT_TRUE(fs::is_symlink(folder_ / "link"));
  EXPECT_TRUE(File::Open(path_).ok());
}

TEST_F(Safetensors, UnwritablePathsFailBeforeAnyWork) {
  for (const std::string& path :
       {folder_ / "absent/file", folder_.path().string(), std::string()}) {
    EXPECT_THAT(Writer::Create(path).status().message(), HasSubstr("cannot write " + path));
  }
}

}  // namespace
}  // namespace rondo::safetensors
