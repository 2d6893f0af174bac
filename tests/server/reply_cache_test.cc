#include "server/core/sessions/reply_cache.h"

#include <algorithm>
#include <array>
#include <memory>
#include <string>
#include <vector>

#include "gtest/gtest.h"

namespace rondo::test {
namespace {

constexpr int64_t kEmptyReplyBytes = 512;

TEST(ReplyCache, KeepsExactlyTheLatestThatFit) {
  for (const int capacity : {1, 255, 256, 700}) {
    ReplyCache cache(capacity * kEmptyReplyBytes);
    ReplyCache::Chain chain;
    std::vector<std::weak_ptr<Payload>> payloads;
    for (int i = 0; i < 1500; ++i) {
      const auto payload = std::make_shared<Payload>(nullptr, nullptr, std::span<std::byte>());
      payloads.push_back(payload);
      cache.Add(chain, "", {.request = {.request_id = std::to_string(i)}, .payload = payload});

      const int oldest = std::max(0, i + 1 - capacity);
      ASSERT_EQ(cache.Find(chain, {}, std::to_string(oldest)).value().payload,
                payloads[oldest].lock());
      if (oldest == 0) continue;
      ASSERT_FALSE(cache.Find(chain, {}, std::to_string(oldest - 1)));
      ASSERT_TRUE(payloads[oldest - 1].expired());
    }
    const auto latest = cache.Latest(chain, 2000, 2000 * kEmptyReplyBytes);
    ASSERT_EQ(latest.size(), capacity);
    for (int i = 0; i < capacity; ++i) {
      EXPECT_EQ(latest[i].request.request_id, std::to_string(1500 - capacity + i));
    }
  }
}

TEST(ReplyCache, ABusyOwnerPushesOutNoMoreThanItsShare) {
  ReplyCache cache(100 * kEmptyReplyBytes);
  const auto add = [&](ReplyCache::Chain& chain, const std::string& owner, int count) {
    for (int i = 0; i < count; ++i) {
      cache.Add(chain, owner,
                {.request = {.request_id = std::to_string(chain.latest)},
                 .payload = std::make_shared<Payload>(nullptr, nullptr, std::span<std::byte>())});
    }
  };
  const auto kept = [&](const ReplyCache::Chain& chain) {
    return cache.Latest(chain, 2000, 2000 * kEmptyReplyBytes).size();
  };
  ReplyCache::Chain quiet;
  ReplyCache::Chain busy;
  add(quiet, "ann", 10);
  add(busy, "ben", 1000);
  EXPECT_EQ(kept(quiet), 10);
  EXPECT_EQ(kept(busy), 90);
  EXPECT_TRUE(cache.Find(quiet, {}, "0"));
  EXPECT_FALSE(cache.Find(busy, {}, "0"));
  add(quiet, "ann", 1000);
  EXPECT_EQ(kept(quiet), 50);
  EXPECT_EQ(kept(busy), 50);
}

TEST(ReplyCache, ALargeReplyPushesOutThoseOfAnOwnerThatHoldsMore) {
  ReplyCache cache(100 * kEmptyReplyBytes);
  std::vector<std::byte> output(24 * kEmptyReplyBytes);  // With it, a reply takes a quarter.
  const auto add = [&](ReplyCache::Chain& chain, const std::string& owner, const std::string& id) {
    cache.Add(chain, owner,
              {.request = {.request_id = id},
               .payload = std::make_shared<Payload>(nullptr, nullptr, std::span(output))});
  };
  ReplyCache::Chain quiet;
  ReplyCache::Chain busy;
  for (const char* id : {"a", "b", "c", "d"}) add(busy, "ben", id);
  for (const char* id : {"a", "b"}) add(quiet, "ann", id);

  EXPECT_TRUE(cache.Find(quiet, {}, "a"));
  EXPECT_TRUE(cache.Find(quiet, {}, "b"));
  EXPECT_FALSE(cache.Find(busy, {}, "b"));
  EXPECT_TRUE(cache.Find(busy, {}, "c"));
}

TEST(ReplyCache, KeepsOnlyThePlaceOfAnOutputInSharedMemory) {
  std::array<std::byte, 1> region{};
  ReplyCache cache(kEmptyReplyBytes);
  ReplyCache::Chain chain;
  const auto payload = Payload::Delivering(nullptr, nullptr, region.data(), 7);
  cache.Add(chain, "", {.request = {.request_id = "a"}, .payload = payload});
  EXPECT_EQ(payload.use_count(), 1);

  for (const ReplyCache::Reply& reply :
       {cache.Find(chain, {}, "a").value(), cache.Latest(chain, 1, kEmptyReplyBytes).at(0)}) {
    EXPECT_TRUE(reply.payload->delivers());
    EXPECT_EQ(reply.payload->place(), 7);
  }
}

}  // namespace
}  // namespace rondo::test
