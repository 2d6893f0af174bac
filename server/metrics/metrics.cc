#include "server/metrics/metrics.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <system_error>
#include <tuple>
#include <utility>

namespace rondo {
namespace {

using prometheus::Labels;
using prometheus::Registry;
using Buckets = prometheus::Histogram::BucketBoundaries;

const Buckets kSeconds = {1e-5,  2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01,
                          0.025, 0.05,   0.1,  0.25, 0.5,    1,    2.5,  5,      10};

Buckets PowersOfTwo(int64_t last) {
  Buckets buckets;
  for (int64_t bound = 1; bound <= last; bound *= 2) buckets.push_back(static_cast<double>(bound));
  return buckets;
}

// The registry merges the families that share a name.
prometheus::Counter* AddCounter(Registry& registry, const std::string& name,
                                const std::string& help, const Labels& labels = {}) {
  return &prometheus::BuildCounter().Name(name).Help(help).Register(registry).Add(labels);
}

prometheus::Gauge* AddGauge(Registry& registry, const std::string& name, const std::string& help,
                            const Labels& labels = {}) {
  return &prometheus::BuildGauge().Name(name).Help(help).Register(registry).Add(labels);
}

prometheus::Histogram* AddHistogram(Registry& registry, const std::string& name,
                                    const std::string& help, const Labels& labels,
                                    const Buckets& buckets) {
  return &prometheus::BuildHistogram().Name(name).Help(help).Register(registry).Add(labels,
                                                                                    buckets);
}

void Set(prometheus::Gauge* gauge, int64_t value) { gauge->Set(static_cast<double>(value)); }

void RaiseTo(prometheus::Counter* counter, int64_t value) {
  counter->Increment(static_cast<double>(value) - counter->Value());
}

// The histogram's buckets must be kSeconds.
void Observe(prometheus::Histogram* histogram, absl::Duration duration, int64_t count) {
  const double seconds = absl::ToDoubleSeconds(duration);
  if (count == 1) return histogram->Observe(seconds);
  std::vector<double> counts(kSeconds.size() + 1);
  counts[std::ranges::lower_bound(kSeconds, seconds) - kSeconds.begin()] =
      static_cast<double>(count);
  histogram->ObserveMultiple(counts, seconds * static_cast<double>(count));
}

}  // namespace

Metrics::Metrics(const Config& config, const Capacity& capacity, const std::string& device) {
  for (size_t index = 0; index < config.models.size(); ++index) {
    AddModel(config.models[index], capacity.sessions[index], capacity.tokens[index]);
  }
  AddTiers(config);

  for (int reason = 0; reason < kNumReasons; ++reason) {
    refusals_[reason] =
        AddCounter(registry_, "rondo_refusals_total", "Appends and calls that failed.",
                   {{"reason", std::string(NameOf(static_cast<Reason>(reason)))}});
  }
  replays_ = AddCounter(registry_, "rondo_replays_total",
                        "Retries answered with the result of an earlier request.");
  expired_sessions_ = AddCounter(registry_, "rondo_expired_sessions_total",
                                 "Sessions ended for being idle too long.");
  queued_appends_ = AddGauge(registry_, "rondo_queued_appends", "Appends waiting or running.");
  generations_ = AddGauge(registry_, "rondo_generations", "Generations running or paused.");

  device_used_bytes_ =
      AddGauge(registry_, "rondo_device_memory_used_bytes", "GPU memory in use, by any process.");
  pool_spare_bytes_ = AddGauge(registry_, "rondo_state_pool_spare_bytes",
                               "Part of the pool that is set aside for prefills and moves.");
  shared_pages_ = AddGauge(registry_, "rondo_shared_pages",
                           "Pages on the device that more than one session holds.");
  cache_entries_ = AddGauge(registry_, "rondo_prefix_cache_entries", "States in the prefix cache.");
  const auto add_cache_bytes = [&](const char* tier) {
    return AddGauge(registry_, "rondo_prefix_cache_bytes",
                    "Slots and pages that the prefix cache holds.", {{"tier", tier}});
  };
  cache_device_bytes_ = add_cache_bytes("device");
  cache_host_bytes_ = add_cache_bytes("host");
  reply_cache_used_bytes_ =
      AddGauge(registry_, "rondo_reply_cache_used_bytes", "Outputs kept for retries.");
  Set(AddGauge(registry_, "rondo_staging_bytes", "Size of the staging memory for appends."),
      config.limits.staging_bytes);
  staging_used_bytes_ =
      AddGauge(registry_, "rondo_staging_used_bytes", "Staging memory that appends hold.");
  transfer_used_bytes_ =
      AddGauge(registry_, "rondo_transfer_used_bytes", "Memory that exports and imports hold.");

  // These three have the names that Prometheus's own client libraries give them.
  resident_bytes_ =
      AddGauge(registry_, "process_resident_memory_bytes", "The server's resident memory.");
  open_descriptors_ = AddGauge(registry_, "process_open_fds", "Its open files and connections.");
  max_descriptors_ = AddGauge(registry_, "process_max_fds", "The limit on those.");

  Set(AddGauge(registry_, "rondo_build_info", "Always 1.",
               {{"version", RONDO_VERSION}, {"device", device}}),
      1);
}

void Metrics::AddModel(const Model& model, int64_t session_capacity, int64_t token_capacity) {
  const auto add_phase = [&](const std::string& phase) -> PhaseSeries {
    const Labels labels = {{"model", model.name}, {"phase", phase}};
    const auto add_stage = [&](const std::string& stage) {
      return AddHistogram(registry_, "rondo_append_duration_seconds",
                          "Time that committed appends spent in each stage.",
                          {{"model", model.name}, {"phase", phase}, {"stage", stage}}, kSeconds);
    };
    return {.queue = add_stage("queue"),
            .copy = add_stage("copy"),
            .kernel = add_stage("kernel"),
            .total = add_stage("total"),
            .batch_sessions = AddHistogram(registry_, "rondo_batch_sessions",
                                           "Sessions in a batch.", labels, PowersOfTwo(1 << 11)),
            .batch_tokens = AddHistogram(registry_, "rondo_batch_tokens", "Tokens in a batch.",
                                         labels, PowersOfTwo(1 << 16)),
            .tokens = AddCounter(registry_, "rondo_tokens_total", "Tokens committed.", labels)};
  };
  const Labels labels = {{"model", model.name}};
  Set(AddGauge(registry_, "rondo_session_capacity",
               "Sessions that fit on the device if no other model has any.", labels),
      session_capacity);
  Set(AddGauge(registry_, "rondo_token_capacity",
               "Tokens of context that fit on the device if no other model has any.", labels),
      token_capacity);
  models_.push_back({.phases = {add_phase("decode"), add_phase("prefill")},
                     .sessions = AddGauge(registry_, "rondo_sessions", "Live sessions.", labels),
                     .draft_tokens = AddCounter(registry_, "rondo_draft_tokens_total",
                                                "Tokens committed as drafts.", labels),
                     .rewound_tokens = AddCounter(registry_, "rondo_rewound_tokens_total",
                                                  "Draft tokens taken back.", labels)});
  if (model.kind != ModelKind::kLanguageModel) return;
  models_.back().first_token = AddHistogram(
      registry_, "rondo_time_to_first_token_seconds",
      "Time from a generation's request until its first token commits.", labels, kSeconds);
  models_.back().between_tokens =
      AddHistogram(registry_, "rondo_time_between_tokens_seconds",
                   "Time that each later token of a generation takes.", labels, kSeconds);
  models_.back().batches_ahead =
      AddCounter(registry_, "rondo_batches_ahead_total",
                 "Batches of steps that were launched before the previous one had ended.", labels);
  models_.back().cache_hit_tokens =
      AddCounter(registry_, "rondo_prefix_cache_hit_tokens_total",
                 "Tokens of prompts that the prefix cache spared.", labels);
  models_.back().guessed_tokens = AddCounter(registry_, "rondo_speculative_tokens_total",
                                             "Tokens that generations guessed ahead.", labels);
  models_.back().accepted_tokens = AddCounter(registry_, "rondo_speculative_accepted_tokens_total",
                                              "Guessed tokens that the model then drew.", labels);
  for (const auto& [finish, name] : {std::pair{FinishReason::kStop, "stop"},
                                     {FinishReason::kLength, "length"},
                                     {FinishReason::kContextFull, "context_full"}}) {
    models_.back().finishes[finish] = AddCounter(registry_, "rondo_finished_generations_total",
                                                 "Calls of Generate that ran to their end.",
                                                 {{"model", model.name}, {"reason", name}});
  }
}

void Metrics::AddTiers(const Config& config) {
  constexpr const char* kNames[kNumTiers] = {"device", "host", "disk"};
  const Limits& limits = config.limits;
  const int64_t budgets[kNumTiers] = {limits.state_pool_bytes, limits.host_tier_bytes,
                                      config.platform.state_dir ? limits.disk_tier_bytes : 0};
  for (int tier = 0; tier < kNumTiers; ++tier) {
    const Labels labels = {{"tier", kNames[tier]}};
    Set(AddGauge(registry_, "rondo_tier_bytes", "Budget of a tier.", labels), budgets[tier]);
    TierSeries& series = tiers_[tier];
    series.sessions = AddGauge(registry_, "rondo_tier_sessions", "Sessions in a tier.", labels);
    series.used_bytes =
        AddGauge(registry_, "rondo_tier_used_bytes", "Part of a tier that sessions hold.", labels);
    series.pages = AddGauge(registry_, "rondo_tier_pages", "Pages of 64 tokens in a tier.", labels);
    for (int to = 0; to < kNumTiers; ++to) {
      if (to == tier) continue;
      const Labels route = {{"from", kNames[tier]}, {"to", kNames[to]}};
      series.moves_to[to] = {
          AddHistogram(registry_, "rondo_move_duration_seconds",
                       "Time to move a session between tiers.", route, kSeconds),
          AddCounter(registry_, "rondo_moved_bytes_total", "State moved between tiers.", route)};
    }
  }
  saves_ = {AddHistogram(registry_, "rondo_save_duration_seconds",
                         "Time to write and sync a session's file.", {}, kSeconds),
            AddCounter(registry_, "rondo_saved_bytes_total", "State written to files.")};
  for (const char* operation : {"move", "save", "remove"}) {
    state_failures_.push_back(AddCounter(registry_, "rondo_state_failures_total",
                                         "Moves, saves and removals of files that failed.",
                                         {{"operation", operation}}));
  }
  Set(AddGauge(registry_, "rondo_folder_bytes", "Budget of the state folder."),
      config.platform.state_dir ? limits.folder_bytes : 0);
  folder_used_bytes_ = AddGauge(registry_, "rondo_folder_used_bytes",
                                "Part of that which the live sessions' files can take.");
  unsaved_sessions_ =
      AddGauge(registry_, "rondo_unsaved_sessions", "Sessions that a crash would set back.");
  oldest_unsaved_change_ = AddGauge(registry_, "rondo_oldest_unsaved_change_seconds",
                                    "Age of the oldest change that a crash would undo.");
  lost_sessions_ = AddGauge(registry_, "rondo_lost_sessions",
                            "Sessions lost to a crash or with their files, until closed.");
}

Metrics::FleetSeries Metrics::AddFleet() {
  const auto claims = [&](const std::string& result) {
    return AddCounter(registry_, "rondo_fleet_claims_total",
                      "Attempts to become the owner of a session's id.", {{"result", result}});
  };
  const auto errors = [&](const std::string& source) {
    return AddCounter(registry_, "rondo_fleet_errors_total",
                      "Failed calls to Valkey, to peers and to the state volume.",
                      {{"source", source}});
  };
  return {.new_claims = claims("new"),
          .handover_claims = claims("handover"),
          .adopted_claims = claims("adopted"),
          .lost_claims = claims("lost"),
          .unavailable_claims = claims("unavailable"),
          .claim_duration = AddHistogram(registry_, "rondo_fleet_claim_duration_seconds",
                                         "Time that requests wait for a claim.", {}, kSeconds),
          .releases = AddCounter(registry_, "rondo_fleet_releases_total",
                                 "Sessions given up for other replicas."),
          .lost_sessions = AddCounter(registry_, "rondo_fleet_lost_sessions_total",
                                      "Dead replicas' sessions that had never been saved."),
          .directory_errors = errors("directory"),
          .peer_errors = errors("peer"),
          .volume_errors = errors("volume"),
          .directory_ready = AddGauge(registry_, "rondo_fleet_directory_ready",
                                      "0 while Valkey is down, or is being filled again.")};
}

void Metrics::RecordBatch(const BatchJob& batch) {
  int64_t tokens = 0;
  Phase phase = Phase::kDecode;
  for (const TokenRun& run : batch.runs) {
    tokens += run.num_tokens;
    if (run.phase == Phase::kPrefill) phase = run.phase;
  }
  const PhaseSeries& series = SeriesOf(batch.model, phase);
  series.batch_sessions->Observe(static_cast<double>(batch.runs.size()));
  series.batch_tokens->Observe(static_cast<double>(tokens));
  if (batch.after_lane) models_[batch.model].batches_ahead->Increment();
}

void Metrics::RecordCommit(const Append& append, const AppendTimes& times, absl::Duration total,
                           int64_t count) {
  const int model = append.session.model;
  const auto tokens = static_cast<double>(count * append.tokens);
  if (append.draft) models_[model].draft_tokens->Increment(tokens);
  if (append.rewind > 0) {
    models_[model].rewound_tokens->Increment(static_cast<double>(count * append.rewind));
    if (append.tokens == 0) return;  // It ran nothing, and would flatter the latency of decode.
  }

  const PhaseSeries& series = SeriesOf(model, PhaseOf(append.tokens));
  Observe(series.queue, times.queue, count);
  Observe(series.copy, times.copy, count);
  Observe(series.kernel, times.kernel, count);
  Observe(series.total, total, count);
  series.tokens->Increment(tokens);
}

// The appends of a message are mostly alike and share a batch. Recording them together spares the
// reply threads from fighting over the histograms' locks.
void Metrics::RecordCommits(const AppendCall& call, absl::Duration total) {
  const auto facts = [&](size_t index) {
    const Append& append = call.appends[index];
    return std::tie(call.outcomes[index].times, append.session.model, append.tokens, append.draft,
                    append.rewind);
  };
  for (size_t first = 0, end = 0; first < call.outcomes.size(); first = end) {
    while (end < call.outcomes.size() && facts(end) == facts(first)) ++end;
    if (const auto& times = call.outcomes[first].times) {
      RecordCommit(call.appends[first], *times, total, static_cast<int64_t>(end - first));
    }
  }
}

void Metrics::RecordGenerated(int model, const GeneratedTokens& generated) {
  if (!generated.latency) return;  // Another report of this token counts.
  const ModelSeries& series = models_[model];
  (generated.first ? series.first_token : series.between_tokens)
      ->Observe(absl::ToDoubleSeconds(*generated.latency));
  SeriesOf(model, Phase::kDecode).tokens->Increment();
}

void Metrics::RecordFinish(int model, FinishReason finish) {
  const auto& finishes = models_[model].finishes;
  if (const auto found = finishes.find(finish); found != finishes.end()) found->second->Increment();
}

void Metrics::RecordStateEvent(const StateEvent& event) {
  if (!event.status.ok()) return state_failures_[static_cast<int>(event.kind)]->Increment();
  if (event.kind != StateEvent::Kind::kMove && event.kind != StateEvent::Kind::kSave) return;
  const CopySeries& series =
      event.kind == StateEvent::Kind::kSave
          ? saves_
          : tiers_[static_cast<int>(event.from)].moves_to[static_cast<int>(event.to)];
  series.duration->Observe(absl::ToDoubleSeconds(event.duration));
  series.bytes->Increment(static_cast<double>(event.bytes));
}

void Metrics::MeasureProcess() {
  int64_t mapped_pages = 0;
  int64_t resident_pages = 0;
  if (std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages) {
    Set(resident_bytes_, resident_pages * sysconf(_SC_PAGESIZE));
  }
  std::error_code error;
  int64_t descriptors = 0;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", error); entry != end(entry);
       entry.increment(error)) {
    ++descriptors;
  }
  if (!error) Set(open_descriptors_, descriptors);
  if (rlimit limit{}; getrlimit(RLIMIT_NOFILE, &limit) == 0)
    max_descriptors_->Set(static_cast<double>(limit.rlim_cur));
}

std::vector<prometheus::MetricFamily> Metrics::Collect(Engine& engine) {
  const std::lock_guard lock(collect_mutex_);
  const SchedulerStats stats = engine.CollectStats();
  for (size_t model = 0; model < models_.size(); ++model) {
    Set(models_[model].sessions, stats.sessions[model]);
    if (models_[model].first_token == nullptr) continue;
    RaiseTo(models_[model].cache_hit_tokens, stats.tokens[model].cache_hits);
    RaiseTo(models_[model].guessed_tokens, stats.tokens[model].guessed);
    RaiseTo(models_[model].accepted_tokens, stats.tokens[model].guessed_right);
  }
  RaiseTo(expired_sessions_, stats.expired_sessions);
  Set(cache_entries_, stats.prefix_cache_entries);
  Set(cache_device_bytes_, stats.prefix_cache_device_bytes);
  Set(cache_host_bytes_, stats.prefix_cache_host_bytes);
  for (int tier = 0; tier < kNumTiers; ++tier) {
    Set(tiers_[tier].sessions, stats.tiers[tier].sessions);
    Set(tiers_[tier].used_bytes, stats.tiers[tier].bytes);
    Set(tiers_[tier].pages, stats.tiers[tier].pages);
  }
  Set(shared_pages_, stats.shared_pages);
  Set(folder_used_bytes_, stats.folder_bytes);
  Set(unsaved_sessions_, stats.unsaved_sessions);
  oldest_unsaved_change_->Set(absl::ToDoubleSeconds(stats.oldest_unsaved_change));
  Set(lost_sessions_, stats.lost_sessions);
  Set(generations_, stats.generations);
  Set(device_used_bytes_, engine.backend().DeviceBytesInUse().value_or(0));
  Set(pool_spare_bytes_, stats.spare_bytes);
  Set(queued_appends_, stats.queued_appends);
  Set(reply_cache_used_bytes_, stats.reply_cache_bytes);
  Set(staging_used_bytes_, engine.append_staging().used_bytes());
  Set(transfer_used_bytes_, engine.transfer_staging().used_bytes());
  MeasureProcess();
  return registry_.Collect();
}

}  // namespace rondo
