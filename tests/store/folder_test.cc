#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <map>

#include "absl/strings/str_replace.h"
#include "server/store/disk_queue.h"
#include "server/store/record_codec.h"
#include "tests/store/folder_fixture.h"

namespace rondo::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Pair;
using testing::SizeIs;

// Its state is larger than the pieces in which a file is read.
StoredModel MakeModel(std::string name, std::string fingerprint = "f00d", bool drafts = true) {
  const OperatorSpec spec{.family = Family::kDiagonal, .drafts = drafts, .width = 40'000};
  return {std::move(name), std::move(fingerprint), Operator{spec}};
}

Bytes StateOf(const SessionFile& session) {
  Bytes state(StateBytes(MakeModel("m").program, session.draft_tokens));
  for (size_t i = 0; i < state.size(); i += 101) {
    state[i] = static_cast<std::byte>(i + Number(session.position));
  }
  return state;
}

class Folder : public FolderFixture {
 protected:
  void SetUp() override { Reopen(); }

  void Reopen(std::vector<StoredModel> models = {MakeModel("m")}) {
    ASSERT_EQ(TryOpen(std::move(models)), absl::OkStatus());
  }

  absl::Status Write(const SessionFile& session) const {
    return folder_->Run({DiskJob::Kind::kWrite, session, StateOf(session).data()});
  }

  // Returns the file.
  fs::path Save(const SessionFile& session) const {
    EXPECT_EQ(Write(session), absl::OkStatus());
    return path_ / folder_->FileOf(session.key);
  }

  absl::Status ReadBack(const SessionFile& session) const {
    Bytes state(StateOf(session).size());
    absl::Status status = folder_->Run({DiskJob::Kind::kRead, session, state.data()});
    EXPECT_TRUE(!status.ok() || state == StateOf(session));
    return status;
  }

  // Whether each session that was found is current.
  std::map<std::string, bool> Found() const {
    std::map<std::string, bool> found;
    for (const auto& each : inventory_.sessions) found[each.file.key.id] = each.current;
    return found;
  }

  // Root ignores permissions, so as root this opens the folder as the user "nobody".
  absl::Status TryOpenUnprivileged() {
    constexpr uid_t kNobody = 65534;
    const bool is_root = geteuid() == 0;
    if (is_root) {
      EXPECT_EQ(chown(root_.path().c_str(), kNobody, -1), 0);
      for (const auto& entry : fs::recursive_directory_iterator(root_.path())) {
        EXPECT_EQ(chown(entry.path().c_str(), kNobody, -1), 0);
      }
      EXPECT_EQ(seteuid(kNobody), 0);
    }
    absl::Status status = TryOpen({MakeModel("m")});
    EXPECT_TRUE(!is_root || seteuid(0) == 0);
    return status;
  }
};

TEST_F(Folder, AnyIdGetsItsOwnFileInsideTheFolder) {
  std::vector<SessionFile> sessions = {MakeSession("draft", 5, 3)};
  for (const std::string& id : {std::string("../../x"), std::string("a\0b", 3), std::string("a"),
                                std::string("\xff\\n\"é"), std::string(5000, '/')}) {
    sessions.push_back(MakeSession(id, sessions.size()));
  }
  // Joined, this owner and id spell the same as "owner" and "a".
  sessions.emplace_back(MakeSession("ra")).key.owner = "owne";
  const int64_t before = CountFiles();
  for (const SessionFile& session : sessions) Save(session);
  EXPECT_EQ(CountFiles(), before + sessions.size());

  Reopen();
  std::map<SessionKey, SessionFile> found;
  for (const auto& each : inventory_.sessions) found[each.file.key] = each.file;
  for (const SessionFile& session : sessions) {
    EXPECT_EQ(found.at(session.key).position, session.position);
    EXPECT_EQ(found.at(session.key).draft_tokens, session.draft_tokens);
    EXPECT_EQ(EncodeRecord(found.at(session.key).record), EncodeRecord(session.record));
    EXPECT_EQ(ReadBack(session), absl::OkStatus());
    EXPECT_EQ(Remove(session), absl::OkStatus());
    EXPECT_EQ(Remove(session), absl::OkStatus());
    EXPECT_TRUE(absl::IsDataLoss(ReadBack(session)));
  }
  EXPECT_EQ(CountFiles(), before);
}

TEST_F(Folder, OnlyTheHolderOfTheLockRemovesUnfinishedFiles) {
  const std::string unfinished = Save(MakeSession("a")).string() + ".tmp";
  WriteFile(unfinished, "half");
  WriteFile(path_ / "notes.tmp", "someone else's");
  EXPECT_THAT(StateFolder::Open(path_ / ".", {}, inventory_).status().message(),
              HasSubstr("in use by another server"));
  EXPECT_TRUE(fs::exists(unfinished));

  Reopen();
  EXPECT_FALSE(fs::exists(unfinished));
  EXPECT_TRUE(fs::exists(path_ / "notes.tmp"));
  EXPECT_THAT(inventory_.sessions, SizeIs(1));
  EXPECT_THAT(inventory_.damaged, IsEmpty());
}

TEST_F(Folder, AFileIsCurrentOnlyIfEveryStopSinceWasClean) {
  const auto stop_cleanly = [&] { ASSERT_EQ(folder_->MarkCleanStop(), absl::OkStatus()); };
  Save(MakeSession("a"));
  for (int restart = 0; restart < 2; ++restart) {
    stop_cleanly();
    Reopen();
    EXPECT_THAT(Found(), ElementsAre(Pair("a", true)));
  }
  Reopen();
  EXPECT_THAT(Found(), ElementsAre(Pair("a", false)));
  Save(MakeSession("b"));
  stop_cleanly();

  // A run that does not serve the model says nothing about it, however it ends.
  Reopen({MakeModel("other", "beef")});
  Reopen();
  EXPECT_THAT(Found(), ElementsAre(Pair("a", false), Pair("b", true)));
  Reopen({MakeModel("other", "beef")});
  stop_cleanly();
  Reopen();
  EXPECT_THAT(Found(), ElementsAre(Pair("a", false), Pair("b", false)));
}

TEST_F(Folder, LeavesOtherModelsFilesAlone) {
  const SessionFile session = MakeSession("a");
  const fs::path file = Save(session);
  Reopen({MakeModel("m", "beef")});
  EXPECT_THAT(inventory_.sessions, IsEmpty());
  EXPECT_THAT(inventory_.foreign, ElementsAre(testing::FieldsAre(file.filename(), "m")));
  Save(MakeSession("a", 9));
  EXPECT_EQ(Remove(session), absl::OkStatus());
  Reopen();
  EXPECT_EQ(ReadBack(session), absl::OkStatus());
}

TEST_F(Folder, ARenamedModelKeepsItsSessions) {
  const SessionFile session = MakeSession("a");
  Save(session);
  ASSERT_EQ(folder_->MarkCleanStop(), absl::OkStatus());
  fs::remove(path_ / "models");  // A folder of format 1 has none.
  Reopen({MakeModel("second")});
  EXPECT_THAT(Found(), ElementsAre(Pair("a", true)));
  Reopen({MakeModel("third")});
  EXPECT_EQ(ReadBack(session), absl::OkStatus());

  // Another model with the same weights has sessions of its own, even under the first one's old
  // name.
  Reopen({MakeModel("third"), MakeModel("m")});
  SessionFile twin = MakeSession("a", 9);
  twin.key.model = 1;
  Save(twin);
  Reopen({MakeModel("third"), MakeModel("twin")});
  EXPECT_EQ(ReadBack(session), absl::OkStatus());
  EXPECT_EQ(ReadBack(twin), absl::OkStatus());

  Reopen({MakeModel("either")});
  EXPECT_THAT(inventory_.sessions, IsEmpty());
  EXPECT_THAT(inventory_.foreign, SizeIs(2));
}

// A folder of format 1 has no list of models, and may hold the same weights under several names.
TEST_F(Folder, WithNoListOfModelsARenamedOneTakesTheNameLastSavedUnder) {
  Reopen({MakeModel("m"), MakeModel("earlier")});
  SessionFile earlier = MakeSession("earlier");
  earlier.key.model = 1;
  fs::last_write_time(Save(earlier), fs::file_time_type::clock::now() - std::chrono::hours(1));
  Save(MakeSession("later"));
  fs::remove(path_ / "models");
  for (const char* name : {"org/repo", "renamed"}) {
    Reopen({MakeModel(name)});
    EXPECT_THAT(Found(), ElementsAre(Pair("later", false)));
  }
}

TEST_F(Folder, ReportsDamageAndLosesNoOtherSession) {
  const SessionFile healthy = MakeSession("healthy");
  const SessionFile victim = MakeSession("victim", 77);
  const std::string other = ReadFile(Save(healthy));
  const fs::path file = Save(victim);
  const std::string good = ReadFile(file);
  const auto edited = [&](std::string_view from, std::string_view to) {
    return absl::StrReplaceAll(good, {{from, to}});
  };
  const struct {
    std::string bytes;
    std::string cause;
  } cases[] = {
      {"", "too short"},
      {good.substr(0, 100), "truncated"},
      {good.substr(0, good.size() - 1), "truncated"},
      {good + "x", "corrupt"},
      {std::string(good.size(), '\0'), "JSON"},
      {edited(R"("77")", R"("78")"), "checksum"},
      {edited("victim", "victor"), "checksum"},
      {edited("f00d", "f00e"), "checksum"},
      {other, "not of the session"},
  };
  for (const auto& [bytes, cause] : cases) {
    SCOPED_TRACE(cause);
    WriteFile(file, bytes);
    Reopen();
    EXPECT_THAT(Found(), ElementsAre(testing::Key("healthy")));
    ASSERT_THAT(inventory_.damaged, SizeIs(1));
    EXPECT_EQ(inventory_.damaged[0].file, folder_->FileOf(victim.key));
    EXPECT_THAT(inventory_.damaged[0].cause.message(), HasSubstr(cause));
    EXPECT_TRUE(absl::IsDataLoss(ReadBack(victim)));
    EXPECT_TRUE(ReadFile(file) == bytes);
  }

  // The scan reads no data, so only a read finds damage there.
  WriteFile(file, good.substr(0, good.size() - 1) + "x");
  Reopen();
  EXPECT_THAT(inventory_.sessions, SizeIs(2));
  EXPECT_THAT(ReadBack(victim).message(), HasSubstr("data does not match"));
  EXPECT_EQ(ReadBack(healthy), absl::OkStatus());
}

TEST_F(Folder, AnIntactFileThatCannotBeUsedStopsTheStartAndChangesNothing) {
  const SessionFile session = MakeSession("a", 5, 2);
  const fs::path file = Save(session);
  const std::string good = ReadFile(file);
  const auto names = [&](const char* cause) {
    return testing::AllOf(HasSubstr(file.filename()), HasSubstr(cause));
  };
  WriteFile(file, absl::StrReplaceAll(good, {{R"(format":"1")", R"(format":"3")"}}));
  EXPECT_TRUE(absl::IsUnimplemented(ReadBack(session)));
  ASSERT_EQ(folder_->MarkCleanStop(), absl::OkStatus());
  EXPECT_THAT(TryOpen({MakeModel("m")}).message(), names("newer format"));
  WriteFile(file, good);
  fs::permissions(file, fs::perms::none);
  EXPECT_THAT(TryOpenUnprivileged().message(), names("Permission denied"));
  fs::permissions(file, fs::perms::owner_all);

  Reopen();
  EXPECT_THAT(Found(), ElementsAre(Pair("a", true)));
  EXPECT_EQ(ReadBack(session), absl::OkStatus());
}

TEST_F(Folder, AFileWithADraftIsUnusableOnlyWhileItsModelHasNoDrafts) {
  const SessionFile session = MakeSession("a", 5, 2);
  Save(session);
  Reopen({MakeModel("m", "f00d", /*drafts=*/false)});
  ASSERT_THAT(inventory_.damaged, SizeIs(1));
  EXPECT_THAT(inventory_.damaged[0].cause.message(), HasSubstr("no drafts"));
  Reopen();
  EXPECT_EQ(ReadBack(session), absl::OkStatus());
}

TEST_F(Folder, AReadOnlyFolderDoesNotOpenEvenIfItsLockFileIsWritable) {
  fs::permissions(path_, fs::perms::owner_write, fs::perm_options::remove);
  EXPECT_THAT(TryOpenUnprivileged().message(), HasSubstr("cannot write in"));
  fs::permissions(path_, fs::perms::owner_all);
  EXPECT_EQ(TryOpenUnprivileged(), absl::OkStatus());
}

TEST_F(Folder, AWriteThatRunsOutOfRoomLeavesTheLastSave) {
  const SessionFile first = MakeSession("a", 1);
  const SessionFile second = MakeSession("a", 2);
  Save(first);
  const int64_t files = CountFiles();
  std::signal(SIGXFSZ, SIG_IGN);
  for (const rlim_t room : {0, 100, 100'000}) {
    const absl::Status status =
        WithResourceLimit(RLIMIT_FSIZE, room, [&] { return Write(second); });
    EXPECT_THAT(status.message(), HasSubstr("File too large"));
    EXPECT_EQ(ReadBack(first), absl::OkStatus());
    EXPECT_EQ(CountFiles(), files);
  }
}

TEST_F(Folder, ATransientReadErrorIsNotDataLoss) {
  const SessionFile session = MakeSession("a");
  const fs::path file = Save(session);
  fs::rename(file, path_ / "aside");
  fs::create_symlink(file.filename(), file);  // A loop, which cannot be opened.
  EXPECT_TRUE(absl::IsUnavailable(ReadBack(session)));
  fs::rename(path_ / "aside", file);
  EXPECT_EQ(ReadBack(session), absl::OkStatus());
}

TEST_F(Folder, AReadNoticesAStaleFile) {
  Save(MakeSession("a", 1));
  EXPECT_THAT(ReadBack(MakeSession("a", 2)).message(),
              HasSubstr("at position 1, but was saved at 2"));
}

// Each session writes, reads and removes its file, over and over. Each job starts the next.
TEST_F(Folder, TheQueueFinishesEveryJobBeforeItIsDestroyed) {
  constexpr int kSessions = 12;
  constexpr int kJobsEach = 24;
  std::vector<Bytes> states(kSessions);
  std::atomic<int> finished = 0;
  std::function<void(int, int)> start;
  {
    DiskQueue queue(*folder_);
    start = [&](int index, int step) {
      const auto kind = static_cast<DiskJob::Kind>(step % 3);
      const SessionFile session = MakeSession(std::to_string(index), index + step / 3);
      states[index] = StateOf(session);
      if (kind == DiskJob::Kind::kRead) states[index].front() ^= std::byte{1};
      queue.Start({kind, session, states[index].data()},
                  [&, index, step, session](const absl::Status& status) {
                    EXPECT_EQ(status, absl::OkStatus());
                    EXPECT_TRUE(states[index] == StateOf(session));
                    ++finished;
                    if (step + 1 < kJobsEach) start(index, step + 1);
                  });
    };
    for (int index = 0; index < kSessions; ++index) start(index, 0);
  }
  EXPECT_EQ(finished, kSessions * kJobsEach);
  Reopen();
  EXPECT_THAT(inventory_.sessions, IsEmpty());
}

}  // namespace
}  // namespace rondo::test
