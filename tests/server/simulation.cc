#include "tests/server/simulation.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <utility>

#include "gmock/gmock.h"
#include "tests/server/small_server.h"

namespace rondo::test {
namespace {

constexpr int kModels = 2;
constexpr int kIdsPerModel = 5;

bool HasDisk(uint32_t seed) { return seed % 4 >= 2; }

}  // namespace

Simulation::Simulation(uint32_t seed, Tally& tally)
    : random_(seed),
      tally_(tally),
      has_disk_(HasDisk(seed)),
      disk_fails_(has_disk_ && Chance(60)),
      device_fails_(Chance(25)),
      options_(SmallServer(seed, tally)),
      rig_(options_, has_disk_),
      oracle_(rig_, options_.quotas, tally) {}

void Simulation::Run(int steps) {
  for (int step = 0; step < steps && !testing::Test::HasFailure(); ++step) {
    break_next_job_ |= device_fails_ && step == steps * 9 / 10;
    Step();
    oracle_.Check();
    JudgeSessionless();
    const SchedulerStats stats = rig_.scheduler().CollectStats();
    EXPECT_LE(stats.tiers[static_cast<int>(Tier::kHost)].bytes, rig_.limits.host_tier_bytes);
    if (stats.prefix_cache_host_bytes > 0) ++tally_["cache entries on the host"];
    if (AnyAwaitsCache(stats)) ++tally_["a new session awaits the cache"];
    if (stats.shared_pages > 0) ++tally_["shared pages"];
    if (stats.tiers[static_cast<int>(Tier::kHost)].pages > 0) ++tally_["pages on the host"];
    if (stats.tiers[static_cast<int>(Tier::kDisk)].pages > 0) ++tally_["pages on the disk"];
  }
  const SchedulerStats::Tokens tokens = rig_.scheduler().CollectStats().tokens[kLanguageModel];
  if (tokens.guessed_right > 0) ++tally_["right guess"];
  if (tokens.guessed > tokens.guessed_right) ++tally_["wrong guess"];
  if (!testing::Test::HasFailure()) WindDown();
}

auto& Simulation::Recent(auto& history) {
  const size_t window = Chance(85) ? std::min<size_t>(history.size(), 8) : history.size();
  return history[history.size() - 1 - Below(window)];
}

SessionKey Simulation::AnyKey() {
  if (Chance(8)) return {.model = Below(kModels), .id = "0", .owner = kGuest};
  return {.model = Below(kModels), .id = absl::StrCat(Below(kIdsPerModel))};
}

Append Simulation::AnyTarget() {
  return !appends_.empty() && Chance(40) ? Recent(appends_)->header : Append{.session = AnyKey()};
}

absl::Duration Simulation::AnyTimeout() {
  return Chance(20) ? absl::Milliseconds(Below(15)) : absl::InfiniteDuration();
}

void Simulation::Step() {
  if (!crowd_.empty() && Chance(5)) return CloseTheCrowd();
  const int roll = Below(1000);
  if (roll < 2 && options_.models[kLanguageModel].prefix_cache) return CrowdThePool();
  if (roll < 560) return AdvanceAnyJob();
  if (roll < 575) return SendSessionless();
  if (roll < 600) return ContinueAnyTransfer();
  if (roll < 745) return SendAppends();
  if (roll < 778) return SendGeneration();
  if (roll < 815) return SendCreation();
  if (roll < 875) return SendOther();
  if (roll < 905) return Cancel();
  if (roll < 935) return ReadTokens();
  if (roll < 994 || !has_disk_) return PassTime();
  if (roll < 996) return DamageFile();
  if (roll < 998) return StopCleanly();
  ++tally_["crash"];
  // Each job that was in flight has either taken effect or not.
  while (rig_.StartDiskJobs() > 0) {
    rig_.disk.Finish(0, Chance(50) ? FakeDisk::Fate::kSucceed : FakeDisk::Fate::kFail);
  }
  Restart(/*after_clean_stop=*/false);
}

void Simulation::AdvanceAnyJob() {
  if (rig_.StartDiskJobs() > 0 && Chance(35)) return AdvanceDisk();
  for (int lane = 0; lane < rig_.limits.lanes && Chance(70); ++lane) {
    if (!rig_.scheduler().lane_busy(lane) && rig_.StartAhead(lane)) ++tally_["batch ahead"];
  }
  oracle_.Check();
  AdvanceLane(Below(rig_.limits.lanes));
}

void Simulation::AdvanceLane(int lane) {
  if (!rig_.scheduler().lane_busy(lane)) {
    const std::optional<Job> job = rig_.Start(lane);
    const auto* restore = job ? std::get_if<ImportJob>(&*job) : nullptr;
    if (restore != nullptr && restore->states.size() == 2 &&
        restore->states[0].state == restore->states[1].state) {
      ++tally_["cache hit on the host"];
    }
    return;
  }
  if (std::exchange(break_next_job_, false)) {
    rig_.backend.Break();
    oracle_.DeviceFailed();
    device_broken_ = true;
  }
  rig_.Finish(rig_.backend.AwaitedBy(lane).value_or(lane));
}

// Failures come in runs, as they do when a disk is full.
void Simulation::AdvanceDisk() {
  if (disk_fails_ && disk_failures_to_come_ == 0 && Chance(7)) disk_failures_to_come_ = Below(8);
  FakeDisk::Fate fate = FakeDisk::Fate::kSucceed;
  if (disk_failures_to_come_ > 0) {
    --disk_failures_to_come_;
    fate = Chance(80) ? FakeDisk::Fate::kFail : FakeDisk::Fate::kFailAfterTakingEffect;
    oracle_.DiskJobFailed();
  }
  rig_.FinishDiskJob(Below(rig_.disk.jobs.size()), fate);
}

void Simulation::PassTime() {
  rig_.now += absl::Milliseconds(Chance(4) ? 250 : Below(10));
  rig_.scheduler().Tick(rig_.now);
}

void Simulation::DamageFile() {
  FakeDisk::File* file = rig_.disk.Find(AnyKey());
  if (file == nullptr) return;
  file->damaged = true;
  file->damage_shows_at_start |= Chance(50);
}

// Mostly what a correct client would send next; `earlier` is the rest of the same message.
Request& Simulation::NewRequest(const SessionKey& key, const std::vector<Request*>& earlier) {
  Request& request = requests_.emplace_back();
  request.tokens.resize(Chance(70) ? Below(kMaxDecodeTokens + 1) : Below(70));
  std::ranges::generate(request.tokens, std::ref(random_));

  Append& header = request.header;
  header.session = key;
  header.request_id = absl::StrCat("request ", ++last_request_id_);
  if (key.model == kLanguageModel) header.readout = static_cast<Readout>(Below(4));
  if (rig_.HasPages(key)) request.max_context = Position{kMaxContext};
  const ExpectedSession* session = oracle_.Find(key);
  header.open = Chance(session != nullptr ? 3 : 70);
  if (key.model == kLanguageModel &&
      (header.open || session == nullptr || session->position == Position{})) {
    if (Chance(40)) request.tokens = AnyPrompt();
    if (header.open && Chance(15)) request.tokens.clear();
  }
  if (!header.open && session != nullptr) {
    header.epoch = session->epoch;
    header.position = session->NextPosition() + (Chance(4) ? 1 : 0);
    for (const Request* other : earlier) {
      if (other->header.session == key) header.position = other->end();
    }
    // Ends just short of a page's end or of the limit, so that drafts and steps cross it.
    const int64_t to_edge = std::min(kPageTokens - Number(header.position) % kPageTokens,
                                     kMaxContext - Number(header.position));
    if (rig_.HasPages(key) && to_edge > 4 && Chance(45))
      request.tokens.resize(to_edge - Below(4), random_());
    const int64_t rewindable = session->NextRewindable();
    if (rewindable > 0 && Chance(70)) header.rewind = 1 + Below(rewindable);
    if (header.rewind > 0 && Chance(50)) request.tokens.clear();
    if (header.rewind > 0 && Chance(20)) request.tokens.resize(kMaxDecodeTokens + 1, random_());
  }
  if (Chance(3)) ++header.rewind;
  header.draft = !request.tokens.empty() && PhaseOf(std::ssize(request.tokens)) == Phase::kDecode &&
                 Chance(70);
  if (Chance(3)) header.refusal = Refuse(Reason::kBadValue, "a value is NaN");
  return request;
}

void Simulation::SendAppends() {
  std::vector<Request*> requests;
  std::vector<Append> appends;
  for (int count = 1 + Below(3); count > 0; --count) {
    Request* request = !appends_.empty() && Chance(30)
                           ? Recent(appends_)
                           : appends_.emplace_back(&NewRequest(AnyKey(), requests));
    requests.push_back(request);
    appends.push_back(rig_.Stage(request->header, request->tokens));
  }
  oracle_.Submitted(calls_.emplace_back(rig_.Submit(std::move(appends), AnyTimeout())), requests);
}

void Simulation::SendGeneration() {
  const bool retry = !generations_.empty() && Chance(50);
  if (!retry) {
    SessionKey key = AnyKey();
    key.model = kLanguageModel;
    Request& request = *generations_.emplace_back(&NewRequest(key, {}));
    if (Chance(30)) request.tokens.clear();
    const int64_t to_limit = kMaxContext - static_cast<int64_t>(request.header.position);
    if (rig_.HasPages(key) && to_limit > 4 && to_limit < 100 && Chance(50)) {
      request.tokens.resize(to_limit - Below(4), random_());
    }
    request.header.draft = false;
    request.header.rewind = 0;
    request.header.readout = Readout::kNone;
    request.settings = {
        .max_tokens = 1 + Below(8), .seed = random_(), .stop_ids = {Below(kVocabulary)}};
  }
  Request& request = retry ? *Recent(generations_) : *generations_.back();
  const int skip_tokens = Below(request.drawn.size() + 1);
  const auto call = rig_.Generate(rig_.Stage(request.header, request.tokens), *request.settings,
                                  skip_tokens, AnyTimeout());
  oracle_.Submitted(streams_.emplace_back(call), request);
}

void Simulation::SendCreation() {
  const bool retry = !creations_.empty() && Chance(35);
  if (!retry) {
    Creation& creation =
        creations_.emplace_back(Creation{.session = AnyKey(),
                                         .request_id = absl::StrCat(++last_request_id_),
                                         .position = Position{} + Below(1000),
                                         .state = random_()});
    if (rig_.HasPages(creation.session)) creation.position = Position{1} + Below(kMaxContext);
    const ExpectedSession* parent = oracle_.Find(creation.session);
    const std::string child_id = absl::StrCat(Below(kIdsPerModel));
    if (parent != nullptr && child_id != creation.session.id) {
      creation.child_id = child_id;
      creation.epoch = parent->epoch;
      creation.position = parent->NextPosition();
      if (Chance(60)) Close({creation.session.model, child_id, creation.session.owner}, Epoch{});
    }
  }
  const Creation& creation = retry ? Recent(creations_) : creations_.back();
  if (creation.child_id.empty()) {
    return SendPart(uploads_.emplace_back(Upload{.creation = creation, .id = random_()}));
  }
  const auto make = [&] {
    return Fork{creation.session, creation.epoch, creation.position, creation.request_id,
                creation.child_id};
  };
  oracle_.Forked(make(), rig_.Ask(make()));
}

void Simulation::Close(const SessionKey& key, Epoch epoch) {
  oracle_.Closed(key, epoch, rig_.Ask(rondo::Close{key, epoch}));
  oracle_.Check();
}

void Simulation::SendOther() {
  const Append target = AnyTarget();
  const SessionKey& key = target.session;
  const int roll = Below(100);
  if (roll < 20) return Close(key, target.epoch);
  if (roll < 35) {
    const Keep request{.session = key, .epoch = target.epoch, .keep = Chance(40)};
    return oracle_.Kept(request, rig_.scheduler().Submit(request, rig_.now));
  }
  if (roll < 65 && has_disk_) {
    return oracle_.Saved(key, target.epoch, rig_.Ask(Save{key, target.epoch}));
  }
  const std::shared_ptr<Recorded> part = rig_.SubmitExport(key);
  oracle_.Exported(key, part);
  if (rig_.HasPages(key)) downloads_.push_back({.session = key, .first_part = part, .part = part});
}

void Simulation::Cancel() {
  if (!sessionless_.empty() && Chance(10)) return rig_.Cancel(*Recent(sessionless_).call);
  if (!streams_.empty() && Chance(30)) return rig_.Cancel(*Recent(streams_));
  if (!calls_.empty()) rig_.Cancel(*Recent(calls_));
}

void Simulation::ReadTokens() {
  std::erase_if(streams_, [](const auto& call) { return call->answer.has_value(); });
  if (!streams_.empty()) rig_.Acknowledge(*Recent(streams_));
  oracle_.Check();
  for (const Sessionless& each : sessionless_) {
    rig_.Acknowledge(*each.call);
    oracle_.Check();
  }
}

// Everything accepted must finish by itself, with no time passing and no new request.
void Simulation::RunUntilIdle() {
  for (int turn = 0; turn < 10'000 && !rig_.scheduler().idle(); ++turn) {
    AdvanceAnyJob();
    oracle_.Check();
  }
  ASSERT_TRUE(rig_.scheduler().idle()) << "stuck";
  EXPECT_EQ(rig_.StartDiskJobs(), 0);
}

void Simulation::StopCleanly() {
  oracle_.Stopping();
  rig_.scheduler().StopAdmitting(rig_.now);
  oracle_.Check();
  SendAppends();
  oracle_.Check();
  RunUntilIdle();
  EXPECT_TRUE(oracle_.all_answered());
  rig_.scheduler().SaveAll(rig_.now);
  RunUntilIdle();
  const bool all_saved = rig_.scheduler().files_out_of_date() == 0;
  EXPECT_TRUE(all_saved || disk_fails_ || device_broken_);
  ++tally_[all_saved ? "clean stop" : "stop with failed saves"];
  Restart(all_saved && !device_broken_);
}

void Simulation::Restart(bool after_clean_stop) {
  rig_.Restart(after_clean_stop, Epoch{1 + (random_() >> 12)});
  oracle_.Restarted(after_clean_stop);
  device_broken_ = false;
  calls_.clear();
  streams_.clear();
  sessionless_.clear();
  uploads_.clear();
  downloads_.clear();
  for (Request& request : requests_) request.waiters = 0;

  // Two kinds of old epoch are refused for either of two reasons, which the oracle does not model:
  // an earlier session's, and one from a crashed run that this run's epochs may yet overtake.
  const auto is_unclear = [&](const SessionKey& key, Epoch epoch) {
    const ExpectedSession* session = oracle_.Find(key);
    if (session == nullptr || !session->epochs.contains(epoch)) return epoch != Epoch{};
    const bool has_newest_epoch = session->rolled_back && !after_clean_stop;
    return !has_newest_epoch && epoch > session->epoch;
  };
  const auto is_stale = [&](Request* old) {
    return is_unclear(old->header.session, old->header.epoch);
  };
  std::erase_if(appends_, is_stale);
  std::erase_if(generations_, is_stale);
  std::erase_if(creations_,
                [&](const Creation& old) { return is_unclear(old.session, old.epoch); });
}

void Simulation::WindDown() {
  for (const Upload& upload : std::exchange(uploads_, {})) Abort(upload);
  for (int turn = 0; turn < 100'000 && !sessionless_.empty(); ++turn) {
    ReadTokens();
    AdvanceAnyJob();
    oracle_.Check();
    JudgeSessionless();
  }
  ASSERT_TRUE(sessionless_.empty()) << "stuck";
  for (int round = 0; round < 10; ++round) {
    for (const auto& call : streams_) {
      rig_.Acknowledge(*call);
      oracle_.Check();
    }
    RunUntilIdle();
  }
  EXPECT_TRUE(oracle_.all_answered());
  for (const auto& call : calls_) EXPECT_TRUE(call->answered && call.use_count() == 1);
  for (const auto& call : streams_) EXPECT_TRUE(call->answer && call.use_count() == 1);
  EXPECT_EQ(rig_.staging.used_bytes(), 0) << "although the reply cache is full";
  EXPECT_EQ(rig_.transfers.used_bytes(), 0);
  break_next_job_ = false;
  if (device_broken_) return StopCleanly();

  for (const char* owner : {"", kGuest}) {
    const ListResult page = rig_.scheduler().List({.owner = owner, .limit = 100});
    for (const auto& [key, answer] : page.sessions) Close(key, Epoch{});
  }
  RunUntilIdle();
  ExpectAllRoomIsFree();
}

// Looks for leaks by filling every tier with imports, of which exactly the last must be refused.
// Every size is a multiple of the smaller model's, so its sessions can fill any gap.
void Simulation::ExpectAllRoomIsFree() {
  const SchedulerStats stats = rig_.scheduler().CollectStats();
  EXPECT_THAT(stats.sessions, testing::Each(0));
  EXPECT_THAT(stats.tiers, testing::Each(testing::FieldsAre(0, 0, 0)));
  EXPECT_EQ(stats.shared_pages + stats.queued_appends + stats.generations + stats.unsaved_sessions,
            0);
  EXPECT_LE(stats.reply_cache_bytes, rig_.limits.reply_cache_bytes);

  const Limits& limits = rig_.limits;
  const int64_t offloaded_bytes = options_.models[0].offloaded_bytes;
  const ModelPlan& other = options_.models[kLanguageModel];
  const int64_t below = std::max(limits.host_tier_bytes, has_disk_ ? limits.disk_tier_bytes : 0);
  const int64_t headroom = below >= other.offloaded_bytes ? other.BytesToRestore(0) : 0;
  const int64_t room = (limits.state_pool_bytes - stats.spare_bytes - headroom) / kSmallSlot +
                       limits.host_tier_bytes / offloaded_bytes +
                       (has_disk_ ? limits.disk_tier_bytes / offloaded_bytes : 0);
  for (int index = 0; index <= room; ++index) {
    const auto result = rig_.SubmitImport({{0, absl::StrCat("last ", index)}, "import"}, 0);
    ASSERT_EQ(result->answer.has_value(), index == room) << index << " of " << room;
  }
}

}  // namespace rondo::test
