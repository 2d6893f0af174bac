#include "client/command/commands.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <string_view>
#include <tuple>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/command/bookmark.h"
#include "client/command/random_inputs.h"
#include "client/command/terminal.h"
#include "client/reason.h"
#include "safetensors/safetensors.h"

namespace rondo::command {
namespace {

void PrintTensor(std::string_view role, const client::TensorInfo& tensor) {
  PrintLine("  %-6s  %-6s  %s", role, tensor.name,
            client::DescribeType(tensor.dtype, tensor.shape));
}

void PrintModel(const client::ModelInfo& model) {
  PrintLine("model %s: %s %s, %d of at most %d sessions, up to %d tokens a message, %s", model.name,
            model.family == "none" ? "attention-only" : model.family, model.kind,
            model.live_sessions, model.session_capacity, model.max_append_tokens,
            model.max_draft_tokens > 0 ? absl::StrCat("drafts of up to ", model.max_draft_tokens)
                                       : "no drafts");
  if (model.state_bytes_per_token > 0) {
    PrintLine("  context of up to %d tokens, at %d bytes each; %d fit on the device",
              model.max_context_tokens, model.state_bytes_per_token, model.token_capacity);
  } else if (model.max_context_tokens > 0) {
    PrintLine("  context of up to %d tokens", model.max_context_tokens);
  }
  if (model.is_language_model()) {
    PrintLine("  input   token_ids from 0 to %d", model.vocabulary_size - 1);
  }
  for (const client::TensorInfo& input : model.inputs) PrintTensor("input", input);
  for (const client::TensorInfo& output : model.outputs) PrintTensor("output", output);
  for (const client::TensorInfo& state : model.state) PrintTensor("state", state);
}

std::string DescribeCondition(const client::SessionInfo& session) {
  std::string text;
  if (session.tier == client::Tier::kHost) text += ", in host memory";
  if (session.tier == client::Tier::kDisk) text += ", on disk";
  if (session.saved_position) absl::StrAppend(&text, ", saved at ", *session.saved_position);
  if (session.rolled_back) text += ", rolled back by a crash";
  if (session.kept) text += ", kept";
  if (session.generating) text += ", generating";
  return text;
}

std::string_view NameOf(client::Tier tier) {
  if (tier == client::Tier::kDevice) return "device";
  if (tier == client::Tier::kHost) return "host";
  return tier == client::Tier::kDisk ? "disk" : "unknown";
}

void PrintSummary(const std::string& name, const safetensors::Tensor& tensor) {
  constexpr int64_t kValuesShown = 4;
  const std::optional<DType> dtype = tensor.dtype.AsDType();
  if (!dtype) {
    PrintLine("%s: %s [%s]", name, tensor.dtype.name(), absl::StrJoin(tensor.shape, ", "));
    return;
  }
  const int64_t count = std::ssize(tensor.data) / SizeOf(*dtype);
  double squares = 0;
  std::string last;
  for (int64_t i = 0; i < count; ++i) {
    const double value = LoadElement(*dtype, tensor.data.data(), i);
    squares += value * value;
    if (i >= count - kValuesShown) absl::StrAppendFormat(&last, " %.4g", value);
  }
  PrintLine("%s: %s, norm %.5g, ends with%s", name, client::DescribeType(*dtype, tensor.shape),
            std::sqrt(squares), last);
}

}  // namespace

absl::Status ShowStatus(const Target& target, std::chrono::milliseconds wait, bool quiet) {
  ABSL_ASSIGN_OR_RETURN(const client::Client client, MakeClient(target));
  ABSL_RETURN_IF_ERROR(client.WaitUntilReady(wait));
  if (quiet) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(client::ServerInfo server, client.ListModels());
  if (!target.model.empty() || !target.session.empty()) {
    ABSL_ASSIGN_OR_RETURN(const client::ModelInfo model, client::FindModel(server, target.model));
    server.models = {model};
  }

  if (target.session.empty()) {
    PrintLine("rondo %s at %s is ready on %s", server.version, target.server, server.device);
    if (!server.identity.empty()) PrintLine("you are '%s'", server.identity);
    std::ranges::for_each(server.models, PrintModel);
    return absl::OkStatus();
  }
  const std::string& model = server.models.front().name;
  ABSL_ASSIGN_OR_RETURN(const client::SessionInfo session,
                        client.GetSession(model, target.session));
  PrintLine("session '%s' of model %s: position %d, epoch %d, %d tokens queued, %d rewindable%s",
            target.session, model, session.position, session.epoch, session.queued_tokens,
            session.rewindable_tokens, DescribeCondition(session));
  return absl::OkStatus();
}

absl::Status ListSessions(const Target& target) {
  ABSL_ASSIGN_OR_RETURN(const client::Client client, MakeClient(target));
  ABSL_RETURN_IF_ERROR(AwaitServer(client, target).status());
  ABSL_ASSIGN_OR_RETURN(std::vector<client::SessionInfo> sessions,
                        client.ListSessions(target.model));
  std::ranges::sort(sessions, {}, [](const auto& one) { return std::tie(one.model, one.id); });
  absl::PrintF("model\tsession\tposition\ttier\tsaved\tkept\n");
  for (const client::SessionInfo& session : sessions) {
    // Escaped, so that an id cannot pass for another column or line.
    absl::PrintF("%s\t%s\t%d\t%s\t%s\t%s\n", Printable(absl::Utf8SafeCEscape(session.model)),
                 Printable(absl::Utf8SafeCEscape(session.id)), session.position,
                 NameOf(session.tier),
                 session.saved_position ? absl::StrCat(*session.saved_position) : "-",
                 session.kept ? "yes" : "no");
  }
  return absl::OkStatus();
}

absl::Status Rewind(const Target& target, int64_t tokens) {
  ABSL_ASSIGN_OR_RETURN(const Remote remote, Connect(target));
  ABSL_ASSIGN_OR_RETURN(client::Session session, Resume(remote, target));
  if (absl::Status status = session.Rewind(tokens); !status.ok()) {
    if (!client::IsInDoubt(status)) return status;
    return Annotate(status, "the rewind may have committed, so repeat it with --position ",
                    session.position(), ", which is refused if it did");
  }
  PrintLine("rewound '%s' by %d token%s: position %d", target.session, tokens,
            tokens == 1 ? "" : "s", session.position());
  return absl::OkStatus();
}

absl::Status Fork(const Target& target, const std::string& child) {
  ABSL_ASSIGN_OR_RETURN(const Remote remote, Connect(target));
  ABSL_ASSIGN_OR_RETURN(client::Session session, Resume(remote, target));
  ABSL_ASSIGN_OR_RETURN(const client::Session forked, session.Fork(child));
  Bookmark(remote, target, child).Write();
  PrintLine("forked '%s' to '%s' at position %d", target.session, child, forked.position());
  return absl::OkStatus();
}

absl::Status Save(const Target& target) {
  ABSL_ASSIGN_OR_RETURN(const Remote remote, Connect(target));
  ABSL_ASSIGN_OR_RETURN(const client::Session session, Resume(remote, target));
  ABSL_ASSIGN_OR_RETURN(
      const client::SessionInfo saved,
      remote.client.SaveSession(remote.model.name, session.id(), session.epoch()));
  PrintLine("saved '%s' at position %d", target.session,
            saved.saved_position.value_or(saved.position));
  return absl::OkStatus();
}

absl::Status Keep(const Target& target, bool keep) {
  ABSL_ASSIGN_OR_RETURN(const Remote remote, Connect(target));
  ABSL_ASSIGN_OR_RETURN(const client::Session session, Resume(remote, target));
  ABSL_RETURN_IF_ERROR(session.Keep(keep));
  PrintLine("'%s' %s", target.session, keep ? "will not expire" : "can expire");
  return absl::OkStatus();
}

absl::Status Export(const Target& target, const std::filesystem::path& output) {
  ABSL_ASSIGN_OR_RETURN(const Remote remote, Connect(target));
  ABSL_ASSIGN_OR_RETURN(const int64_t position,
                        remote.client.ExportToFile(remote.model.name, target.session, output));
  PrintLine("exported '%s' at position %d", target.session, position);
  return absl::OkStatus();
}

absl::Status Import(const Target& target, const std::filesystem::path& input) {
  ABSL_ASSIGN_OR_RETURN(const Remote remote, Connect(target));
  ABSL_ASSIGN_OR_RETURN(const client::SessionInfo session,
                        remote.client.ImportFromFile(remote.model.name, target.session, input));
  Bookmark(remote, target, target.session).Write();
  PrintLine("imported '%s' at position %d", target.session, session.position);
  return absl::OkStatus();
}

absl::Status Close(const Target& target) {
  ABSL_ASSIGN_OR_RETURN(const Remote remote, Connect(target));
  // Naming the epoch keeps a retry from closing a successor.
  const absl::StatusOr<client::SessionInfo> session =
      remote.client.GetSession(remote.model.name, target.session);
  const bool gone = absl::IsNotFound(session.status()) || absl::IsDataLoss(session.status());
  if (!session.ok() && !gone) return session.status();
  const absl::Status closed = remote.client.CloseSession(remote.model.name, target.session,
                                                         session.ok() ? session->epoch : 0);
  if (closed.ok() || absl::IsNotFound(closed)) Bookmark(remote, target, target.session).Remove();
  ABSL_RETURN_IF_ERROR(closed);
  PrintLine("closed '%s'", target.session);
  return absl::OkStatus();
}

absl::Status WriteSample(const Target& target, int64_t tokens, uint32_t seed,
                         const std::filesystem::path& output) {
  ABSL_ASSIGN_OR_RETURN(const Remote remote, Connect(target));
  if (remote.model.is_language_model()) {
    ABSL_ASSIGN_OR_RETURN(const std::vector<int32_t> ids,
                          RandomTokenIds(remote.model, tokens, seed));
    const safetensors::Tensor tensor{
        safetensors::ElementType::Int32(), {tokens}, std::as_bytes(std::span(ids))};
    return safetensors::Write(output, {{"token_ids", tensor}});
  }
  ABSL_ASSIGN_OR_RETURN(const std::vector<client::Tensor> inputs,
                        RandomInputs(remote.model, tokens, seed));
  safetensors::Tensors tensors;
  for (const client::Tensor& input : inputs) {
    tensors[input.name] = {input.dtype, input.shape, input.bytes()};
  }
  return safetensors::Write(output, tensors);
}

absl::Status Inspect(const std::filesystem::path& input) {
  ABSL_ASSIGN_OR_RETURN(const safetensors::File file, safetensors::File::Open(input));
  for (const auto& [key, value] : file.metadata()) PrintLine("%s: %s", key, value);
  for (const auto& [name, tensor] : file.tensors()) PrintSummary(name, tensor);
  return absl::OkStatus();
}

}  // namespace rondo::command
