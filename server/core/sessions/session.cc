#include "server/core/sessions/session.h"

#include <utility>

namespace rondo {

QueuedAppend* Session::FindQueued(std::string_view request_id) {
  for (Work& work : queue) {
    auto* append = std::get_if<QueuedAppend>(&work);
    if (append != nullptr && !append->is_prompt() && append->request_id == request_id) {
      return append;
    }
  }
  return nullptr;
}

Session::Projection Session::LookAhead() const {
  Projection projection{
      .epoch = record.epoch, .position = position, .rewindable_tokens = rewindable_tokens};
  for (const Work& work : queue) {
    const auto* append = std::get_if<QueuedAppend>(&work);
    if (append == nullptr) continue;
    projection = {.epoch = append->next_epoch,
                  .position = append->end(),
                  .rewindable_tokens = append->RewindableAfter(projection.rewindable_tokens),
                  .queued_tokens = projection.queued_tokens + append->tokens};
  }
  return projection;
}

Answer Session::MakeAnswer(std::optional<Refusal> refusal) const {
  if (!live) return {.refusal = std::move(refusal)};
  return {.refusal = std::move(refusal),
          .epoch = record.epoch,
          .position = position,
          .queued_tokens = LookAhead().queued_tokens,
          .rewindable_tokens = rewindable_tokens,
          .tier = state.tier(),
          .saved_position = state.saved_position(),
          .kept = record.kept,
          .generating = generator != nullptr,
          .rolled_back = rolled_back};
}

}  // namespace rondo
