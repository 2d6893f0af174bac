#include "server/core/session.h"

#include <algorithm>

#include "absl/hash/hash.h"

namespace rondo {

std::optional<Refusal> Waiter::WhyGone(absl::Time now) const {
  if (now >= call_->deadline) {
    return Refuse(Reason::kDeadlineExceeded, "the deadline passed before the append could commit");
  }
  if (call_->cancelled_) {
    return Refuse(Reason::kCancelled, "the call was cancelled before the append could commit");
  }
  return std::nullopt;
}

void Waiter::Tell(AppendOutcome outcome) const {
  outcome.replayed |= retry_ && !outcome.answer.refusal;
  call_->outcomes[index_] = std::move(outcome);
  if (--call_->unanswered_ == 0) call_->OnAnswered();
}

void RecentCommits::Add(std::string_view request_id, Position position) {
  const size_t fingerprint = absl::HashOf(request_id, position);
  if (ring_.size() < kCapacity) {
    ring_.push_back(fingerprint);
  } else {
    ring_[oldest_] = fingerprint;
    oldest_ = (oldest_ + 1) % kCapacity;
  }
}

bool RecentCommits::Contains(std::string_view request_id, Position position) const {
  return std::ranges::find(ring_, absl::HashOf(request_id, position)) != ring_.end();
}

QueuedAppend* Session::FindQueued(std::string_view request_id) {
  for (Work& work : queue) {
    auto* append = std::get_if<QueuedAppend>(&work);
    if (append != nullptr && append->request_id == request_id) return append;
  }
  return nullptr;
}

Position Session::NextPosition() const {
  for (auto work = queue.rbegin(); work != queue.rend(); ++work) {
    if (const auto* last = std::get_if<QueuedAppend>(&*work)) return last->position + last->tokens;
  }
  return position;
}

Answer Session::MakeAnswer(std::optional<Refusal> refusal) const {
  if (!live) return {.refusal = std::move(refusal)};
  return {.refusal = std::move(refusal),
          .epoch = epoch,
          .position = position,
          .queued_tokens = static_cast<int64_t>(static_cast<uint64_t>(NextPosition()) -
                                                static_cast<uint64_t>(position))};
}

}  // namespace rondo
