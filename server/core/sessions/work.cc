#include "server/core/sessions/work.h"

#include <cstring>

namespace rondo {

std::optional<Refusal> CheckWaiters(size_t waiters) {
  if (waiters < kMaxWaiters) return std::nullopt;
  return Refuse(Reason::kOverloaded, kMaxWaiters, " calls already wait for this request");
}

Refusal Moving(const SessionKey& key) {
  return Refuse(Reason::kSessionUnavailable, "session ", Quote(key.id),
                " is moving to another replica");
}

std::optional<Refusal> WhyCallerLeft(bool cancelled, absl::Time deadline, absl::Time now) {
  if (now >= deadline) {
    return Refuse(Reason::kDeadlineExceeded, "the deadline passed before the work could commit");
  }
  if (cancelled) {
    return Refuse(Reason::kCancelled, "the call was cancelled before the work could commit");
  }
  return std::nullopt;
}

void Waiter::Respond(AppendOutcome outcome) const {
  outcome.replayed |= retry_ && !outcome.answer.refusal;
  call_->outcomes[index_] = std::move(outcome);
  if (--call_->unanswered_ == 0) call_->OnAnswered();
}

std::vector<int32_t> QueuedAppend::Ids(const ModelPlan& model) const {
  std::vector<int32_t> ids(tokens);
  for (int64_t index = 0; index < tokens; ++index) {
    std::memcpy(&ids[index], payload->staged_input() + index * model.input_bytes, sizeof(int32_t));
  }
  return ids;
}

void IncomingState::Receive(Import& part) {
  upload = part.upload;
  state = std::move(part.state);
  next_page = part.pages.first + part.pages.count;
  pages = std::move(part.pages);
  waiters.push_back(std::move(part.on_answered));
}

void IncomingState::Respond(const Answer& answer) {
  // First, so that the client's next import finds the staging memory free.
  state.reset();
  pages = {};
  for (OnAnswer& waiter : std::exchange(waiters, {})) std::move(waiter)(answer);
}

}  // namespace rondo
