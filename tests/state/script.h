// The oracle of these tests. A script is a series of appends, recorded once on a session that stays
// on the device. Any session that follows it must show the same bits, whatever happens in between.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/client.h"
#include "client/messages.h"
#include "tests/e2e/harness/checked_session.h"
#include "tests/e2e/harness/test_server.h"

namespace rondo::test {

// One append of a script.
struct ScriptStep {
  int64_t tokens = 1;
  bool draft = false;
  int64_t rewind = 0;  // Less than `tokens`, so that a position tells how many steps were taken.
};

// Prefills, decodes and drafts, over and over. After 3 and after 4 steps a draft is open, which the
// next step rewinds. With a prefill of 61 tokens, those two drafts first cross the end of a page.
std::vector<ScriptStep> MixedSteps(int count, int64_t prefill_tokens = 11);

class Script {
 public:
  enum class Snapshots { kAfterEachStep, kAtTheEnd };

  // Scripts with different seeds have different tokens. A model that is no operator must be a
  // language model with `same_bits`.
  Script(const TestServer& server, const std::string& model, uint32_t seed,
         std::span<const ScriptStep> steps, Snapshots snapshots = Snapshots::kAfterEachStep);

  const std::string& model() const { return model_; }
  int size() const { return static_cast<int>(recorded_.size()); }

  int64_t PositionAfter(int steps) const { return steps == 0 ? 0 : recorded_[steps - 1].end; }
  // The number of steps that end at this position, or nothing if it is in the middle of one.
  std::optional<int> StepsAt(int64_t position) const;

 private:
  friend struct Follower;

  struct Recorded {
    ScriptStep step;
    int64_t first_token = 0;
    int64_t end = 0;  // The position after it.
    size_t output_hash = 0;
    size_t snapshot_hash = 0;
  };

  std::string model_;
  std::optional<Inputs> inputs_;
  std::vector<int32_t> token_ids_;
  std::vector<Recorded> recorded_;
};

// A session that follows a script, which must outlive it. To follow a copy of the session, copy
// this and set the id and the epoch.
struct Follower {
  bool finished() const { return steps == script->size(); }
  int64_t position() const { return script->PositionAfter(steps); }

  // The append of the next step, which is the same request until that step has committed.
  client::SessionAppend Next() const;

  // Takes the result of Next. Returns its failure, or an error if its bits are not the script's.
  absl::Status Settle(const client::AppendResult& result);

  // Takes that many steps, or all that are left.
  absl::Status Advance(const client::Client& client, int count = 1);
  absl::Status Finish(const client::Client& client);  // And checks the state.

  // Exports the state, and returns an error unless it has the script's bits.
  absl::Status CheckState(const client::Client& client) const;

  absl::StatusOr<client::SessionInfo> Get(const client::Client& client) const;
  absl::StatusOr<client::SessionInfo> Save(const client::Client& client) const;
  absl::Status Close(const client::Client& client) const;

  const Script* script;
  std::string id = client::NewRequestId();
  uint64_t epoch = 0;  // 0 until the first step has opened it.
  int steps = 0;
  std::string request_prefix = client::NewRequestId();
};

// Takes the next step of each, in one message. Returns the first error.
absl::Status AdvanceTogether(const client::Client& client, std::span<Follower> followers);

}  // namespace rondo::test
