#include "server/logging.h"

#include <algorithm>
#include <memory>
#include <string>
#include <string_view>

#include "absl/base/no_destructor.h"
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "rapidjson/stringbuffer.h"
#include "rapidjson/writer.h"
#include "spdlog/formatter.h"
#include "spdlog/mdc.h"
#include "spdlog/sinks/stdout_sinks.h"
#include "spdlog/spdlog.h"
#include "utf8_validity.h"

namespace rondo {
namespace {

std::string EscapeControls(std::string_view text) {
  std::string escaped;
  for (const char& c : text) {
    escaped += absl::ascii_iscntrl(c) ? absl::CHexEscape({&c, 1}) : std::string(1, c);
  }
  return escaped;
}

// In ASCII, with U+FFFD for each byte that is not UTF-8.
std::string JsonString(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    const size_t valid = utf8_range::SpanStructurallyValid(bytes);
    absl::StrAppend(&text, bytes.substr(0, valid), valid < bytes.size() ? "\uFFFD" : "");
    bytes.remove_prefix(std::min(valid + 1, bytes.size()));
  }
  rapidjson::StringBuffer json;
  rapidjson::Writer<rapidjson::StringBuffer, rapidjson::UTF8<>, rapidjson::ASCII<>>(json).String(
      text.data(), static_cast<rapidjson::SizeType>(text.size()));
  return {json.GetString(), json.GetSize()};
}

class LineFormatter final : public spdlog::formatter {
 public:
  explicit LineFormatter(LogFormat format) : format_(format) {}

  void format(const spdlog::details::log_msg& record, spdlog::memory_buf_t& out) override {
    const std::string time = absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::FromChrono(record.time),
                                              absl::UTCTimeZone());
    const std::string_view level = spdlog::level::to_string_view(record.level).data();
    const std::string_view message(record.payload.data(), record.payload.size());
    if (format_ == LogFormat::kJson) {
      out.append(absl::StrCat(R"({"time":)", JsonString(time), R"(,"level":)", JsonString(level),
                              R"(,"message":)", JsonString(message)));
      for (const auto& [name, value] : spdlog::mdc::get_context()) {
        out.append(absl::StrCat(",", JsonString(name), ":", JsonString(value)));
      }
      out.push_back('}');
    } else {
      out.append(absl::StrCat(time, " ", level, " ", EscapeControls(message)));
      for (const auto& [name, value] : spdlog::mdc::get_context()) {
        out.append(absl::StrCat(" ", name, "=\"", absl::CHexEscape(value), "\""));
      }
    }
    out.push_back('\n');
  }

  std::unique_ptr<spdlog::formatter> clone() const override {
    return std::make_unique<LineFormatter>(format_);
  }

 private:
  const LogFormat format_;
};

class LibraryLogSink final : public absl::LogSink {
 public:
  void Send(const absl::LogEntry& entry) override {
    const bool fatal = entry.log_severity() == absl::LogSeverity::kFatal;
    spdlog::log(fatal ? spdlog::level::critical : spdlog::level::debug, "{}: {}",
                entry.source_basename(), entry.text_message());
  }
};

}  // namespace

void StartLogging(LogFormat format, spdlog::level::level_enum level) {
  spdlog::set_default_logger(spdlog::stderr_logger_mt("rondo"));
  spdlog::set_formatter(std::make_unique<LineFormatter>(format));
  spdlog::set_level(level);

  static absl::NoDestructor<LibraryLogSink> sink;
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfinity);
  absl::AddLogSink(sink.get());
}

}  // namespace rondo
