#include "client/pipeline.h"

#include <algorithm>
#include <utility>

#include "client/reason.h"
#include "client/retry.h"
#include "client/sequencer.h"

namespace rondo::client {

Pipeline::Pipeline(Client client) : client_(std::move(client)) {}

Pipeline::~Pipeline() {
  stream_.reset();
  while (!in_flight_.empty()) SettleOldest(AwaitOldest());
}

void Pipeline::Send(std::span<const Step> steps, const SharedBatch* shared) {
  const std::lock_guard lock(mutex_);
  const auto awaits_epoch = [](const Step& step) {
    return step.session->sequencer_->awaits_epoch();
  };
  while (!in_flight_.empty() && std::ranges::any_of(steps, awaits_epoch)) Advance();
  if (!stream_ || (in_flight_.empty() && stream_->ended())) stream_.emplace(client_);

  Message& message = in_flight_.emplace_back();
  absl::StatusOr<std::vector<SessionAppend>> appends = Session::PrepareAll(steps, shared, this);
  if (!appends.ok()) {
    std::promise<std::vector<AppendResult>> refusal;
    refusal.set_value({steps.size(), {.status = appends.status()}});
    message.results = refusal.get_future();
    return;
  }
  for (const Step& step : steps) message.sessions.push_back(step.session);
  message.appends = *std::move(appends);
  message.deadline =
      std::chrono::steady_clock::now() + TimeFor(client_.policy(), TotalEffort(message.appends));
  message.results = stream_->Send(message.appends);
}

std::vector<AppendResult> Pipeline::Receive() {
  const std::lock_guard lock(mutex_);
  if (settled_.empty() && in_flight_.empty()) {
    return {{.status = Failure(absl::StatusCode::kInvalidArgument, Reason::kBadRequest,
                               "the pipeline has no message pending")}};
  }
  if (settled_.empty()) Advance();
  std::vector<AppendResult> results = std::move(settled_.front());
  settled_.pop_front();
  return results;
}

size_t Pipeline::pending() const {
  const std::lock_guard lock(mutex_);
  return in_flight_.size() + settled_.size();
}

std::vector<AppendResult> Pipeline::AwaitOldest() {
  Message& message = in_flight_.front();
  if (message.results.wait_until(message.deadline) == std::future_status::timeout) {
    stream_->Cancel(absl::DeadlineExceededError("the server did not answer in time"));
  }
  return message.results.get();
}

void Pipeline::SettleOldest(std::vector<AppendResult> results) {
  const Message& message = in_flight_.front();
  for (size_t i = 0; i < message.sessions.size(); ++i) {
    message.sessions[i]->Settle(message.appends[i], results[i]);
  }
  in_flight_.pop_front();
  settled_.push_back(std::move(results));
}

void Pipeline::Advance() {
  // After a failure, the messages in flight may name wrong positions. All of them are settled now,
  // by unary calls where they need repeating, so that the next Send starts from confirmed
  // positions.
  bool failed = false;
  bool resending = false;
  bool gave_up = client_.policy().max_attempts <= 1;
  do {
    std::vector<AppendResult> results = AwaitOldest();
    failed |= !std::ranges::all_of(results, &absl::Status::ok, &AppendResult::status);
    resending |= !FindTransient(results).ok();
    if (resending && !gave_up) {
      Resend(in_flight_.front().appends, results, [&](auto some) { return client_.Append(some); });
      gave_up = !FindTransient(results).ok();
    }
    SettleOldest(std::move(results));
  } while (failed && !in_flight_.empty());
}

}  // namespace rondo::client
