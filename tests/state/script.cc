#include "tests/state/script.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <random>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"

namespace rondo::test {
namespace {

size_t HashOf(const std::string& bytes) { return std::hash<std::string>()(bytes); }

absl::Status Mismatch(std::string_view what, const Follower& follower) {
  return absl::UnknownError(absl::StrCat(what, " of session ", follower.id,
                                         " is not the script's, after step ", follower.steps));
}

}  // namespace

std::vector<ScriptStep> MixedSteps(int count, int64_t prefill_tokens) {
  const ScriptStep cycle[] = {
      {.tokens = prefill_tokens},   {.tokens = 1},
      {.tokens = 5, .draft = true}, {.tokens = 8, .draft = true, .rewind = 2},
      {.tokens = 4, .rewind = 3},   {.tokens = 2}};
  std::vector<ScriptStep> steps(count);
  for (int index = 0; index < count; ++index) steps[index] = cycle[index % std::size(cycle)];
  return steps;
}

Script::Script(const TestServer& server, const std::string& model, uint32_t seed,
               std::span<const ScriptStep> steps, Snapshots snapshots)
    : model_(model) {
  int64_t tokens = 0;
  for (const ScriptStep& step : steps) {
    recorded_.push_back({step, tokens, PositionAfter(size()) + step.tokens - step.rewind});
    tokens += step.tokens;
  }
  if (const client::ModelInfo info = server.Model(model); info.is_language_model()) {
    std::mt19937 random(seed);
    token_ids_.resize(tokens);
    for (int32_t& id : token_ids_) id = random() % info.vocabulary_size;
  } else {
    const OperatorSpec& spec = server.op(model).spec;
    inputs_.emplace(spec, Tokens(spec, tokens, seed));
  }

  const client::Client& client = server.client();
  Follower leader{this};
  for (Recorded& recorded : recorded_) {
    const client::AppendResult result = client.Append({{leader.Next()}}).front();
    EXPECT_EQ(result.status, absl::OkStatus());
    recorded.output_hash = HashOf(result.outputs.at(0).data);
    EXPECT_EQ(leader.Settle(result), absl::OkStatus());
    if (snapshots == Snapshots::kAfterEachStep || leader.finished()) {
      recorded.snapshot_hash = HashOf(client.ExportSession(model, leader.id).value().bytes);
    }
  }
  EXPECT_EQ(leader.Close(client), absl::OkStatus());
}

std::optional<int> Script::StepsAt(int64_t position) const {
  const auto found = std::ranges::find(recorded_, position, &Recorded::end);
  if (found == recorded_.end()) return std::nullopt;
  return found - recorded_.begin() + 1;
}

client::SessionAppend Follower::Next() const {
  const Script::Recorded& recorded = script->recorded_.at(steps);
  client::SessionAppend append{.model = script->model(),
                               .session = id,
                               .open = epoch == 0,
                               .epoch = epoch,
                               .position = position(),
                               .request_id = absl::StrCat(request_prefix, "-", steps),
                               .draft = recorded.step.draft,
                               .rewind = recorded.step.rewind};
  if (script->inputs_) {
    append.inputs = script->inputs_->Slice(recorded.first_token, recorded.step.tokens);
  } else {
    append.token_ids =
        std::span(script->token_ids_).subspan(recorded.first_token, recorded.step.tokens);
    append.readout = client::Readout::kLogProbabilities;
  }
  return append;
}

absl::Status Follower::Settle(const client::AppendResult& result) {
  ABSL_RETURN_IF_ERROR(result.status);
  const Script::Recorded& recorded = script->recorded_[steps++];
  epoch = result.epoch;
  if (result.position != recorded.end) return Mismatch("the position", *this);
  if (HashOf(result.outputs.at(0).data) != recorded.output_hash)
    return Mismatch("the output", *this);
  return absl::OkStatus();
}

absl::Status Follower::Advance(const client::Client& client, int count) {
  for (; count > 0 && !finished(); --count) {
    ABSL_RETURN_IF_ERROR(AdvanceTogether(client, {this, 1}));
  }
  return absl::OkStatus();
}

absl::Status Follower::Finish(const client::Client& client) {
  ABSL_RETURN_IF_ERROR(Advance(client, script->size()));
  return CheckState(client);
}

absl::Status Follower::CheckState(const client::Client& client) const {
  ABSL_ASSIGN_OR_RETURN(const client::Snapshot snapshot, client.ExportSession(script->model(), id));
  if (HashOf(snapshot.bytes) == script->recorded_.at(steps - 1).snapshot_hash)
    return absl::OkStatus();
  return Mismatch("the state", *this);
}

absl::StatusOr<client::SessionInfo> Follower::Get(const client::Client& client) const {
  return client.GetSession(script->model(), id);
}

absl::StatusOr<client::SessionInfo> Follower::Save(const client::Client& client) const {
  return client.SaveSession(script->model(), id, epoch);
}

absl::Status Follower::Close(const client::Client& client) const {
  return client.CloseSession(script->model(), id, epoch);
}

absl::Status AdvanceTogether(const client::Client& client, std::span<Follower> followers) {
  std::vector<client::SessionAppend> appends;
  for (const Follower& follower : followers) appends.push_back(follower.Next());
  const std::vector<client::AppendResult> results = client.Append(appends);
  absl::Status status;
  for (size_t i = 0; i < followers.size(); ++i) status.Update(followers[i].Settle(results[i]));
  return status;
}

}  // namespace rondo::test
