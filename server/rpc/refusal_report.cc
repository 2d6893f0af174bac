#include "server/rpc/refusal_report.h"

#include "spdlog/mdc.h"
#include "spdlog/spdlog.h"

namespace rondo {

void ReportRefusal(Metrics& metrics, const std::string& identity, const Subject& subject,
                   const Refusal& refusal, int64_t count) {
  metrics.RecordRefusal(refusal.reason, count);
  if (!spdlog::should_log(spdlog::level::debug)) return;
  spdlog::mdc::put("reason", std::string(NameOf(refusal.reason)));
  spdlog::mdc::put("identity", identity);
  spdlog::mdc::put("model", subject.model);
  spdlog::mdc::put("session", subject.session);
  spdlog::debug("refused: {}", refusal.message);
  spdlog::mdc::clear();
}

}  // namespace rondo
