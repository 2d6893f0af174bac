#include "server/metrics/metrics.h"

#include <cstdint>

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

}  // namespace

Metrics::Metrics(const Config& config, std::span<const int64_t> session_capacity,
                 const std::string& device) {
  for (const Model& model : config.models) {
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
                 "Sessions that fit if no other model has any.", labels),
        session_capacity[models_.size()]);
    models_.push_back({.phases = {add_phase("decode"), add_phase("prefill")},
                       .sessions = AddGauge(registry_, "rondo_sessions", "Live sessions.", labels),
                       .draft_tokens = AddCounter(registry_, "rondo_draft_tokens_total",
                                                  "Tokens committed as drafts.", labels),
                       .rewound_tokens = AddCounter(registry_, "rondo_rewound_tokens_total",
                                                    "Draft tokens taken back.", labels)});
  }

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

  Set(AddGauge(registry_, "rondo_state_pool_bytes", "Size of the state pool."),
      config.limits.state_pool_bytes);
  pool_used_bytes_ =
      AddGauge(registry_, "rondo_state_pool_used_bytes", "Part of the pool that sessions hold.");
  pool_spare_bytes_ = AddGauge(registry_, "rondo_state_pool_spare_bytes",
                               "Part of the pool that is set aside for prefills.");
  reply_cache_used_bytes_ =
      AddGauge(registry_, "rondo_reply_cache_used_bytes", "Outputs kept for retries.");
  Set(AddGauge(registry_, "rondo_staging_bytes", "Size of the staging memory for appends."),
      config.limits.staging_bytes);
  staging_used_bytes_ =
      AddGauge(registry_, "rondo_staging_used_bytes", "Staging memory that appends hold.");
  transfer_used_bytes_ =
      AddGauge(registry_, "rondo_transfer_used_bytes", "Memory that exports and imports hold.");

  Set(AddGauge(registry_, "rondo_build_info", "Always 1.",
               {{"version", RONDO_VERSION}, {"device", device}}),
      1);
}

void Metrics::RecordBatch(const BatchJob& batch) {
  int64_t tokens = 0;
  for (const TokenRun& run : batch.runs) tokens += run.num_tokens;
  const PhaseSeries& series = SeriesOf(batch.model, batch.runs.front().phase);
  series.batch_sessions->Observe(static_cast<double>(batch.runs.size()));
  series.batch_tokens->Observe(static_cast<double>(tokens));
}

void Metrics::RecordCommit(const Append& append, const AppendTimes& times, absl::Duration total) {
  const int model = append.session.model;
  if (append.draft) models_[model].draft_tokens->Increment(static_cast<double>(append.tokens));
  if (append.rewind > 0) {
    models_[model].rewound_tokens->Increment(static_cast<double>(append.rewind));
    if (append.tokens == 0) return;  // It ran nothing, and would flatter the latency of decode.
  }

  const PhaseSeries& series = SeriesOf(model, PhaseOf(append.tokens));
  series.queue->Observe(absl::ToDoubleSeconds(times.queue));
  series.copy->Observe(absl::ToDoubleSeconds(times.copy));
  series.kernel->Observe(absl::ToDoubleSeconds(times.kernel));
  series.total->Observe(absl::ToDoubleSeconds(total));
  series.tokens->Increment(static_cast<double>(append.tokens));
}

std::vector<prometheus::MetricFamily> Metrics::Collect(Engine& engine) {
  const std::lock_guard lock(collect_mutex_);
  const Census census = engine.TakeCensus();
  for (size_t model = 0; model < models_.size(); ++model) {
    Set(models_[model].sessions, census.sessions[model]);
  }
  expired_sessions_->Increment(static_cast<double>(census.expired_sessions) -
                               expired_sessions_->Value());
  Set(pool_used_bytes_, census.session_bytes);
  Set(pool_spare_bytes_, census.spare_bytes);
  Set(queued_appends_, census.queued_appends);
  Set(reply_cache_used_bytes_, census.reply_cache_bytes);
  Set(staging_used_bytes_, engine.append_staging().used_bytes());
  Set(transfer_used_bytes_, engine.transfer_staging().used_bytes());
  return registry_.Collect();
}

}  // namespace rondo
