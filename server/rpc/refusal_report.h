#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "server/base/refusal.h"
#include "server/metrics/metrics.h"

namespace rondo {

// What a request is about, as its caller named it. Either is empty if that is not known.
struct Subject {
  static Subject Of(const auto& request) {
    return {Clip(request.model()), Clip(request.session())};
  }

  // No valid name is longer, and an invalid one must not fill the log.
  static std::string Clip(std::string_view name) { return std::string(name.substr(0, 256)); }

  std::string model;
  std::string session;
};

// Counts `count` refusals, and logs one record with the reason, identity and subject as fields.
void ReportRefusal(Metrics& metrics, const std::string& identity, const Subject& subject,
                   const Refusal& refusal, int64_t count = 1);

}  // namespace rondo
