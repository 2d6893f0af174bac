#pragma once

#include "spdlog/common.h"

namespace rondo {

enum class LogFormat { kText, kJson };

// Sends spdlog's default logger to standard error, one line for each record whatever its message
// holds. What gRPC and Protobuf log goes there too, at the debug level unless it is fatal. Call it
// once, before there are other threads. What a thread has put in spdlog::mdc becomes fields.
void StartLogging(LogFormat format, spdlog::level::level_enum level);

}  // namespace rondo
