#include "tests/server/small_server.h"

#include "tests/server/simulation.h"

namespace rondo::test {
namespace {

// These seeds exercise the prefix cache: the pool and the slices are large enough for many prompts.
bool HasBusyCache(uint32_t seed) { return seed % 9 > 6; }

}  // namespace

Scheduler::Options SmallServer(uint32_t seed, Tally& tally) {
  Scheduler::Options options{
      .models = {HashModel(kSmallSlot, 16, 2), HashLanguageModel(2 * kSmallSlot, 24, 1)},
      .limits = {.state_pool_bytes = 14 * kSmallSlot,
                 .idle_timeout = absl::Milliseconds(400),
                 .host_tier_bytes = seed % 2 == 1 ? 3 * kSmallSlot : 0,
                 .disk_tier_bytes = 1 + seed % 7 * kSmallSlot,
                 .disk_lanes = 1 + seed / 4 % 3,
                 .save_interval = seed % 5 < 2 ? absl::Milliseconds(30) : absl::InfiniteDuration(),
                 .staging_bytes = 12288,
                 .transfer_bytes = 131072,
                 .reply_cache_bytes = 4096,
                 .max_queued_appends = 16,
                 .max_queued_appends_per_session = 5,
                 .max_unsent_tokens = seed % 7 < 3 ? 3 : 12,
                 .lanes = 1 + seed % 3,
                 .max_batch_sessions = 3,
                 .max_batch_bytes = kWordBytes * 2 * 40 + (seed % 11 == 0 ? 4096 : 0),
                 .max_batch_tokens = 32},
      .quotas = {{kGuest, {.max_sessions = 1}}},
      .on_state_event = [&tally](const StateEvent& event) {
        constexpr const char* kTiers[] = {"device", "host", "disk"};
        if (event.kind != StateEvent::Kind::kMove && event.kind != StateEvent::Kind::kSave) return;
        ++tally[absl::StrCat(event.status.ok() ? "" : "failed ",
                             event.kind == StateEvent::Kind::kMove ? "move " : "save ",
                             kTiers[static_cast<int>(event.from)], " to ",
                             kTiers[static_cast<int>(event.to)])];
      }};
  ModelPlan& language_model = options.models[Simulation::kLanguageModel];
  language_model.prefix_cache = seed % 9 > 2;
  options.limits.prefix_cache_host_bytes = int64_t{seed % 3} * 3 * kSmallSlot;
  language_model.speculation = seed % 5 > 1;
  language_model.weight_parity_tokens = 128;
  language_model.head_guesses = seed % 5 > 2 ? 4 : 0;
  const bool has_pages = seed / 8 % 3 > 0;
  if (has_pages) {
    language_model = WithPages(language_model, kMaxContext);
    options.limits.host_tier_bytes *= 3;
    options.limits.disk_tier_bytes *= 3;
  }
  if (seed % 4 == 0) return options;
  // From no room but the spare slots to room for a few sessions.
  options.limits.state_pool_bytes = (4 + seed / 4 % 6 + (has_pages ? 6 : 0)) * kSmallSlot;
  if (HasBusyCache(seed)) {
    options.limits.state_pool_bytes += (20 + seed % 13 * 3) * kSmallSlot;
    options.limits.max_batch_tokens = int64_t{4} * kPageTokens;
    options.limits.max_batch_bytes = 4096;
    language_model.slice_tokens = int64_t{2} * kPageTokens;
    language_model.prefill_slots = 3;
  }
  for (ModelPlan& model : options.models) {
    model.restore_slots = seed % 11 == 0 ? 8 : kMinRestoreSlots;
    options.limits.state_pool_bytes += model.restore_slots * model.slot_bytes;
  }
  return options;
}

}  // namespace rondo::test
