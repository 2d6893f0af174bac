// Snapshots, forks, saves and listings over the wire. tests/state has tiers, restarts and crashes.
#include <algorithm>
#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "kernels/slot.h"
#include "tests/e2e/harness/matchers.h"
#include "tests/e2e/harness/raw_session.h"
#include "tests/e2e/harness/shared_server.h"

namespace rondo::test {
namespace {

using client::Reason;
using client::Session;
using client::SessionInfo;
using client::Snapshot;
using testing::ElementsAre;
using testing::Field;

Snapshot Pack(const Shape& shape, std::span<const float> values) {
  const client::TensorView state{.name = "state", .shape = shape, .data = std::as_bytes(values)};
  return client::PackState({&state, 1}).value();
}

class Sessions : public DeviceTest {
 protected:
  static TestServer& server() { return SharedServer(GetParam()); }
};
RONDO_ON_EACH_DEVICE(Sessions);

TEST_P(Sessions, ImportsAndForksGoOnBitForBitAndLeaveTheirSourceUnchanged) {
  const client::GenerateOptions options{
      .max_tokens = 20, .sampling = {.temperature = 1, .seed = 0}, .ignore_eos = true};
  for (const char* model : {"mamba2", "gated_deltanet"}) {
    Session parent = server().NewSession(model);
    ASSERT_THAT(parent.Generate(std::vector{5, 6, 7}, options).status, IsOk());
    const Snapshot before = parent.Export().value();
    Session imported =
        Session::Import(server().client(), parent.model(), client::NewRequestId(), before).value();
    Session child = parent.Fork(client::NewRequestId()).value();
    EXPECT_EQ(imported.position(), 23);
    EXPECT_EQ(child.position(), 23);

    const client::Generated expected = child.Generate({}, options);
    ASSERT_THAT(expected.status, IsOk());
    EXPECT_TRUE(parent.Export().value().bytes == before.bytes) << model;
    for (Session* session : {&imported, &parent}) {
      EXPECT_EQ(session->Generate({}, options).log_probabilities, expected.log_probabilities);
      EXPECT_TRUE(session->Export().value().bytes == child.Export().value().bytes) << model;
    }
  }
}

TEST_P(Sessions, AForkHappensOnce) {
  const client::Client& client = server().client();
  const RawSession parent(server(), "kda-fp32");
  client::SessionFork fork{.model = "kda-fp32",
                           .session = parent.id(),
                           .epoch = parent.Get()->epoch,
                           .request_id = "f",
                           .child = client::NewRequestId()};
  const SessionInfo child = client.ForkSession(fork).value();
  EXPECT_EQ(child.id, fork.child);
  ASSERT_THAT(parent.Send(parent.Append(0, 3)), IsOk());
  EXPECT_EQ(client.ForkSession(fork).value().epoch, child.epoch);
  EXPECT_EQ(client.GetSession(fork.model, fork.child).value().position, 0);

  fork.request_id = "g";
  fork.position = 3;
  EXPECT_THAT(client.ForkSession(fork), IsRefused(Reason::kSessionExists));
  fork.child = "";
  EXPECT_THAT(client.ForkSession(fork), IsRefused(Reason::kBadRequest, "child"));
  fork.child = client::NewRequestId();
  fork.position = 2;
  const absl::Status stale = client.ForkSession(fork).status();
  EXPECT_THAT(stale, IsRefused(Reason::kWrongPosition));
  EXPECT_EQ(client::PositionOf(stale), 3);
}

TEST_P(Sessions, AStateOf256MiBMovesUnderTheDefaultLimits) {
  const TemporaryFolder folder;
  WriteFile(folder / "config.json", R"({"models": [{"name": "m", "operator": {
      "family": "simple_gla", "dtype": "bf16",
      "key_heads": 1, "value_heads": 256, "key_dim": 512, "value_dim": 512}}]})");
  const TestServer large({{"--config", folder / "config.json"},
                          {"--device", GetParam() == Device::kCpu ? "cpu" : "cuda:0"}});
  std::vector<float> values(64 << 20);
  for (size_t i = 0; i < values.size(); i += 1021) values[i] = static_cast<float>(i);
  ASSERT_THAT(large.client().ImportSession("m", "s", Pack({256, 512, 512}, values)), IsOk());
  const Snapshot snapshot = large.client().ExportSession("m", "s").value();
  EXPECT_TRUE(snapshot.bytes.ends_with(
      {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)}));
}

TEST(Snapshots, ABadOneIsRefusedWithItsCauseAndCreatesNothing) {
  constexpr char kModel[] = "ssd-fp32";
  const client::Client& client = SharedServer().client();
  const RawSession session(SharedServer(), kModel);
  ASSERT_THAT(session.Send(session.Append(0, 9)), IsOk());
  const std::string good = session.Export().second;
  const auto replacing = [&](std::string_view from, std::string_view to) {
    return absl::StrReplaceAll(good, {{from, to}});
  };
  std::string flipped = good;
  flipped[good.size() - 4] ^= 1;
  const Shape shape = StateShape(SharedServer().op(kModel).spec);
  std::vector<float> values(NumElements(shape));
  values[100] = std::numeric_limits<float>::quiet_NaN();

  const struct {
    Reason reason;
    std::string cause;
    std::string file;
  } cases[] = {
      {Reason::kBadSnapshot, "truncated", ""},
      {Reason::kBadSnapshot, "truncated", good.substr(0, 40)},
      {Reason::kBadSnapshot, "truncated", good.substr(0, good.size() - 1)},
      {Reason::kBadSnapshot, "corrupt", good + "x"},
      {Reason::kBadSnapshot, "corrupt", "This is no safetensors file."},
      {Reason::kBadSnapshot, "checksum", flipped},
      {Reason::kBadSnapshot, "checksum", replacing(R"(position":"9")", R"(position":"8")")},
      {Reason::kNewerSnapshot, "version 2", replacing(R"(format":"1")", R"(format":"2")")},
      {Reason::kForeignSnapshot, "another model",
       RawSession(SharedServer(), "gla-fp32").Export().second},
      {Reason::kBadTensor, "shape", Pack({shape[0], shape[2], shape[1]}, values).bytes},
      {Reason::kBadValue, "element 100", Pack(shape, values).bytes},
  };
  for (const auto& [reason, cause, file] : cases) {
    EXPECT_THAT(client.ImportSession(kModel, "imported", {.bytes = file}),
                IsRefused(reason, cause));
    EXPECT_THAT(client.GetSession(kModel, "imported"), IsRefused(Reason::kUnknownSession));
  }
  EXPECT_EQ(SharedServer().Metric("rondo_transfer_used_bytes"), 0);

  const Snapshot snapshot{.bytes = good};
  EXPECT_THAT(client.ImportSession("nope", "imported", snapshot), IsRefused(Reason::kUnknownModel));
  EXPECT_THAT(client.ImportSession(kModel, "", snapshot), IsRefused(Reason::kBadRequest));
  EXPECT_THAT(client.ImportSession(kModel, session.id(), snapshot),
              IsRefused(Reason::kSessionExists));
  EXPECT_EQ(client.ImportSession(kModel, "imported", snapshot).value().position, 9);
}

TEST(Expiry, SkipsAKeptSession) {
  const TestServer server(SmallConfig({{"idle_timeout_seconds", 0.05}}));
  const client::Client& client = server.client();
  const auto expires = [&](const std::string& id) {
    return Eventually([&] { return !client.GetSession("m", id).ok(); });
  };
  // On a slow machine a session may expire before it can be kept.
  Session kept = server.NewSession("m");
  ASSERT_TRUE(Eventually([&] {
    kept = server.NewSession("m");
    return kept.Append({}).status.ok() && kept.Keep().ok();
  }));
  ASSERT_TRUE(expires(RawSession(server, "m").id()));
  EXPECT_TRUE(client.GetSession("m", kept.id()).value().kept);
  ASSERT_THAT(kept.Keep(false), IsOk());
  EXPECT_TRUE(expires(kept.id()));
}

TEST(Listing, GivesEachSessionOnceAcrossPages) {
  const TestServer server({.models = {{"a", FamilyModels().at("diagonal-fp32")},
                                      {"b", FamilyModels().at("diagonal-fp32")}}});
  constexpr size_t kPerModel = 1001;  // More than a page of the listing.
  std::vector<std::string> opened;
  for (const std::string model : {"a", "b"}) {
    std::vector<client::SessionAppend> opens;
    while (opens.size() < kPerModel) {
      const std::string id = absl::StrCat("two\nlines ", opens.size());
      opens.push_back({.model = model, .session = id, .open = true, .request_id = "o"});
      opened.push_back(model + id);
    }
    ASSERT_THAT(server.client().Append(opens), testing::Each(IsOk()));
  }
  const std::vector<SessionInfo> sessions = server.client().ListSessions().value();
  std::vector<std::string> listed;
  listed.reserve(sessions.size());
  for (const SessionInfo& session : sessions) listed.push_back(session.model + session.id);
  std::ranges::sort(opened);
  std::ranges::sort(listed);
  EXPECT_EQ(listed, opened);
  EXPECT_EQ(server.client().ListSessions("b").value().size(), kPerModel);
  EXPECT_THAT(server.client().ListSessions("nope"), IsRefused(Reason::kUnknownModel));
}

TEST(Saving, NeedsAStateFolder) {
  const RawSession session(SharedServer(), "kda-fp32");
  EXPECT_FALSE(SharedServer().client().ListModels().value().durable);
  EXPECT_THAT(SharedServer().client().SaveSession("kda-fp32", session.id(), 0),
              IsRefused(Reason::kNoStateDir));
}

TEST_P(Sessions, TiersAndSavesShowInListingsAndMetrics) {
  const TemporaryFolder folder;
  TestServer durable(SmallConfig({{"host_tier_bytes", 1 << 20}, {"save_interval_seconds", 0}}),
                     GetParam(), {{"--state-dir", folder / "state"}});
  const client::Client& client = durable.client();
  EXPECT_TRUE(client.ListModels().value().durable);
  const RawSession session(durable, "m");
  ASSERT_THAT(session.Send(session.Append(0, 5)), IsOk());
  const auto expect = [&](client::Tier tier, const std::string& name,
                          std::optional<int64_t> saved) {
    EXPECT_THAT(client.ListSessions().value(),
                ElementsAre(AllOf(Field(&SessionInfo::tier, tier),
                                  Field(&SessionInfo::saved_position, saved))));
    EXPECT_EQ(durable.Metric("rondo_tier_sessions", {"tier=\"" + name}), 1);
    EXPECT_GT(durable.Metric("rondo_tier_used_bytes", {"tier=\"" + name}), 0);
  };
  expect(client::Tier::kDevice, "device", std::nullopt);
  EXPECT_EQ(client.SaveSession("m", session.id(), 0).value().saved_position, 5);
  EXPECT_EQ(durable.Metric("rondo_save_duration_seconds_count"), 1);
  ASSERT_THAT(session.Send(session.Append(5, 2)), IsOk());
  expect(client::Tier::kDevice, "device", 5);
  EXPECT_EQ(durable.Metric("rondo_unsaved_sessions"), 1);

  durable.Stop();
  durable.Restart();
  expect(client::Tier::kDisk, "disk", 7);
  ASSERT_THAT(session.Send(session.Append(7, 1)), IsOk());
  expect(client::Tier::kDevice, "device", 7);
  EXPECT_EQ(
      durable.Metric("rondo_move_duration_seconds_count", {R"(from="disk")", R"(to="device")"}), 1);
}

}  // namespace
}  // namespace rondo::test
