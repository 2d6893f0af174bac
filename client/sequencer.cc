#include "client/sequencer.h"

#include <algorithm>
#include <utility>

#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"
#include "client/reason.h"

namespace rondo::client {
namespace {

bool StartsEpoch(const SessionAppend& append) { return append.open || append.rewind > 0; }

int64_t PositionAfter(const SessionAppend& append) {
  return append.position - std::max<int64_t>(append.rewind, 0) + append.tokens();
}

// A decode whose result is not finite commits all the same, and the session's place tells so.
bool HasCommitted(const SessionAppend& append, const AppendResult& result) {
  const Reason reason = ReasonOf(result.status);
  if (reason != Reason::kNotFinite) return result.status.ok() || reason == Reason::kReplyLost;
  return result.epoch != 0 && (result.epoch != append.epoch || result.position != append.position);
}

}  // namespace

Sequencer::Sequencer(std::string model, std::string id, const SessionInfo& at)
    : model_(std::move(model)),
      id_(std::move(id)),
      epoch_(at.epoch),
      confirmed_{.position = at.position},
      next_(confirmed_) {}

uint64_t Sequencer::epoch() const {
  const std::lock_guard lock(mutex_);
  return epoch_;
}

int64_t Sequencer::position() const {
  const std::lock_guard lock(mutex_);
  return confirmed_.position;
}

bool Sequencer::awaits_epoch() const {
  const std::lock_guard lock(mutex_);
  return next_.awaits_epoch;
}

absl::Status Sequencer::Hold(const void* sender) {
  const std::lock_guard lock(mutex_);
  if (holds_ > 0 && holder_ != sender) return InUse();
  holder_ = sender;
  ++holds_;
  return absl::OkStatus();
}

void Sequencer::Release() {
  const std::lock_guard lock(mutex_);
  --holds_;
}

std::string Sequencer::NextRequestId(size_t content) const {
  const std::lock_guard lock(mutex_);
  return absl::StrCat(request_prefix_, "-", absl::Hex(next_.position), "-",
                      absl::Hex(absl::HashOf(next_.appends, content)));
}

void Sequencer::Prepare(SessionAppend& append, size_t content) {
  append.model = model_;
  append.session = id_;
  append.request_id = NextRequestId(content);
  const std::lock_guard lock(mutex_);
  append.open = epoch_ == 0;
  // With the old epoch, a step behind a rewind might run although the rewind was refused.
  append.epoch = next_.awaits_epoch ? 0 : epoch_;
  append.position = next_.position;
  next_ = {.position = PositionAfter(append),
           .appends = next_.appends + 1,
           .awaits_epoch = next_.awaits_epoch || StartsEpoch(append)};
  ++unsettled_;
}

void Sequencer::Settle(const SessionAppend& append, const AppendResult& result) {
  const std::lock_guard lock(mutex_);
  if (HasCommitted(append, result)) {
    if (StartsEpoch(append)) epoch_ = result.epoch;
    confirmed_ = {.position = PositionAfter(append), .appends = confirmed_.appends + 1};
  }
  if (--unsettled_ == 0) next_ = confirmed_;
}

void Sequencer::Confirm(int64_t position) {
  const std::lock_guard lock(mutex_);
  confirmed_ = next_ = {.position = position, .appends = confirmed_.appends + 1};
}

bool Sequencer::IsOwnRequest(const std::string& request_id) const {
  return request_id.starts_with(request_prefix_);
}

absl::StatusOr<SessionFork> Sequencer::PrepareFork(const std::string& child) {
  const std::lock_guard lock(mutex_);
  if (holds_ > 0) return InUse();
  std::erase_if(forks_in_doubt_, [&](const SessionFork& fork) {
    return fork.epoch != epoch_ || fork.position != confirmed_.position;
  });
  const auto doubted = std::ranges::find(forks_in_doubt_, child, &SessionFork::child);
  if (doubted == forks_in_doubt_.end()) {
    return SessionFork{.model = model_,
                       .session = id_,
                       .epoch = epoch_,
                       .position = confirmed_.position,
                       .request_id = NewRequestId(),
                       .child = child};
  }
  SessionFork fork = std::move(*doubted);
  forks_in_doubt_.erase(doubted);
  return fork;
}

void Sequencer::LeaveInDoubt(SessionFork fork) {
  const std::lock_guard lock(mutex_);
  forks_in_doubt_.push_back(std::move(fork));
}

absl::Status Sequencer::InUse() const {
  return Failure(absl::StatusCode::kInvalidArgument, Reason::kBadRequest,
                 absl::StrCat("session '", id_, "' is in use by another call or a pipeline"));
}

}  // namespace rondo::client
