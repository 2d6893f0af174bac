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

Draft Draft::After(const QueuedAppend& append) const {
  if (append.tokens > 0) return {.rewindable = append.draft ? append.tokens : 0};
  return {.rewindable = rewindable - append.rewind, .dropped = dropped + append.rewind};
}

void RecentCommits::Add(Epoch epoch, std::string_view request_id, Position position) {
  const size_t fingerprint = absl::HashOf(epoch, request_id, position);
  if (ring_.size() < kCapacity) {
    ring_.push_back(fingerprint);
  } else {
    ring_[oldest_] = fingerprint;
    oldest_ = (oldest_ + 1) % kCapacity;
  }
}

bool RecentCommits::Contains(Epoch epoch, std::string_view request_id, Position position) const {
  return std::ranges::find(ring_, absl::HashOf(epoch, request_id, position)) != ring_.end();
}

QueuedAppend* Session::FindQueued(std::string_view request_id) {
  for (Work& work : queue) {
    auto* append = std::get_if<QueuedAppend>(&work);
    if (append != nullptr && append->request_id == request_id) return append;
  }
  return nullptr;
}

Session::Outlook Session::LookAhead() const {
  Outlook outlook{.epoch = epoch, .position = position, .draft = draft};
  for (const Work& work : queue) {
    const auto* append = std::get_if<QueuedAppend>(&work);
    if (append == nullptr) continue;
    outlook = {.epoch = append->next_epoch,
               .position = append->end(),
               .draft = outlook.draft.After(*append),
               .queued_tokens = outlook.queued_tokens + append->tokens};
  }
  return outlook;
}

Answer Session::MakeAnswer(std::optional<Refusal> refusal) const {
  if (!live) return {.refusal = std::move(refusal)};
  return {.refusal = std::move(refusal),
          .epoch = epoch,
          .position = position,
          .queued_tokens = LookAhead().queued_tokens,
          .rewindable_tokens = draft.rewindable};
}

}  // namespace rondo
