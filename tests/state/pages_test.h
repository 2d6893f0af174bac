// A server whose models have attention, and so states that grow by pages.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kernels/page.h"
#include "tests/state/state_test.h"

namespace rondo::test {

class PagesTest : public StateTest {
 protected:
  static constexpr char kAttentionOnly[] = "llama";
  static constexpr const char* kPagedModels[] = {kHybrid, "granitemoehybrid", kAttentionOnly};
  static constexpr int64_t kContext = 1024;

  // So little transfer memory that exports and imports go a page or two at a time.
  static Config PagedConfig(Limits limits = {}) {
    limits.insert(
        {{"state_pool_bytes", 8 << 20}, {"prefill_slots", 1}, {"transfer_bytes", 300'000}});
    Config config{.limits = limits};
    for (const char* model : kPagedModels) {
      (config.checkpoints[model] = SmallCheckpoint(model)).max_context_tokens = kContext;
    }
    return config;
  }

  static std::vector<int32_t> Ids(int64_t count, int32_t first = 3) {
    std::vector<int32_t> ids(count);
    for (int64_t index = 0; index < count; ++index) ids[index] = (first + index * index) % 101;
    return ids;
  }

  client::Session Prefill(const std::string& model, int64_t tokens) const {
    client::Session session = server_->NewSession(model);
    EXPECT_THAT(session.AppendTokens(Ids(tokens)), IsOk());
    return session;
  }

  // Appends the tokens, and returns the bytes of their log-probabilities.
  static std::string Scores(client::Session& session, std::span<const int32_t> ids,
                            client::AppendOptions options = {}) {
    options.readout = client::Readout::kLogProbabilities;
    const client::Progress progress = session.AppendTokens(ids, options);
    EXPECT_THAT(progress, IsOk());
    return progress.outputs.at(0).data;
  }

  static std::string Exported(const client::Session& session) {
    return session.Export().value().bytes;
  }

  int64_t PageBytes(const std::string& model) const {
    return server_->Model(model).state_bytes_per_token * kPageTokens;
  }

  double PagesIn(const std::string& tier) const {
    return server_->Metric("rondo_tier_pages", {"tier=\"" + tier + "\""});
  }
};

}  // namespace rondo::test
