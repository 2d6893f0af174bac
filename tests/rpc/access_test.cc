// What needs no server. tests/e2e/access_test.cc has the rest.
#include "server/rpc/access.h"

#include <string>
#include <utility>
#include <vector>

#include "gmock/gmock.h"
#include "server/config/identities.h"
#include "tests/e2e/harness/temporary_folder.h"

namespace rondo::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::Optional;

absl::StatusOr<std::vector<Identity>> Load(const std::string& entries) {
  const TemporaryFolder folder;
  WriteFile(folder / "identities.json", R"({"identities": [)" + entries + "]}");
  return LoadIdentities(folder / "identities.json");
}

TEST(IdentitiesTest, HaveTokensAndQuotas) {
  const std::vector<Identity> identities =
      Load(R"({"name": "a", "tokens": ["secret-0123456789"], "max_state_bytes": 5},
              {"name": "b", "max_sessions": 0})")
          .value();
  ASSERT_EQ(identities.size(), 2);
  EXPECT_THAT(identities[0].tokens, ElementsAre("secret-0123456789"));
  EXPECT_EQ(identities[0].quota.max_state_bytes, 5);
  EXPECT_EQ(identities[0].quota.max_sessions, Quota().max_sessions);
  EXPECT_EQ(identities[1].quota.max_sessions, 0);
}

TEST(IdentitiesTest, AnErrorNamesTheCauseButNoToken) {
  const std::pair<std::string, std::string> cases[] = {
      {"", "at least one"},
      {R"({"secret-0123456789": "a"})", "is not JSON of the form"},
      {R"({"name": "a", "tokens": [secret-0123456789]})", "line 1: is not JSON of the form"},
      {"{\"name\": \"a\",\n\n\"tokns\": []}", "line 3: is not JSON"},
      {R"({"tokens": ["secret-0123456789"]})", "identities[0]: name must be"},
      {R"({"name": "a"}, {"name": "a"})", "identities[1]: name is an earlier"},
      {R"({"name": "a", "tokens": ["secret"]})", "tokens must each be 16 to"},
      {R"({"name": "a", "tokens": ["secret 0123456789"]})", "no spaces"},
      {R"({"name": "a", "tokens": ["secret-0123456789"]},
          {"name": "b", "tokens": ["secret-0123456789"]})",
       "identities[1]: tokens repeats"},
      {R"({"name": "a", "max_sessions": -1})", "max_sessions must be"},
  };
  for (const auto& [entries, cause] : cases) {
    EXPECT_THAT(Load(entries).status().ToString(),
                AllOf(HasSubstr("identities.json"), HasSubstr(cause), Not(HasSubstr("secret"))));
  }
}

TEST(IdentitiesTest, MayStartWithAByteOrderMark) {
  const TemporaryFolder folder;
  WriteFile(folder / "identities.json", "\xEF\xBB\xBF{\"identities\": [{\"name\": \"a\"}]}");
  EXPECT_EQ(LoadIdentities(folder / "identities.json").value().front().name, "a");
}

TEST(AccessTest, WarnsOnlyBeyondLoopback) {
  const Access open = Access::Make({}, {}).value();
  const Identity identity{.name = "a", .tokens = {"secret-0123456789"}};
  const Access plaintext_tokens = Access::Make({}, {&identity, 1}).value();
  for (const char* address : {"127.0.0.1:1", "127.8.9.10:1", "[::1]:1", "LocalHost:1"}) {
    EXPECT_EQ(open.WarningFor(address), std::nullopt) << address;
    EXPECT_TRUE(open.CheckExposure(address).ok()) << address;
    EXPECT_EQ(plaintext_tokens.WarningFor(address), std::nullopt) << address;
  }
  for (const char* address : {"0.0.0.0:1", "[::]:1", "192.0.2.127:1", "127.0.0.1.example:1"}) {
    EXPECT_THAT(open.WarningFor(address), Optional(HasSubstr("no authentication"))) << address;
    EXPECT_FALSE(open.CheckExposure(address).ok()) << address;
    EXPECT_TRUE(plaintext_tokens.CheckExposure(address).ok()) << address;
    EXPECT_THAT(plaintext_tokens.WarningFor(address), Optional(HasSubstr("in the clear")));
  }
}

}  // namespace
}  // namespace rondo::test
