// Snapshots and state folders of a model with pages.
#include <csignal>
#include <limits>
#include <span>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_replace.h"
#include "kernels/page.h"
#include "server/store/snapshot_decoder.h"
#include "tests/store/folder_fixture.h"
#include "tests/store/paged_program.h"

namespace rondo::test {
namespace {

using testing::HasSubstr;

StoredModel Hybrid(DType dtype = DType::kBf16) {
  return {
      "m", "f00d",
      PagedProgram(dtype, {{.key_heads = 2, .head_dim = 32}, {.key_heads = 1, .head_dim = 48}})};
}

// A state whose values are exact in every dtype. Rows past the last token hold `stale`. Tokens from
// `fork` on get other values, as if the session had been rolled back to there and gone another way.
struct PagedState {
  PagedState(const StoredModel& model, const SessionFile& session, float stale = 0,
             int64_t fork = std::numeric_limits<int64_t>::max())
      : slot(StateBytes(model.program, session.draft_tokens), std::byte{1}) {
    const PageLayout layout = model.Layout(0).pages;
    const auto position = static_cast<int64_t>(session.position);
    for (int64_t first = 0; first < position; first += kPageTokens) {
      Bytes& page = pages.emplace_back(layout.bytes());
      int64_t element = 0;
      for (const AttentionSpec& layer : layout.layers) {
        for (int row = 0; row < 2 * layer.key_heads * kPageTokens; ++row) {
          const int64_t token = first + row % kPageTokens;
          for (int column = 0; column < layer.head_dim; ++column, ++element) {
            const auto value = static_cast<float>(1 + (token + element + (token >= fork)) % 101);
            StoreElement(layout.dtype, token < position ? value : stale, page.data(), element);
          }
        }
      }
    }
  }

  bool operator==(const PagedState&) const = default;

  std::vector<std::byte*> Range(int64_t first, int64_t end) {
    std::vector<std::byte*> range;
    for (int64_t index = first; index < end; ++index) range.push_back(pages[index].data());
    return range;
  }

  void Scramble() {
    slot.assign(slot.size(), std::byte{0xff});
    for (Bytes& page : pages) page.assign(page.size(), std::byte{0xff});
  }

  Bytes slot;
  std::vector<Bytes> pages;
};

constexpr float kStale = std::numeric_limits<float>::quiet_NaN();

std::string SnapshotOf(const StoredModel& model, uint64_t position, PagedState state) {
  SnapshotEncoder encoder(model.Layout(0), {position}, state.slot);
  std::string file = encoder.header();
  const auto append = [&](const Bytes& bytes) {
    file.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  };
  append(state.slot);
  for (Bytes& page : state.pages) {
    encoder.AddPage(page.data());
    append(page);
  }
  return file + encoder.Trailer();
}

std::string SnapshotAt(uint64_t position, const StoredModel& model = Hybrid()) {
  return SnapshotOf(model, position, {model, MakeSession("", position), kStale});
}

absl::StatusOr<PagedState> DecodePaged(std::string_view file, const StoredModel& model = Hybrid(),
                                       size_t piece_bytes = 5000) {
  PagedState state(model, MakeSession("", 0));
  state.Scramble();
  SnapshotDecoder decoder(model.Layout(0), state.slot);
  for (size_t at = 0; at < file.size(); at += piece_bytes) {
    std::span<const std::byte> unread = std::as_bytes(std::span(file.substr(at, piece_bytes)));
    ABSL_RETURN_IF_ERROR(decoder.Feed(unread));
    while (!unread.empty()) {
      decoder.GiveRoom(state.pages.emplace_back(model.Layout(0).pages.bytes()).data());
      ABSL_RETURN_IF_ERROR(decoder.Feed(unread));
    }
  }
  ABSL_RETURN_IF_ERROR(decoder.Finish());
  return state;
}

TEST(PagedSnapshot, IsOneSafetensorsFileWithZerosPastTheLastToken) {
  for (const uint64_t position : {0, 1, 63, 64, 65, 200}) {
    const std::string file = SnapshotAt(position);
    const PagedState expected(Hybrid(), MakeSession("", position));
    EXPECT_TRUE(file == SnapshotOf(Hybrid(), position, expected)) << position;
    const safetensors::Contents contents =
        safetensors::Parse(std::as_bytes(std::span(file))).value();
    EXPECT_EQ(contents.metadata.at("rondo.format"), "2");
    EXPECT_EQ(contents.tensors.at("pages").shape.at(0), PagesFor(position));
    for (const size_t piece_bytes : {1, 4096, 1 << 20}) {
      EXPECT_TRUE(DecodePaged(file, Hybrid(), piece_bytes).value() == expected) << position;
    }
  }
}

// As when another program loads the file and saves it again.
TEST(PagedSnapshot, ItsTensorsMayLieInAnyOrder) {
  const std::string file = SnapshotAt(100);
  const auto [tensors, metadata] = safetensors::Parse(std::as_bytes(std::span(file))).value();
  safetensors::Header header = ParseSnapshotHeader(std::as_bytes(std::span(file))).value();
  std::string data;
  for (const char* name : {"rondo.checksums", "pages", "conv"}) {
    header.entries.at(name).offset = std::ssize(data);
    const std::span<const std::byte> bytes = tensors.at(name).data;
    data.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  }
  EXPECT_TRUE(DecodePaged(FormatHeader(header) + data).value() == DecodePaged(file).value());
}

TEST(PagedSnapshot, IsConvertedFromAnotherDtype) {
  for (const DType from : {DType::kBf16, DType::kFp16, DType::kFp32}) {
    for (const DType to : {DType::kBf16, DType::kFp16, DType::kFp32}) {
      EXPECT_TRUE(DecodePaged(SnapshotAt(100, Hybrid(from)), Hybrid(to), 999).value() ==
                  PagedState(Hybrid(to), MakeSession("", 100)));
    }
  }
  PagedState large(Hybrid(), MakeSession("", 1));
  StoreElement(DType::kBf16, 1e6, large.pages[0].data(), 0);
  EXPECT_TRUE(absl::IsOutOfRange(
      DecodePaged(SnapshotOf(Hybrid(), 1, large), Hybrid(DType::kFp16)).status()));
}

TEST(PagedSnapshot, AWindowIsPartOfTheSlotAndMustFitTheDtype) {
  const auto windowed = [](DType dtype) {
    return StoredModel{"m", "f00d",
                       PagedProgram(dtype, {{.key_heads = 1, .head_dim = 32, .window = 5},
                                            {.key_heads = 1, .head_dim = 48}})};
  };
  EXPECT_EQ(windowed(DType::kBf16).Layout(0).pages.elements(), 2 * kPageTokens * 48);
  PagedState state(windowed(DType::kBf16), MakeSession("", 1));
  ASSERT_EQ(state.slot.size(), (3 + 5 * 2 * 32) * sizeof(float));
  const auto decode = [&](int index, DType dtype) {
    StoreElement(DType::kFp32, 1e6, state.slot.data(), index);
    return DecodePaged(SnapshotOf(windowed(DType::kBf16), 1, state), windowed(dtype)).status();
  };
  EXPECT_EQ(decode(2, DType::kFp16), absl::OkStatus()) << "the convolution's inputs stay in fp32";
  EXPECT_EQ(decode(3, DType::kBf16), absl::OkStatus());
  EXPECT_TRUE(absl::IsOutOfRange(decode(3, DType::kFp16)));
}

TEST(PagedSnapshot, AFileWithoutMetadataMustHaveEmptyWindows) {
  const StoredModel model = {
      "m", "f00d", PagedProgram(DType::kBf16, {{.key_heads = 1, .head_dim = 32, .window = 5}})};
  const auto decode_with_one_at = [&](int64_t index) {
    std::string data(StateBytes(model.program), '\0');
    StoreElement(DType::kFp32, 1, reinterpret_cast<std::byte*>(data.data()), index);
    return DecodePaged(FormatHeader(model.Layout(0).Places()) + data, model).status();
  };
  EXPECT_EQ(decode_with_one_at(2), absl::OkStatus()) << "the convolution's inputs are kept";
  for (const int64_t index : {3, 3 + 5 * 2 * 32 - 1}) {
    const absl::Status status = decode_with_one_at(index);
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << status;
    EXPECT_THAT(status.message(), HasSubstr("all zeros at position 0"));
  }
}

TEST(PagedSnapshot, NamesWhatIsWrong) {
  const std::string good = SnapshotAt(100);
  const auto flipped = [&](size_t from_end) {
    std::string file = good;
    file[file.size() - from_end] ^= 1;
    return file;
  };
  const size_t pages_bytes = 2 * Hybrid().Layout(0).pages.bytes();
  safetensors::Header header = ParseSnapshotHeader(std::as_bytes(std::span(good))).value();
  const std::string data = good.substr(good.size() - header.data_bytes);
  const std::string longer = SnapshotAt(129);
  header.metadata = ParseSnapshotHeader(std::as_bytes(std::span(longer))).value().metadata;
  const std::string too_few_pages = FormatHeader(header) + data;
  header.metadata.clear();
  const std::pair<std::string, std::string> cases[] = {
      {good.substr(0, good.size() - 1), "truncated"},
      {good.substr(0, good.size() - pages_bytes), "truncated"},
      {flipped(1), "data does not match"},
      {flipped(pages_bytes), "data does not match"},
      {flipped(pages_bytes + sizeof(SnapshotChecksums) + 1), "data does not match"},
      {too_few_pages, "'pages' has shape [2, 14336], not [3, 14336]"},
      {FormatHeader(header) + data, "a file without metadata"},
      {absl::StrReplaceAll(good, {{R"(format":"2")", R"(format":"3")"}}), "newer format"},
  };
  for (const auto& [file, cause] : cases) {
    EXPECT_THAT(DecodePaged(file).status().message(), HasSubstr(cause));
  }
}

class PagedFolder : public FolderFixture {
 protected:
  static constexpr int64_t kPartPages = 2;

  void SetUp() override { Reopen(); }

  void Reopen(DType dtype = DType::kBf16) {
    model_ = Hybrid(dtype);
    ASSERT_EQ(TryOpen({model_}), absl::OkStatus());
  }

  // The jobs of a save or a load, whose sealed pages start at `first`.
  static std::vector<DiskJob> Jobs(DiskJob::Kind kind, const SessionFile& session,
                                   PagedState& state, int64_t first) {
    const int64_t sealed = SealedPages(Number(session.position), session.draft_tokens);
    std::vector<DiskJob> jobs;
    for (; jobs.empty() || first < sealed; first += kPartPages) {
      jobs.push_back({.kind = kind,
                      .file = session,
                      .first_page = first,
                      .sealed = state.Range(first, std::min(sealed, first + kPartPages))});
      if (kind == DiskJob::Kind::kRead) jobs.back().file.record = {};
    }
    DiskJob& with_state = kind == DiskJob::Kind::kRead ? jobs.front() : jobs.back();
    with_state.state = state.slot.data();
    with_state.tail = state.Range(sealed, std::ssize(state.pages));
    return jobs;
  }

  absl::Status Save(const SessionFile& session, int64_t first = 0) const {
    return Save(session, {model_, session, kStale}, first);
  }

  absl::Status Save(const SessionFile& session, PagedState state, int64_t first) const {
    for (const DiskJob& job : Jobs(DiskJob::Kind::kWrite, session, state, first)) {
      ABSL_RETURN_IF_ERROR(folder_->Run(job));
    }
    return absl::OkStatus();
  }

  // Writes the sealed pages, as a save does that is cut short before its commit.
  void SaveAllButCommit(const SessionFile& session, PagedState state, int64_t first) const {
    for (DiskJob& job : Jobs(DiskJob::Kind::kWrite, session, state, first)) {
      job.state = nullptr;
      ASSERT_EQ(folder_->Run(job), absl::OkStatus());
    }
  }

  absl::Status ReadBack(const SessionFile& session) const {
    const PagedState expected(model_, session);
    PagedState state = expected;
    state.Scramble();
    for (const DiskJob& job : Jobs(DiskJob::Kind::kRead, session, state, 0)) {
      ABSL_RETURN_IF_ERROR(folder_->Run(job));
    }
    return state == expected ? absl::OkStatus() : absl::UnknownError("it read another state");
  }

  std::filesystem::path PageFileOf(const SessionFile& session, const char* dtype = "bf16") const {
    return (path_ / "pages" / folder_->FileOf(session.key)).replace_extension(dtype);
  }

  StoredModel model_;
};

TEST_F(PagedFolder, EachSaveAddsOnlyTheNewSealedPages) {
  int64_t on_disk = 0;
  // The third has a draft across the end of a page, and so two pages in its tail.
  for (const SessionFile& session : {MakeSession("a", 0), MakeSession("a", 64),
                                     MakeSession("a", 130, 5), MakeSession("a", 400)}) {
    ASSERT_EQ(Save(session, on_disk), absl::OkStatus());
    Reopen();
    on_disk = inventory_.sessions.at(0).reusable_pages;
    EXPECT_EQ(on_disk, SealedPages(Number(session.position), session.draft_tokens));
    EXPECT_EQ(ReadBack(session), absl::OkStatus());
  }
  const SessionFile last = MakeSession("a", 400);
  const std::string file = ReadFile(path_ / folder_->FileOf(last.key));
  EXPECT_LT(file.size(), 2 * model_.Layout(0).pages.bytes());
  EXPECT_THAT(DecodePaged(file).status().message(), HasSubstr("first 6 pages are in another"));
  // kStale in bf16, twice over, which no header could hold by chance.
  EXPECT_THAT(file, testing::Not(HasSubstr("\xc0\x7f\xc0\x7f")));
}

TEST_F(PagedFolder, ASaveThatNeverCommitsLeavesTheLastOne) {
  const SessionFile saved = MakeSession("a", 100);
  const SessionFile longer = MakeSession("a", 500);
  ASSERT_EQ(Save(saved), absl::OkStatus());
  SaveAllButCommit(longer, {model_, longer, kStale, /*fork=*/100}, 1);
  Reopen();
  EXPECT_EQ(ReadBack(saved), absl::OkStatus());

  std::signal(SIGXFSZ, SIG_IGN);
  EXPECT_THAT(WithResourceLimit(RLIMIT_FSIZE, 80'000, [&] { return Save(longer, 1); }).message(),
              HasSubstr("File too large"));
  EXPECT_EQ(ReadBack(saved), absl::OkStatus());
  ASSERT_EQ(Save(MakeSession("a", 300), 1), absl::OkStatus());
  EXPECT_EQ(ReadBack(MakeSession("a", 300)), absl::OkStatus());
}

TEST_F(PagedFolder, AChangeOfDtypeLosesNothingEvenIfItsSaveIsCutShort) {
  const SessionFile session = MakeSession("a", 300);
  ASSERT_EQ(Save(session), absl::OkStatus());
  Reopen(DType::kFp32);
  EXPECT_EQ(inventory_.sessions.at(0).reusable_pages, 0);
  EXPECT_EQ(ReadBack(session), absl::OkStatus());
  SaveAllButCommit(session, {model_, session}, 0);
  for (const DType dtype : {DType::kBf16, DType::kFp32}) {
    Reopen(dtype);
    EXPECT_EQ(ReadBack(session), absl::OkStatus());
  }

  ASSERT_EQ(Save(session), absl::OkStatus());
  EXPECT_FALSE(exists(PageFileOf(session)));
  Reopen(DType::kFp32);
  EXPECT_EQ(inventory_.sessions.at(0).reusable_pages, 4);
  EXPECT_EQ(ReadBack(session), absl::OkStatus());
}

TEST_F(PagedFolder, AReadNoticesPagesThatAreDamagedMisplacedOrStale) {
  SessionFile earlier_session = MakeSession("a", 300);
  earlier_session.record.first_epoch = earlier_session.record.epoch = Epoch{7};
  ASSERT_EQ(Save(earlier_session), absl::OkStatus());
  const std::filesystem::path path = PageFileOf(earlier_session);
  const std::string of_earlier_session = ReadFile(path);
  const SessionFile session = MakeSession("a", 300);
  ASSERT_EQ(Save(session, {model_, session, 0, /*fork=*/70}, 0), absl::OkStatus());
  const std::string rolled_back = ReadFile(path);
  ASSERT_EQ(Save(session), absl::OkStatus());
  const std::string good = ReadFile(path);
  ASSERT_EQ(ReadBack(session), absl::OkStatus());

  const size_t stride = good.size() / 4;
  const auto with_page = [&](size_t index, std::string_view file, size_t from) {
    return std::string(good).replace(index * stride, stride, file.substr(from * stride, stride));
  };
  std::string flipped = good;
  flipped[stride + 9] ^= 1;
  for (const std::string& bytes :
       {of_earlier_session, rolled_back, flipped, good.substr(0, 3 * stride), with_page(1, good, 2),
        with_page(1, rolled_back, 1)}) {
    WriteFile(path, bytes);
    EXPECT_TRUE(absl::IsDataLoss(ReadBack(session))) << ReadBack(session);
  }
}

TEST_F(PagedFolder, ASaveFailsWithNotFoundIfEarlierPagesAreMissing) {
  const SessionFile session = MakeSession("a", 130);
  ASSERT_EQ(Save(session), absl::OkStatus());
  std::filesystem::remove(PageFileOf(session));
  EXPECT_TRUE(absl::IsNotFound(Save(session, 2)));
  EXPECT_TRUE(absl::IsNotFound(Save(MakeSession("a", 200), 2)));
  Reopen();
  EXPECT_THAT(inventory_.damaged.at(0).cause.message(), HasSubstr(".bf16: the file is missing"));
  ASSERT_EQ(Save(session), absl::OkStatus());
  EXPECT_EQ(ReadBack(session), absl::OkStatus());
}

TEST_F(PagedFolder, PageFilesAreRemovedExactlyWhenTheyHaveNoSession) {
  const int64_t when_empty = CountFiles();
  const SessionFile kept = MakeSession("kept", 130);
  const SessionFile half_removed = MakeSession("half removed", 130);
  const SessionFile half_saved = MakeSession("half saved", 130);
  ASSERT_EQ(Save(kept), absl::OkStatus());
  ASSERT_EQ(Save(half_removed), absl::OkStatus());
  std::filesystem::path file = path_ / folder_->FileOf(half_removed.key);
  std::filesystem::rename(file, std::filesystem::path(file).replace_extension("removed"));
  SaveAllButCommit(half_saved, {model_, half_saved}, 0);

  ASSERT_EQ(TryOpen({}), absl::OkStatus());  // Even a server without the model can tell.
  EXPECT_EQ(CountFiles(), when_empty + 2);
  Reopen();
  EXPECT_EQ(ReadBack(kept), absl::OkStatus());
  SaveAllButCommit(half_saved, {model_, half_saved}, 0);
  for (const SessionFile& session : {kept, half_saved})
    EXPECT_EQ(Remove(session), absl::OkStatus());
  EXPECT_EQ(CountFiles(), when_empty);
}

TEST_F(PagedFolder, AReplicaLeavesSharedPagesAloneOnceItsFolderIsGone) {
  const SessionFile session = MakeSession("a", 130);
  ASSERT_EQ(TryOpen({model_}, root_ / "shared"), absl::OkStatus());
  ASSERT_EQ(Save(session), absl::OkStatus());
  std::filesystem::remove_all(path_);
  const int64_t files = CountFiles();
  EXPECT_TRUE(absl::IsUnavailable(Save(MakeSession("b", 130))));
  EXPECT_TRUE(absl::IsUnavailable(Remove(session)));
  EXPECT_EQ(CountFiles(), files);

  ASSERT_EQ(TryOpen({model_}, root_ / "shared"), absl::OkStatus());
  EXPECT_FALSE(std::filesystem::is_empty(root_ / "shared"));
}

}  // namespace
}  // namespace rondo::test
