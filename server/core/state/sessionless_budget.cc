#include "server/core/state/sessionless_budget.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace rondo {

std::optional<Refusal> SessionlessBudget::CheckWaitingLimit(const std::string& owner) const {
  const int64_t limit = context_.limits.max_queued_appends;
  const auto list = waiting_to_start_.find(owner);
  if (list == waiting_to_start_.end() || 4 * list->second.size() < limit) return std::nullopt;
  return Refuse(Reason::kOverloaded, "a quarter of max_queued_appends (", limit,
                ") calls of this identity already wait for room on the device");
}

bool SessionlessBudget::HasPromise(const Session& call, int64_t tokens) {
  const State::Call& own = call.state.call_;
  return own.age.linked() && PagesToReach(call, tokens) <= own.promised_pages;
}

bool SessionlessBudget::Request(Session& call, const Demand& demand) {
  if (HasPromise(call, demand.tokens)) return true;
  State& state = call.state;
  const ModelPlan& model = context_.ModelOf(call);
  const bool started = state.call_.age.linked();
  if (!started) state.call_.most_pages = model.PagesAt(Position{} + demand.most_tokens).held;
  state.demand_ = demand;
  (started ? waiting_to_grow_ : waiting_to_start_[call.key.owner]).PushBack(state.waiting_);
  return false;
}

Session* SessionlessBudget::Next() const {
  if (!waiting_to_grow_.empty()) {
    Session* oldest = started_.front();
    return oldest->state.waiting_.in(waiting_to_grow_) ? oldest : waiting_to_grow_.front();
  }
  auto list = waiting_to_start_.upper_bound(last_to_start_);
  for (size_t left = waiting_to_start_.size(); left > 0; --left, ++list) {
    if (list == waiting_to_start_.end()) list = waiting_to_start_.begin();
    if (!list->second.empty()) return list->second.front();
  }
  return nullptr;
}

// A call that has outgrown its first promise asks for less, since it competes with the others.
int64_t SessionlessBudget::NextPromise(const Session& call) {
  const State& state = call.state;
  const int64_t ahead = state.call_.age.linked() ? kPromisedTokens / 16 : kPromisedTokens;
  return PagesToReach(call, state.demand_.tokens + ahead);
}

int64_t SessionlessBudget::PagesToReach(const Session& call, int64_t tokens) {
  return std::min(PagesFor(tokens), call.state.call_.most_pages);
}

int64_t SessionlessBudget::BytesBeyond(const Session& call, int64_t pages) const {
  return (call.state.call_.most_pages - pages) * context_.ModelOf(call).page_bytes;
}

int64_t SessionlessBudget::BytesNeeded(const Session& call) const {
  const State::Call& own = call.state.call_;
  const ModelPlan& model = context_.ModelOf(call);
  const int64_t pages = NextPromise(call);
  const int64_t bytes = owed_bytes_ + (pages - own.promised_pages) * model.page_bytes +
                        (own.age.linked() ? 0 : model.slot_bytes);
  if (IsOldest(call)) return bytes;
  return bytes + std::max(*unpromised_bytes_.rbegin(), BytesBeyond(call, pages));
}

void SessionlessBudget::Promise(Session& call) {
  const int64_t pages = NextPromise(call);
  State::Call& own = call.state.call_;
  if (own.age.linked()) {
    unpromised_bytes_.erase(unpromised_bytes_.find(BytesBeyond(call, own.promised_pages)));
  } else {
    last_to_start_ = call.key.owner;
  }
  unpromised_bytes_.insert(BytesBeyond(call, pages));
  Recount(call, pages);
  started_.PushBack(own.age);
  call.state.waiting_.Unlink();
}

void SessionlessBudget::Recount(Session& call, int64_t promised_pages) {
  State::Call& own = call.state.call_;
  own.promised_pages = promised_pages;
  const int64_t pages = promised_pages - std::ssize(call.state.allocation().pages);
  const int64_t owed = std::max<int64_t>(pages, 0) * context_.ModelOf(call).page_bytes;
  owed_bytes_ += owed - std::exchange(own.owed_bytes, owed);
}

void SessionlessBudget::Remove(Session& call) {
  State::Call& own = call.state.call_;
  if (!own.age.linked()) return;
  own.age.Unlink();
  unpromised_bytes_.erase(unpromised_bytes_.find(BytesBeyond(call, own.promised_pages)));
  Recount(call, 0);
}

}  // namespace rondo
