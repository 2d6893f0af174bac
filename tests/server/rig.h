#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <ostream>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "server/core/scheduler.h"
#include "server/engine/staging.h"
#include "tests/server/hash_backend.h"

namespace rondo {

inline void PrintTo(Reason reason, std::ostream* out) { *out << NameOf(reason); }

namespace test {

inline std::optional<Reason> ReasonOf(const Answer& answer) {
  return answer.refusal ? std::optional(answer.refusal->reason) : std::nullopt;
}

struct RecordedCall final : AppendCall {
  void OnAnswered() override {
    EXPECT_FALSE(std::exchange(answered, true)) << "answered twice";
    for (const AppendOutcome& outcome : outcomes) {
      if (outcome.payload != nullptr) outcome.payload->ReadOutput();
    }
  }

  bool GoneAt(absl::Time now) const { return cancelled || now >= deadline; }

  bool answered = false;
  bool cancelled = false;
};

struct RecordedExport {
  std::optional<Answer> answer;
  uint64_t state = 0;
};

// A scheduler and a HashBackend, with the test in the engine's place: it owns the clock, and says
// when each job starts and ends.
struct Rig {
  Rig(const std::vector<ModelPlan>& models, const Limits& rig_limits)
      : limits(rig_limits),
        backend(models, limits, /*polls_per_job=*/1),
        staging(backend.staging().first(limits.staging_bytes)),
        transfers(backend.staging().last(limits.transfer_bytes)),
        scheduler(models, limits, Epoch{1}) {}

  // Gives the append its payload, or the refusal that a reactor would.
  Append Stage(Append append, const Words& tokens) {
    append.tokens = std::ssize(tokens);
    if (!append.refusal) append.payload = StageWords(staging, tokens);
    if (!append.refusal && !append.payload) append.refusal = Refuse(Reason::kOverloaded, "staging");
    return append;
  }

  std::shared_ptr<RecordedCall> Submit(std::vector<Append> appends,
                                       absl::Duration timeout = absl::InfiniteDuration()) {
    auto call = std::make_shared<RecordedCall>();
    call->appends = std::move(appends);
    call->deadline = now + timeout;
    scheduler.Submit(call, now);
    return call;
  }

  void Cancel(RecordedCall& call) {
    call.cancelled = true;
    scheduler.Cancel(call, now);
  }

  std::shared_ptr<RecordedExport> SubmitExport(const SessionKey& key) {
    auto result = std::make_shared<RecordedExport>();
    const Lease state = transfers.Allocate(kWordBytes);
    const auto record = [result, state](Answer answer) {
      std::memcpy(&result->state, state.get(), kWordBytes);
      result->answer = std::move(answer);
    };
    scheduler.Submit(Export{.session = key, .state = state, .on_answered = record}, now);
    return result;
  }

  Answer SubmitImport(Import request, uint64_t state) {
    request.state = transfers.Allocate(kWordBytes);
    std::memcpy(request.state.get(), &state, kWordBytes);
    return scheduler.Submit(std::move(request), now);
  }

  std::optional<Job> Start(int lane) {
    std::optional<Job> job = scheduler.Start(lane, now);
    if (job) backend.Start(lane, *job);
    return job;
  }

  void Finish(int lane) { scheduler.Finish(lane, *backend.Poll(lane), now); }

  const Limits limits;
  absl::Time now;
  HashBackend backend;
  Staging staging;
  Staging transfers;
  Scheduler scheduler;
};

}  // namespace test
}  // namespace rondo
