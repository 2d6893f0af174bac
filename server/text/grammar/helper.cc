#include "server/text/grammar/helper.h"

#include <sys/prctl.h>
#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <optional>
#include <stdexcept>
#include <thread>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "server/text/grammar/schema_keywords.h"
#include "server/text/grammar/source.h"
#include "xgrammar/compiler.h"

namespace rondo {
namespace {

// For the parts that grammars share, such as a JSON string, which are most of the work.
constexpr int64_t kHelperCacheBytes = 128 << 20;

// xgrammar warns where it leaves out part of a grammar. It does so on the thread that calls it.
thread_local std::string first_warning;

xgrammar::CompiledGrammar CompileOrThrow(xgrammar::GrammarCompiler& compiler,
                                         const GrammarSource& source) {
  switch (source.kind) {
    case GrammarSource::Kind::kJsonSchema:
      // Given a free choice of white space, a model may draw nothing else until max_tokens.
      return compiler.CompileJSONSchema(source.text, /*any_whitespace=*/false);
    case GrammarSource::Kind::kRegex:
      return compiler.CompileRegex(source.text);
    case GrammarSource::Kind::kEbnf:
      return compiler.CompileGrammar(source.text);
    case GrammarSource::Kind::kStructuralTag:
      break;
  }
  return compiler.CompileStructuralTag(source.text);
}

// xgrammar puts the C++ condition that failed before the cause, and a schema's whole text after it.
std::string CauseIn(std::string message) {
  constexpr std::string_view kAfterCondition = ") is false: ";
  const size_t start = message.find("Check failed: (");
  if (const size_t end = message.find(kAfterCondition, start); end != std::string::npos) {
    message.erase(start, end + kAfterCondition.size() - start);
  }
  message.resize(std::min(message.size(), message.find(". The JSON string is:")));
  return message.empty() ? "xgrammar cannot compile it" : message;
}

absl::StatusOr<std::string> CompileToJson(xgrammar::GrammarCompiler& compiler,
                                          const GrammarSource& source) {
  if (source.kind == GrammarSource::Kind::kJsonSchema ||
      source.kind == GrammarSource::Kind::kStructuralTag) {
    ABSL_RETURN_IF_ERROR(CheckSchemaKeywords(source.text));
  }
  first_warning.clear();
  try {
    const xgrammar::CompiledGrammar compiled = CompileOrThrow(compiler, source);
    if (first_warning.empty()) return compiled.SerializeJSON();
  } catch (const std::exception& error) {
    return absl::InvalidArgumentError(CauseIn(error.what()));
  }
  compiler.ClearCache();  // A hit would not warn again.
  return absl::InvalidArgumentError(absl::StrCat("it cannot be enforced whole: ", first_warning));
}

std::vector<std::string> UnpackVocabulary(std::string_view packed) {
  std::vector<std::string> tokens;
  while (!packed.empty()) {
    uint32_t size = 0;
    std::memcpy(&size, packed.data(), sizeof(size));
    tokens.emplace_back(packed.substr(sizeof(size), size));
    packed.remove_prefix(sizeof(size) + size);
  }
  return tokens;
}

bool WriteReply(FrameType type, std::string_view bytes) {
  const FrameHeader header{type, static_cast<uint32_t>(std::min<size_t>(bytes.size(), UINT32_MAX))};
  return std::fwrite(&header, sizeof(header), 1, stdout) == 1 &&
         std::fwrite(bytes.data(), 1, header.bytes, stdout) == header.bytes &&
         std::fflush(stdout) == 0;
}

}  // namespace

xgrammar::TokenizerInfo MakeTokenizerInfo(const std::vector<std::string>& token_bytes) {
  // Each matcher is given its own stop tokens.
  return {token_bytes, xgrammar::VocabType::RAW, std::nullopt, std::vector<int32_t>()};
}

int RunGrammarHelper() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // A killed server cannot stop an endless compilation itself.
  prctl(PR_SET_NAME, "rondo-grammar");
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  const int threads = std::clamp(static_cast<int>(std::thread::hardware_concurrency()) / 4, 1, 8);

  std::optional<xgrammar::GrammarCompiler> compiler;
  for (FrameHeader header{}; std::fread(&header, sizeof(header), 1, stdin) == 1;) {
    std::string bytes(header.bytes, '\0');
    if (std::fread(bytes.data(), 1, bytes.size(), stdin) != bytes.size()) return EXIT_FAILURE;
    if (header.type == FrameType::kVocabulary) {
      compiler.emplace(MakeTokenizerInfo(UnpackVocabulary(bytes)), threads, /*cache_enabled=*/true,
                       kHelperCacheBytes);
      continue;
    }
    if (!compiler || bytes.empty()) return EXIT_FAILURE;
    const absl::StatusOr<std::string> json =
        CompileToJson(*compiler, {static_cast<GrammarSource::Kind>(bytes[0]), bytes.substr(1)});
    const bool written = json.ok() ? WriteReply(FrameType::kCompiled, *json)
                                   : WriteReply(FrameType::kError, json.status().message());
    if (!written) return EXIT_FAILURE;
  }
  return EXIT_SUCCESS;
}

}  // namespace rondo

// xgrammar's log, which would otherwise put users' text on standard error.
namespace xgrammar {

// NOLINTBEGIN(misc-use-internal-linkage): xgrammar declares these in a header of its own.
[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/,
                               const std::string& message) {
  throw std::runtime_error(message);
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/,
                    const std::string& message) {
  // It takes oneOf for anyOf where it cannot prove that the options exclude each other. They nearly
  // always do, and refusing would bar most unions.
  if (rondo::first_warning.empty() && !absl::StrContains(message, "oneOf")) {
    rondo::first_warning = message;
  }
}
// NOLINTEND(misc-use-internal-linkage)

}  // namespace xgrammar
