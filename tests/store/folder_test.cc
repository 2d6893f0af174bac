#include <sys/resource.h>

#include <csignal>
#include <filesystem>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_replace.h"
#include "gmock/gmock.h"
#include "server/store/disk_queue.h"
#include "server/store/state_folder.h"
#include "tests/e2e/harness/temporary_folder.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;
using test::ReadFile;
using test::WriteFile;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Pair;
using testing::SizeIs;

using State = std::vector<std::byte>;

// Its state is larger than the pieces in which a file is read.
StoredModel MakeModel(std::string name, std::string fingerprint = "f00d", bool drafts = true) {
  const OperatorSpec spec{.family = Family::kDiagonal, .drafts = drafts, .width = 40'000};
  return {std::move(name), std::move(fingerprint), Operator{spec}};
}

SavedSession MakeSession(std::string id, uint64_t position = 1, int draft_tokens = 0) {
  return {{0, "owner", std::move(id)}, position, draft_tokens, std::string("\0\xff\"\n", 4)};
}

State StateOf(const SavedSession& session) {
  State state(StateBytes(MakeModel("m").program, session.draft_tokens));
  for (size_t i = 0; i < state.size(); i += 101) {
    state[i] = static_cast<std::byte>(i + session.position);
  }
  return state;
}

class Folder : public testing::Test {
 protected:
  void SetUp() override { Reopen(); }

  void Reopen(std::vector<StoredModel> models = {MakeModel("m")}) {
    folder_.reset();
    folder_ = StateFolder::Open(path_, std::move(models), inventory_).value();
  }

  // Returns the file.
  fs::path Save(const SavedSession& session) {
    EXPECT_EQ(folder_->Write(session, StateOf(session).data()), absl::OkStatus());
    return path_ / folder_->FileOf(session.name);
  }

  absl::Status ReadBack(const SavedSession& session) const {
    State state(StateOf(session).size());
    const absl::StatusOr<SavedSession> found = folder_->Read(session.name, state);
    EXPECT_TRUE(!found.ok() || (*found == session && state == StateOf(session)));
    return found.status();
  }

  // Whether each session that was found is current.
  std::map<std::string, bool> Found() const {
    std::map<std::string, bool> found;
    for (const auto& [session, current] : inventory_.sessions) found[session.name.id] = current;
    return found;
  }

  int64_t CountFiles() const {
    return std::distance(fs::recursive_directory_iterator(root_.path()), {});
  }

  const test::TemporaryFolder root_;
  const fs::path path_ = root_ / "not/yet/there/";
  Inventory inventory_;
  std::unique_ptr<StateFolder> folder_;
};

TEST_F(Folder, AnyNameIsSavedApartAndInside) {
  std::vector<SavedSession> sessions = {MakeSession("draft", 5, 3)};
  for (const std::string& id : {std::string("../../x"), std::string("a\0b", 3), std::string("a"),
                                std::string("\xff\\n\"é"), std::string(5000, '/')}) {
    sessions.push_back(MakeSession(id, sessions.size()));
  }
  sessions.push_back({{0, "owne", "ra"}});
  const int64_t before = CountFiles();
  for (const SavedSession& session : sessions) Save(session);
  EXPECT_EQ(CountFiles(), before + sessions.size());

  Reopen();
  std::vector<SavedSession> found;
  found.reserve(sessions.size());
  for (const auto& [session, current] : inventory_.sessions) found.push_back(session);
  EXPECT_THAT(found, testing::UnorderedElementsAreArray(sessions));
  for (const SavedSession& session : sessions) {
    EXPECT_EQ(ReadBack(session), absl::OkStatus());
    EXPECT_EQ(folder_->Remove(session.name), absl::OkStatus());
    EXPECT_EQ(folder_->Remove(session.name), absl::OkStatus());
    EXPECT_TRUE(absl::IsDataLoss(ReadBack(session)));
  }
  EXPECT_EQ(CountFiles(), before);
}

TEST_F(Folder, OnlyItsHolderSweepsIt) {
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
  EXPECT_THAT(inventory_.unreadable, IsEmpty());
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
  Reopen({MakeModel("other")});
  Reopen();
  EXPECT_THAT(Found(), ElementsAre(Pair("a", false), Pair("b", true)));
  Reopen({MakeModel("other")});
  stop_cleanly();
  Reopen();
  EXPECT_THAT(Found(), ElementsAre(Pair("a", false), Pair("b", false)));
}

TEST_F(Folder, LeavesOtherModelsFilesAlone) {
  const SavedSession session = MakeSession("a");
  const fs::path file = Save(session);
  for (const StoredModel& model : {MakeModel("renamed"), MakeModel("m", "beef")}) {
    Reopen({model});
    EXPECT_THAT(inventory_.sessions, IsEmpty());
    EXPECT_THAT(inventory_.foreign, ElementsAre(testing::FieldsAre(file.filename(), "m")));
    Save(MakeSession("a", 9));
    EXPECT_EQ(folder_->Remove(session.name), absl::OkStatus());
  }
  Reopen();
  EXPECT_EQ(ReadBack(session), absl::OkStatus());
}

TEST_F(Folder, ReportsDamageAndLosesNoOtherSession) {
  const SavedSession healthy = MakeSession("healthy");
  const SavedSession victim = MakeSession("victim", 77);
  const std::string other = ReadFile(Save(healthy));
  const fs::path file = Save(victim);
  const std::string good = ReadFile(file);
  const auto edited = [&](std::string_view from, std::string_view to) {
    return absl::StrReplaceAll(good, {{from, to}});
  };
  const struct {
    std::string bytes;
    std::string cause;
    bool named;
  } cases[] = {
      {"", "too short", false},
      {good.substr(0, 100), "truncated", false},
      {good.substr(0, good.size() - 1), "truncated", true},
      {good + "x", "corrupt", true},
      {std::string(good.size(), '\0'), "JSON", false},
      {edited(R"("77")", R"("78")"), "checksum", true},
      {edited("victim", "victor"), "checksum", false},
      {edited("f00d", "f00e"), "checksum", false},
      {edited(R"(format":"1")", R"(format":"2")"), "newer format", true},
      {other, "not of the session", false},
  };
  for (const auto& [bytes, cause, named] : cases) {
    SCOPED_TRACE(cause);
    WriteFile(file, bytes);
    Reopen();
    EXPECT_THAT(Found(), ElementsAre(testing::Key("healthy")));
    ASSERT_THAT(inventory_.unreadable, SizeIs(1));
    EXPECT_EQ(inventory_.unreadable[0].file, folder_->FileOf(victim.name));
    EXPECT_EQ(inventory_.unreadable[0].session, named ? std::optional(victim.name) : std::nullopt);
    EXPECT_THAT(inventory_.unreadable[0].cause.message(), HasSubstr(cause));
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

TEST_F(Folder, ADraftWaitsForAModelThatHasDrafts) {
  const SavedSession session = MakeSession("a", 5, 2);
  Save(session);
  Reopen({MakeModel("m", "f00d", /*drafts=*/false)});
  ASSERT_THAT(inventory_.unreadable, SizeIs(1));
  EXPECT_THAT(inventory_.unreadable[0].cause.message(), HasSubstr("no drafts"));
  Reopen();
  EXPECT_EQ(ReadBack(session), absl::OkStatus());
}

// Runs `action` with one of the process's limits lowered.
absl::Status Under(int resource, rlim_t limit, const std::function<absl::Status()>& action) {
  rlimit before{};
  EXPECT_EQ(getrlimit(resource, &before), 0);
  const rlimit lowered{limit, before.rlim_max};
  EXPECT_EQ(setrlimit(resource, &lowered), 0);
  absl::Status status = action();
  EXPECT_EQ(setrlimit(resource, &before), 0);
  return status;
}

TEST_F(Folder, AWriteThatRunsOutOfRoomLeavesTheLastSave) {
  const SavedSession first = MakeSession("a", 1);
  const SavedSession second = MakeSession("a", 2);
  Save(first);
  const int64_t files = CountFiles();
  std::signal(SIGXFSZ, SIG_IGN);
  for (const rlim_t room : {0, 100, 100'000}) {
    const absl::Status status =
        Under(RLIMIT_FSIZE, room, [&] { return folder_->Write(second, StateOf(second).data()); });
    EXPECT_THAT(status.message(), HasSubstr("File too large"));
    EXPECT_EQ(ReadBack(first), absl::OkStatus());
    EXPECT_EQ(CountFiles(), files);
  }
}

TEST_F(Folder, AReadThatMayYetSucceedIsNotALoss) {
  const SavedSession session = MakeSession("a");
  const fs::path file = Save(session);
  fs::rename(file, path_ / "aside");
  fs::create_symlink(file.filename(), file);  // A loop, which cannot be opened.
  EXPECT_TRUE(absl::IsUnavailable(ReadBack(session)));
  fs::rename(path_ / "aside", file);
  EXPECT_EQ(ReadBack(session), absl::OkStatus());
}

TEST_F(Folder, TheQueueKeepsEachSessionsOrder) {
  constexpr int kSessions = 6;
  constexpr int kOperations = 300;
  std::vector<std::vector<int>> asked(kSessions);
  std::vector<std::vector<int>> reported(kSessions);
  std::vector<std::optional<SavedSession>> saved(kSessions);
  {
    DiskQueue queue(*folder_);
    std::mt19937 random(1);
    for (int step = 0; step < kOperations; ++step) {
      const int index = random() % kSessions;
      const SavedSession next = MakeSession(std::to_string(index), step);
      const auto state = std::make_shared<State>(StateOf(next));
      const std::shared_ptr<std::byte> lease(state, state->data());
      const auto report = [&reported, index, step](const absl::Status& status) {
        reported[index].push_back(step);
        return status.ok();
      };
      const auto succeeds = [report](const absl::Status& status) { EXPECT_TRUE(report(status)); };
      asked[index].push_back(step);
      if (const int choice = random() % 5; choice < 2) {
        queue.Write(next, lease, succeeds);
        saved[index] = next;
      } else if (choice == 2) {
        queue.Remove(next.name, succeeds);
        saved[index].reset();
      } else {
        queue.Read(next.name, saved[index].value_or(next).position, lease, state->size(),
                   [report, state, last = saved[index]](const absl::Status& status) {
                     EXPECT_EQ(report(status), last.has_value()) << status;
                     EXPECT_TRUE(!last || *state == StateOf(*last));
                   });
      }
    }
  }
  EXPECT_EQ(reported, asked);
}

TEST_F(Folder, TheQueueFreesTheStateFirstAndNoticesAStaleFile) {
  const SavedSession session = MakeSession("a", 1);
  Save(session);
  State state = StateOf(session);
  bool freed = false;
  std::promise<absl::Status> outcome;
  DiskQueue queue(*folder_);
  queue.Read(session.name, 2, {state.data(), [&](std::byte*) { freed = true; }}, state.size(),
             [&](absl::Status status) {
               EXPECT_TRUE(freed);
               outcome.set_value(std::move(status));
             });
  EXPECT_THAT(outcome.get_future().get().message(), HasSubstr("at position 1, but was saved at 2"));
}

}  // namespace
}  // namespace rondo
