// TLS, tokens and certificates; and identities, which share nothing but the server.
#include <chrono>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/append_stream.h"
#include "tests/e2e/harness/authority.h"
#include "tests/e2e/harness/matchers.h"
#include "tests/e2e/harness/shared_server.h"

namespace rondo::test {
namespace {

using client::Client;
using client::Credentials;
using client::Reason;
using testing::Each;
using testing::ElementsAre;
using testing::Field;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

constexpr char kAlice[] = "secret-token-of-alice";
constexpr char kAliceToo[] = "secret-spare-of-alice";
constexpr char kBob[] = "secret-token-of-bob";

class Access : public testing::Test {
 protected:
  std::string WriteIdentities(const std::string& quota_of_bob = "") const {
    WriteFile(folder_ / "identities.json",
              absl::StrCat(R"({"identities": [{"name": "alice", "tokens": [")", kAlice, R"(", ")",
                           kAliceToo, R"("]}, {"name": "bob", )", quota_of_bob, R"("tokens": [")",
                           kBob, R"("]}]})"));
    return folder_ / "identities.json";
  }

  Flags WithTls(Flags flags) {
    const Authority::Issued issued = authority_.Issue("server");
    flags.insert({{"--tls-cert", issued.certificate}, {"--tls-key", issued.key}});
    return flags;
  }

  Credentials Presenting(const Authority::Issued& issued, const std::string& token = "") const {
    return {.ca_file = authority_.certificate(),
            .certificate_file = issued.certificate,
            .key_file = issued.key,
            .token = token};
  }

  static Client Connect(const TestServer& server, const Credentials& credentials) {
    return Client::Create(server.address(), credentials, {.max_attempts = 1}).value();
  }

  static absl::StatusOr<std::string> Identify(const TestServer& server,
                                              const Credentials& credentials) {
    const absl::StatusOr<client::ServerInfo> info = Connect(server, credentials).ListModels();
    if (!info.ok()) return info.status();
    return info->identity;
  }

  static client::Session SessionOf(const Client& client, const std::string& id) {
    return {client, client.ListModels().value().models.front(), id};
  }

  // The outcome of every kind of call about a session.
  static std::vector<absl::Status> TryEverything(const Client& client, const std::string& id,
                                                 uint64_t epoch) {
    const client::SessionAppend append{
        .model = "m", .session = id, .epoch = epoch, .request_id = "a"};
    const std::vector<int32_t> prompt = {1};
    return {
        client.Append({&append, 1}).front().status,
        client::AppendStream(client).Send({&append, 1}).get().front().status,
        client.Rewind({.model = "m", .session = id, .epoch = epoch, .request_id = "r"}).status(),
        client.Generate({.model = "m",
                         .session = id,
                         .epoch = epoch,
                         .request_id = "g",
                         .prompt = prompt,
                         .max_tokens = 1},
                        [](const client::Drawn&) { return true; }),
        client.GetGeneration("m", id).status(),
        client
            .ForkSession(
                {.model = "m", .session = id, .epoch = epoch, .request_id = "f", .child = "c"})
            .status(),
        client.SaveSession("m", id, epoch).status(),
        client.KeepSession("m", id, epoch, true).status(),
        client.ExportSession("m", id).status(),
        client.CloseSession("m", id, epoch)};
  }

  TemporaryFolder folder_;
  Authority authority_;
  const Config language_model_{.checkpoints = {{"m", SmallCheckpoint()}}};
};

TEST_F(Access, TlsServesOnlyClientsThatSpeakIt) {
  const TestServer server(SmallConfig(), Device::kCpu, WithTls({}));
  EXPECT_EQ(Identify(server, {.ca_file = authority_.certificate()}).value(), "");
  EXPECT_THAT(Identify(server, {}), IsInDoubt(absl::StatusCode::kUnavailable));
  EXPECT_THAT(Identify(server, {.ca_file = Authority().certificate()}),
              IsInDoubt(absl::StatusCode::kUnavailable));
}

TEST_F(Access, AClientAcceptsFilesWithAByteOrderMarkAndCrLf) {
  const TestServer server(SmallConfig(), Device::kCpu,
                          WithTls({{"--identities", WriteIdentities()}}));
  const std::string byte_order_mark = "\xEF\xBB\xBF";
  WriteFile(folder_ / "token", absl::StrCat(byte_order_mark, kBob, "\r\n"));
  WriteFile(folder_ / "ca", byte_order_mark + ReadFile(authority_.certificate()));
  EXPECT_EQ(Identify(server, {.ca_file = folder_ / "ca", .token_file = folder_ / "token"}).value(),
            "bob");
}

TEST_F(Access, MutualTlsNamesTheCallerByItsCertificate) {
  const TestServer server(SmallConfig(), Device::kCpu,
                          WithTls({{"--tls-client-ca", authority_.certificate()}}));
  EXPECT_EQ(Identify(server, Presenting(authority_.Issue("carol"))).value(), "carol");
  const std::string workload = "spiffe://rondo.test/ns/a/sa/b";
  EXPECT_EQ(Identify(server, Presenting(authority_.Issue("", "URI:" + workload))).value(),
            workload);
  EXPECT_THAT(Identify(server, Presenting(authority_.Issue(""))),
              IsRefused(Reason::kUnauthenticated, "common name"));
  Authority stranger;
  for (const Authority::Issued& issued : {Authority::Issued{}, stranger.Issue("carol")}) {
    EXPECT_THAT(Identify(server, Presenting(issued)), IsInDoubt(absl::StatusCode::kUnavailable));
  }
}

TEST_F(Access, ListedIdentitiesAreTheOnlyOnesAndATokenOutranksACertificate) {
  const TestServer server(SmallConfig(), Device::kCpu,
                          WithTls({{"--tls-client-ca", authority_.certificate()},
                                   {"--identities", WriteIdentities()}}));
  const Authority::Issued alice = authority_.Issue("alice");
  const Authority::Issued proxy = authority_.Issue("proxy");
  EXPECT_EQ(Identify(server, Presenting(alice)).value(), "alice");
  EXPECT_EQ(Identify(server, Presenting(proxy, kBob)).value(), "bob");
  EXPECT_THAT(Identify(server, Presenting(proxy)), IsRefused(Reason::kUnauthenticated, "'proxy'"));
  EXPECT_THAT(Identify(server, Presenting(alice, "secret-but-wrong")),
              IsRefused(Reason::kUnauthenticated));
}

TEST_F(Access, EveryCallButHealthNeedsATokenAndNoTokenIsLogged) {
  TestServer server(language_model_, Device::kCpu,
                    {{"--identities", WriteIdentities()}, {"--log-level", "debug"}});
  client::Session session = SessionOf(Connect(server, {.token = kAlice}), "s");
  ASSERT_THAT(session.Append({}), IsOk());
  const client::Snapshot snapshot = session.Export().value();

  for (const std::string& token : {std::string(), absl::StrCat(kAlice, "x")}) {
    const Client stranger = Connect(server, {.token = token});
    std::vector<absl::Status> outcomes = TryEverything(stranger, "s", session.epoch());
    outcomes.push_back(stranger.ListModels().status());
    outcomes.push_back(stranger.ListSessions().status());
    outcomes.push_back(stranger.ImportSession("m", "i", snapshot).status());
    EXPECT_THAT(outcomes, Each(IsRefused(Reason::kUnauthenticated, "token")));
    EXPECT_THAT(stranger.WaitUntilReady(std::chrono::seconds(0)), IsOk());
  }
  EXPECT_THAT(Connect(server, {.token = kAliceToo}).GetSession("m", "s"), IsOk());
  EXPECT_THAT(server.Stop(), AllOf(HasSubstr("unauthenticated"), Not(HasSubstr("secret"))));
}

TEST_F(Access, AnIdentityCannotSeeOrTouchTheSessionsOfAnother) {
  TestServer server(language_model_, Device::kCpu,
                    {{"--identities", WriteIdentities()}, {"--state-dir", folder_ / "state"}});
  const Client alice = Connect(server, {.token = kAlice});
  const Client bob = Connect(server, {.token = kBob});
  client::Session hers = SessionOf(alice, "s");
  ASSERT_THAT(hers.Append({}), IsOk());

  EXPECT_THAT(TryEverything(bob, "s", hers.epoch()), Each(IsRefused(Reason::kUnknownSession)));
  EXPECT_THAT(bob.ListSessions().value(), IsEmpty());
  EXPECT_EQ(bob.ListModels().value().models.front().live_sessions, 0);
  EXPECT_EQ(alice.ListModels().value().models.front().live_sessions, 1);

  ASSERT_THAT(SessionOf(bob, "s").AppendTokens(std::vector{1, 2, 3}), IsOk());
  server.Stop();
  server.Restart();
  const auto sessions_of = [&](const char* token) {
    return Client::Create(server.address(), {.token = token}).value().ListSessions().value();
  };
  EXPECT_THAT(sessions_of(kAlice), ElementsAre(Field(&client::SessionInfo::position, 0)));
  EXPECT_THAT(sessions_of(kBob), ElementsAre(Field(&client::SessionInfo::position, 3)));
}

TEST_F(Access, AQuotaBindsOnlyItsIdentity) {
  const int64_t state_bytes = StateBytes(SmallConfig().models.at("m").spec);
  for (const auto& [key, value] :
       {std::pair<std::string, int64_t>("max_sessions", 2), {"max_state_bytes", 2 * state_bytes}}) {
    const TestServer server(
        SmallConfig(), Device::kCpu,
        {{"--identities", WriteIdentities(absl::StrCat("\"", key, "\": ", value, ", "))}});
    const Client bob = Connect(server, {.token = kBob});
    client::Session first = SessionOf(bob, "1");
    ASSERT_THAT(first.Append({}), IsOk());
    const client::Session second = first.Fork("2").value();

    const auto over_quota = IsRefused(Reason::kQuotaExceeded, key);
    EXPECT_THAT(SessionOf(bob, "3").Append({}), over_quota);
    EXPECT_THAT(first.Fork("3").status(), over_quota);
    EXPECT_THAT(bob.ImportSession("m", "3", first.Export().value()), over_quota);
    for (const char* id : {"1", "2", "3"}) {
      EXPECT_THAT(SessionOf(Connect(server, {.token = kAlice}), id).Append({}), IsOk());
    }
    ASSERT_THAT(second.Close(), IsOk());
    EXPECT_THAT(SessionOf(bob, "3").Append({}), IsOk());
  }
}

TEST_F(Access, ABadFileStopsTheStartAndIsNamed) {
  const Authority::Issued issued = authority_.Issue("server");
  const std::string keyless = folder_ / "keyless.json";
  WriteFile(keyless, R"({"identities": [{"name": "carol"}]})");
  const std::pair<Flags, std::string> cases[] = {
      {{{"--tls-cert", issued.certificate}}, "--tls-key"},
      {{{"--tls-client-ca", authority_.certificate()}}, "--tls-cert"},
      {WithTls({{"--tls-cert", ""}}), "--tls-cert"},
      {WithTls({{"--tls-client-ca", ""}}), "--tls-client-ca"},
      {{{"--identities", ""}}, "--identities"},
      {WithTls({{"--tls-cert", issued.key}}), issued.key + ": is not a certificate"},
      {WithTls({{"--tls-key", issued.certificate}}), "is not an unencrypted private key"},
      {WithTls({{"--tls-key", issued.key}}), issued.key + ": is not the key of"},
      {WithTls({{"--tls-client-ca", keyless}}), "keyless.json: is not a certificate"},
      {{{"--identities", folder_ / "absent.json"}}, "absent.json"},
      {{{"--identities", keyless}}, "'carol' could never call"},
  };
  for (const auto& [flags, cause] : cases) {
    EXPECT_THAT(Process("rondo-server", ServerArguments(flags)).Wait(), FailsWith(cause, cause));
  }
}

}  // namespace
}  // namespace rondo::test
