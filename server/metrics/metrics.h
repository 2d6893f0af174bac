#pragma once

#include <array>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "kernels/segment.h"
#include "prometheus/counter.h"
#include "prometheus/gauge.h"
#include "prometheus/histogram.h"
#include "prometheus/registry.h"
#include "server/backend/backend.h"
#include "server/base/refusal.h"
#include "server/config/capacity.h"
#include "server/config/config.h"
#include "server/core/generate.h"
#include "server/core/request.h"
#include "server/core/stats.h"
#include "server/engine/engine.h"

namespace rondo {

// Everything in docs/metrics.md. Every series is made at start-up from the config, so recording
// looks nothing up and a request can never add a label. Thread-safe.
class Metrics {
 public:
  Metrics(const Config& config, const Capacity& capacity, const std::string& device);

  struct FleetSeries {
    prometheus::Counter* new_claims;
    prometheus::Counter* handover_claims;
    prometheus::Counter* adopted_claims;
    prometheus::Counter* lost_claims;
    prometheus::Counter* unavailable_claims;
    prometheus::Histogram* claim_duration;
    prometheus::Counter* releases;
    prometheus::Counter* lost_sessions;
    prometheus::Counter* directory_errors;
    prometheus::Counter* peer_errors;
    prometheus::Counter* volume_errors;
    prometheus::Gauge* directory_ready;
  };

  // The series that a lone server lacks.
  FleetSeries AddFleet();

  void RecordBatch(const BatchJob& batch);
  void RecordCommit(const Append& append, const AppendTimes& times, absl::Duration total,
                    int64_t count = 1);
  // Records every commit of a call that has been answered.
  void RecordCommits(const AppendCall& call, absl::Duration total);
  void RecordGenerated(int model, const GeneratedTokens& generated);
  void RecordFinish(int model, FinishReason finish);
  void RecordStateEvent(const StateEvent& event);
  void RecordReplay() { replays_->Increment(); }
  void RecordRefusal(Reason reason, int64_t count = 1) {
    refusals_[static_cast<int>(reason)]->Increment(static_cast<double>(count));
  }

  // Gauges are read from the engine when they are wanted, so they are exact and cost it nothing in
  // between.
  std::vector<prometheus::MetricFamily> Collect(Engine& engine);

 private:
  struct PhaseSeries {
    prometheus::Histogram* queue;
    prometheus::Histogram* copy;
    prometheus::Histogram* kernel;
    prometheus::Histogram* total;
    prometheus::Histogram* batch_sessions;
    prometheus::Histogram* batch_tokens;
    prometheus::Counter* tokens;
  };

  struct ModelSeries {
    std::array<PhaseSeries, 2> phases;
    prometheus::Gauge* sessions;
    prometheus::Counter* draft_tokens;
    prometheus::Counter* rewound_tokens;
    prometheus::Histogram* first_token = nullptr;  // This and the rest need a language model.
    prometheus::Histogram* between_tokens = nullptr;
    prometheus::Counter* batches_ahead = nullptr;
    prometheus::Counter* cache_hit_tokens = nullptr;
    prometheus::Counter* guessed_tokens = nullptr;
    prometheus::Counter* accepted_tokens = nullptr;
    std::map<FinishReason, prometheus::Counter*> finishes;
  };

  // The series for one kind of move between tiers, or for saves.
  struct CopySeries {
    prometheus::Histogram* duration = nullptr;
    prometheus::Counter* bytes = nullptr;
  };

  struct TierSeries {
    prometheus::Gauge* sessions;
    prometheus::Gauge* used_bytes;
    prometheus::Gauge* pages;
    std::array<CopySeries, kNumTiers> moves_to;
  };

  void AddModel(const Model& model, int64_t session_capacity, int64_t token_capacity);
  void AddTiers(const Config& config);
  void MeasureProcess();

  PhaseSeries& SeriesOf(int model, Phase phase) {
    return models_[model].phases[static_cast<int>(phase)];
  }

  prometheus::Registry registry_;  // Owns the series.
  std::vector<ModelSeries> models_;
  std::array<prometheus::Counter*, kNumReasons> refusals_;
  prometheus::Counter* replays_;
  std::array<TierSeries, kNumTiers> tiers_;
  CopySeries saves_;
  std::vector<prometheus::Counter*> state_failures_;  // By each StateEvent::Kind that can fail.

  std::mutex collect_mutex_;  // One scrape at a time sets these.
  prometheus::Counter* expired_sessions_;
  prometheus::Gauge* folder_used_bytes_;
  prometheus::Gauge* unsaved_sessions_;
  prometheus::Gauge* oldest_unsaved_change_;
  prometheus::Gauge* lost_sessions_;
  prometheus::Gauge* generations_;
  prometheus::Gauge* device_used_bytes_;
  prometheus::Gauge* pool_spare_bytes_;
  prometheus::Gauge* shared_pages_;
  prometheus::Gauge* queued_appends_;
  prometheus::Gauge* cache_entries_;
  prometheus::Gauge* cache_device_bytes_;
  prometheus::Gauge* cache_host_bytes_;
  prometheus::Gauge* reply_cache_used_bytes_;
  prometheus::Gauge* staging_used_bytes_;
  prometheus::Gauge* transfer_used_bytes_;
  prometheus::Gauge* resident_bytes_;
  prometheus::Gauge* open_descriptors_;
  prometheus::Gauge* max_descriptors_;
};

}  // namespace rondo
