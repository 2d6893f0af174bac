#include "server/rpc/validation.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "kernels/segment.h"
#include "server/rpc/generate_settings.h"
#include "server/rpc/tensors.h"
#include "server/rpc/wire.h"

namespace rondo {
namespace {

constexpr size_t kMaxSessionIdBytes = 256;
constexpr size_t kMaxRequestIdBytes = 64;
constexpr uint32_t kMaxPageSize = 1000;

std::optional<Refusal> CheckId(std::string_view field, std::string_view id, size_t max_bytes) {
  if (!id.empty() && id.size() <= max_bytes) return std::nullopt;
  return Refuse(Reason::kBadRequest, field, " must have 1 to ", max_bytes, " bytes, not ",
                id.size());
}

std::optional<Refusal> ReadRequestId(std::string_view given, std::string& id) {
  if (auto refusal = CheckId("request_id", given, kMaxRequestIdBytes)) return refusal;
  id = given;
  return std::nullopt;
}

// Reads the fields that an append, a rewind and a generation have in common.
std::optional<Refusal> ReadHeader(const Config& config, std::string_view owner, const auto& request,
                                  uint64_t rewind, Append& append) {
  if (auto refusal =
          ReadSessionKey(config, owner, request.model(), request.session(), append.session)) {
    return refusal;
  }
  if (auto refusal = ReadRequestId(request.request_id(), append.request_id)) return refusal;
  if (!std::in_range<int64_t>(rewind)) {
    return Refuse(Reason::kBadRequest, "a rewind of ", rewind, " is not a count of tokens");
  }
  append.epoch = Epoch{request.epoch()};
  append.position = Position{request.position()};
  append.rewind = static_cast<int64_t>(rewind);
  return std::nullopt;
}

std::optional<Refusal> ReadOpen(const auto& request, Append& append) {
  if (request.open() && (request.position() != 0 || request.epoch() != 0)) {
    return Refuse(Reason::kBadRequest, "a request that opens must have position 0 and epoch 0");
  }
  append.open = request.open();
  return std::nullopt;
}

Refusal NotALanguageModel(const Model& model, std::string_view wish) {
  return Refuse(Reason::kBadRequest, "only a language_model can ", wish,
                ", and the kind of model '", model.name, "' is ", NameOf(model.kind));
}

std::optional<Refusal> CheckDraft(const Model& model, int64_t tokens) {
  if (!HasDrafts(model.program)) {
    return Refuse(Reason::kBadRequest, "model '", model.name,
                  "' takes no drafts: its config sets drafts to false");
  }
  if (tokens == 0) return Refuse(Reason::kBadRequest, "a draft must have at least one token");
  if (tokens > kMaxDecodeTokens) {
    return Refuse(Reason::kTooLarge, "the draft has ", tokens,
                  " tokens, more than max_draft_tokens (", kMaxDecodeTokens, ")");
  }
  return std::nullopt;
}

// The server's one language model, for a request that names none.
std::optional<Refusal> ReadOnlyLanguageModel(const Config& config, int& model) {
  const auto count = std::ranges::count(config.models, ModelKind::kLanguageModel, &Model::kind);
  if (count != 1) {
    return Refuse(Reason::kBadRequest, "model must be given, since this server has ", count,
                  " language models");
  }
  const auto found = std::ranges::find(config.models, ModelKind::kLanguageModel, &Model::kind);
  model = static_cast<int>(found - config.models.begin());
  return std::nullopt;
}

std::optional<Refusal> ReadWithoutSession(const Config& config, std::string_view owner,
                                          const v1::GenerateRequest& request, Append& prompt) {
  if (request.open() || request.epoch() != 0 || request.position() != 0 ||
      request.skip_tokens() != 0) {
    return Refuse(Reason::kBadRequest,
                  "session is empty, so open, epoch, position and skip_tokens must be unset");
  }
  prompt.session.owner = owner;
  if (auto refusal = request.model().empty()
                         ? ReadOnlyLanguageModel(config, prompt.session.model)
                         : ReadModel(config, request.model(), prompt.session.model)) {
    return refusal;
  }
  if (request.request_id().empty()) return std::nullopt;
  return ReadRequestId(request.request_id(), prompt.request_id);
}

}  // namespace

std::optional<Refusal> CheckStagedSize(const Limits& limits, int64_t bytes) {
  if (bytes <= limits.staging_bytes) return std::nullopt;
  return Refuse(Reason::kTooLarge, "the message's inputs and outputs take ", bytes,
                " bytes, more than staging_bytes (", limits.staging_bytes, ")");
}

std::optional<Refusal> ReadModel(const Config& config, std::string_view name, int& model) {
  const auto found = std::ranges::find(config.models, name, &Model::name);
  if (found == config.models.end()) {
    constexpr size_t kMaxListBytes = 512;
    const std::string names = absl::StrJoin(
        config.models, ", ", [](std::string* out, const Model& each) { *out += each.name; });
    return Refuse(Reason::kUnknownModel, "unknown model ", Quote(name), ": this server has ",
                  names.substr(0, kMaxListBytes));
  }
  model = static_cast<int>(found - config.models.begin());
  return std::nullopt;
}

std::optional<Refusal> ReadReadout(const Model& model, v1::Readout wanted, Readout& readout) {
  if (!v1::Readout_IsValid(wanted)) {
    return Refuse(Reason::kBadRequest, "readout ", wanted, " is unknown to this server");
  }
  if (model.kind == ModelKind::kLanguageModel) {
    readout = FromWire(wanted);
  } else if (wanted != v1::READOUT_UNSPECIFIED) {
    return NotALanguageModel(model, "choose a readout");
  }
  return std::nullopt;
}

Refusal StagingFull(const Limits& limits) {
  return Refuse(Reason::kOverloaded, "the appends in progress fill staging_bytes (",
                limits.staging_bytes, ")");
}

std::optional<Refusal> ReadSessionKey(const Config& config, std::string_view owner,
                                      std::string_view model, std::string_view session,
                                      SessionKey& key) {
  int index = 0;
  if (auto refusal = ReadModel(config, model, index)) return refusal;
  if (auto refusal = CheckId("session", session, kMaxSessionIdBytes)) return refusal;
  key = {.model = index, .id = std::string(session), .owner = std::string(owner)};
  return std::nullopt;
}

std::optional<Refusal> ReadAppend(const Config& config, std::string_view owner,
                                  const v1::SessionAppend& request, bool on_device,
                                  Append& append) {
  if (auto refusal = ReadHeader(config, owner, request, request.rewind(), append)) return refusal;
  if (auto refusal = ReadOpen(request, append)) return refusal;
  append.draft = request.draft();
  const Model& model = config.models[append.session.model];
  if (auto refusal = ReadReadout(model, request.readout(), append.readout)) return refusal;
  if (on_device) append.tokens = request.shared_tokens();
  if (auto refusal = CountTokens(model, request, append.tokens)) return refusal;
  if (request.shared_tokens() > 0 && request.shared_tokens() != append.tokens) {
    return Refuse(Reason::kBadTensor, "shared_tokens is ", request.shared_tokens(),
                  ", but the inputs have ", append.tokens);
  }
  return append.draft ? CheckDraft(model, append.tokens) : std::nullopt;
}

std::optional<Refusal> ReadRewind(const Config& config, std::string_view owner,
                                  const v1::RewindRequest& request, Append& append) {
  return ReadHeader(config, owner, request, request.tokens(), append);
}

std::optional<Refusal> ReadGenerate(const Config& config, std::string_view owner,
                                    const v1::GenerateRequest& request, GenerateCall& call) {
  Append& prompt = call.prompt;
  if (auto refusal = request.session().empty()
                         ? ReadWithoutSession(config, owner, request, prompt)
                         : ReadHeader(config, owner, request, /*rewind=*/0, prompt)) {
    return refusal;
  }
  if (auto refusal = ReadOpen(request, prompt)) return refusal;
  const Model& model = config.models[prompt.session.model];
  if (model.kind != ModelKind::kLanguageModel) return NotALanguageModel(model, "generate");
  if (auto refusal = ReadGenerateSettings(config.limits, model, request, call.settings)) {
    return refusal;
  }
  if (request.skip_tokens() > request.max_tokens()) {
    return Refuse(Reason::kBadRequest, "skip_tokens is more than max_tokens");
  }
  call.skip_tokens = static_cast<int64_t>(request.skip_tokens());

  const auto ids = std::as_bytes(std::span(request.prompt()));
  if (ids.empty() && request.position() == 0) {
    return Refuse(Reason::kBadRequest, "a generation at position 0 needs a prompt");
  }
  prompt.tokens = request.prompt_size();
  prompt.readout = request.has_prompt_top_tokens() ? Readout::kScoredTokens : Readout::kNone;
  return CheckTokenIds(model, "prompt", ids);
}

std::optional<Refusal> ReadFork(const Config& config, std::string_view owner,
                                const v1::ForkSessionRequest& request, Fork& fork) {
  if (auto refusal =
          ReadSessionKey(config, owner, request.model(), request.session(), fork.parent)) {
    return refusal;
  }
  if (auto refusal = CheckId("child", request.child(), kMaxSessionIdBytes)) return refusal;
  fork.child_id = request.child();
  fork.epoch = Epoch{request.epoch()};
  fork.position = Position{request.position()};
  return ReadRequestId(request.request_id(), fork.request_id);
}

std::optional<Refusal> ReadListing(const Config& config, std::string_view owner,
                                   const v1::ListSessionsRequest& request, Listing& listing) {
  listing.owner = owner;
  listing.limit =
      request.page_size() == 0 ? kMaxPageSize : std::min(request.page_size(), kMaxPageSize);
  if (!request.model().empty()) {
    if (auto refusal = ReadModel(config, request.model(), listing.model.emplace())) return refusal;
  }
  if (request.page_token().empty()) return std::nullopt;
  const std::pair<std::string_view, std::string_view> last =
      absl::StrSplit(request.page_token(), absl::MaxSplits('\n', 1));
  if (ReadSessionKey(config, owner, last.first, last.second, listing.after.emplace())) {
    return Refuse(Reason::kBadRequest, "page_token is not one that this server gave");
  }
  return std::nullopt;
}

std::string PageTokenAfter(const Config& config, const SessionKey& last) {
  return absl::StrCat(config.models[last.model].name, "\n", last.id);  // No name has a line break.
}

std::optional<Refusal> ReadImportHeader(const Config& config, std::string_view owner,
                                        const v1::ImportSessionRequest::Header& header,
                                        Import& request) {
  if (auto refusal =
          ReadSessionKey(config, owner, header.model(), header.session(), request.session)) {
    return refusal;
  }
  return ReadRequestId(header.request_id(), request.request_id);
}

}  // namespace rondo
