#include "client/command/commands.h"

#include <algorithm>
#include <cmath>
#include <iostream>
#include <span>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/command/interrupt.h"
#include "client/command/random_inputs.h"
#include "client/reason.h"
#include "client/session.h"
#include "safetensors/safetensors.h"

namespace rondo::command {
namespace {

using client::Reason;

struct Remote {
  client::Client client;
  client::ModelInfo model;
};

absl::StatusOr<Remote> Connect(const Target& target) {
  client::Client client(target.server, target.policy);
  ABSL_ASSIGN_OR_RETURN(const client::ServerInfo server, client.ListModels());
  ABSL_ASSIGN_OR_RETURN(client::ModelInfo model, client::FindModel(server, target.model));
  return Remote{std::move(client), std::move(model)};
}

safetensors::Tensors ToFile(std::span<const client::Tensor> tensors) {
  safetensors::Tensors views;
  for (const client::Tensor& tensor : tensors) {
    views[tensor.name] = {tensor.dtype, tensor.shape, tensor.bytes()};
  }
  return views;
}

client::TensorView FromFile(const std::string& name, const safetensors::Tensor& tensor) {
  return {name, tensor.dtype, tensor.shape, tensor.data};
}

absl::Status Annotate(const absl::Status& status, const auto&... pieces) {
  return {status.code(), absl::StrCat(status.message(), "; ", pieces...)};
}

void PrintTensor(std::string_view role, const client::TensorInfo& tensor) {
  absl::PrintF("  %-6s  %-6s  %s\n", role, tensor.name,
               client::DescribeType(tensor.dtype, tensor.shape));
}

void PrintModel(const client::ModelInfo& model) {
  absl::PrintF("model %s: %s %s, %d of at most %d sessions, up to %d tokens a message, %s\n",
               model.name, model.family, model.kind, model.live_sessions, model.session_capacity,
               model.max_append_tokens,
               model.max_draft_tokens > 0 ? absl::StrCat("drafts of up to ", model.max_draft_tokens)
                                          : "no drafts");
  for (const client::TensorInfo& input : model.inputs) PrintTensor("input", input);
  for (const client::TensorInfo& output : model.outputs) PrintTensor("output", output);
  for (const client::TensorInfo& state : model.state) PrintTensor("state", state);
}

// Where `append` starts. An id is opened anew only if the user cannot be counting on its state.
absl::StatusOr<client::SessionInfo> FindStart(const Remote& remote, const std::string& id,
                                              const AppendArguments& arguments) {
  absl::StatusOr<client::SessionInfo> start = remote.client.GetSession(remote.model.name, id);
  if (start.ok()) {
    start->position = arguments.position.value_or(start->position);
    return start;
  }
  const Reason reason = client::ReasonOf(start.status());
  if (reason == Reason::kSessionExpired && !arguments.reopen) {
    return Annotate(start.status(), "--reopen starts it again from zeros");
  }
  const bool gone = reason == Reason::kUnknownSession || reason == Reason::kSessionClosed ||
                    reason == Reason::kSessionExpired;
  if (gone && arguments.position.value_or(0) == 0) return client::SessionInfo();
  return start;
}

absl::Status ExplainFailure(const client::Progress& progress, int64_t total, int64_t position,
                            const std::filesystem::path& output) {
  absl::Status status = progress.status;
  if (progress.tokens > 0) {
    status = Annotate(status, "reached position ", position, ", and ", output.native(),
                      " has the outputs of the first ", progress.tokens, " of ", total, " tokens");
  }
  if (client::ReasonOf(progress.status) == Reason::kNone) {
    status = Annotate(status, "the last message may have committed, so go on with --position ",
                      position, ", which is refused if it did");
  }
  return status;
}

}  // namespace

absl::Status ShowStatus(const Target& target, std::chrono::milliseconds wait) {
  const client::Client client(target.server, target.policy);
  ABSL_RETURN_IF_ERROR(client.WaitUntilReady(wait));
  ABSL_ASSIGN_OR_RETURN(client::ServerInfo server, client.ListModels());
  if (!target.model.empty() || !target.session.empty()) {
    ABSL_ASSIGN_OR_RETURN(const client::ModelInfo model, client::FindModel(server, target.model));
    server.models = {model};
  }

  if (target.session.empty()) {
    absl::PrintF("rondo %s at %s is ready on %s\n", server.version, target.server, server.device);
    std::ranges::for_each(server.models, PrintModel);
    return absl::OkStatus();
  }
  const std::string& model = server.models.front().name;
  ABSL_ASSIGN_OR_RETURN(const client::SessionInfo session,
                        client.GetSession(model, target.session));
  absl::PrintF("session '%s' of model %s: position %d, epoch %d, %d tokens queued, %d rewindable\n",
               target.session, model, session.position, session.epoch, session.queued_tokens,
               session.rewindable_tokens);
  return absl::OkStatus();
}

absl::Status Append(const Target& target, const AppendArguments& arguments) {
  ABSL_ASSIGN_OR_RETURN(const safetensors::File file, safetensors::File::Open(arguments.input));
  std::vector<client::TensorView> inputs;
  for (const auto& [name, tensor] : file.tensors()) inputs.push_back(FromFile(name, tensor));
  if (inputs.empty()) {
    return absl::InvalidArgumentError(absl::StrCat(arguments.input.native(), " has no tensors"));
  }
  ABSL_ASSIGN_OR_RETURN(const Remote remote, Connect(target));
  ABSL_RETURN_IF_ERROR(client::CheckInputs(remote.model, inputs));
  const int64_t tokens = client::CountTokens(inputs);

  // Outputs cannot be computed twice, so their file is secured before the state changes.
  int64_t output_bytes = 0;
  for (const client::TensorInfo& info : remote.model.outputs) output_bytes += tokens * info.bytes();
  ABSL_ASSIGN_OR_RETURN(safetensors::Writer writer,
                        safetensors::Writer::Create(arguments.output, output_bytes));
  CatchInterrupts();

  ABSL_ASSIGN_OR_RETURN(const client::SessionInfo start,
                        FindStart(remote, target.session, arguments));
  client::Session session(remote.client, remote.model, target.session, start);
  const client::Progress progress = session.Append(
      inputs, {.split = arguments.split, .should_stop = Interrupted, .draft = arguments.draft});
  if (session.epoch() != start.epoch) {
    std::cerr << "rondo: opened new session '" << target.session << "'\n";
  }

  if (progress.status.ok() || progress.tokens > 0) {
    if (absl::Status saved = std::move(writer).Commit(ToFile(progress.outputs)); !saved.ok()) {
      return Annotate(saved, "the session is now at position ", session.position());
    }
  }
  if (!progress.status.ok()) {
    return ExplainFailure(progress, tokens, session.position(), arguments.output);
  }
  absl::PrintF("appended %d token%s to '%s': position %d\n", tokens, tokens == 1 ? "" : "s",
               target.session, session.position());
  return absl::OkStatus();
}

absl::Status Rewind(const Target& target, const RewindArguments& arguments) {
  ABSL_ASSIGN_OR_RETURN(const Remote remote, Connect(target));
  ABSL_ASSIGN_OR_RETURN(client::SessionInfo start,
                        remote.client.GetSession(remote.model.name, target.session));
  start.position = arguments.position.value_or(start.position);
  client::Session session(remote.client, remote.model, target.session, start);
  if (absl::Status status = session.Rewind(arguments.tokens); !status.ok()) {
    if (client::ReasonOf(status) != Reason::kNone) return status;
    return Annotate(status, "the rewind may have committed, so repeat it with --position ",
                    start.position, ", which is refused if it did");
  }
  absl::PrintF("rewound '%s' by %d token%s: position %d\n", target.session, arguments.tokens,
               arguments.tokens == 1 ? "" : "s", session.position());
  return absl::OkStatus();
}

absl::Status Export(const Target& target, const std::filesystem::path& output) {
  ABSL_ASSIGN_OR_RETURN(const Remote remote, Connect(target));
  ABSL_ASSIGN_OR_RETURN(const int64_t position,
                        remote.client.ExportToFile(remote.model.name, target.session, output));
  absl::PrintF("exported '%s' at position %d\n", target.session, position);
  return absl::OkStatus();
}

absl::Status Import(const Target& target, const std::filesystem::path& input) {
  ABSL_ASSIGN_OR_RETURN(const Remote remote, Connect(target));
  ABSL_ASSIGN_OR_RETURN(const client::SessionInfo session,
                        remote.client.ImportFromFile(remote.model.name, target.session, input));
  absl::PrintF("imported '%s' at position %d\n", target.session, session.position);
  return absl::OkStatus();
}

absl::Status Close(const Target& target) {
  ABSL_ASSIGN_OR_RETURN(const Remote remote, Connect(target));
  // Naming the epoch keeps a retry from closing a successor.
  const absl::StatusOr<client::SessionInfo> session =
      remote.client.GetSession(remote.model.name, target.session);
  if (!session.ok() && !absl::IsNotFound(session.status())) return session.status();
  ABSL_RETURN_IF_ERROR(remote.client.CloseSession(remote.model.name, target.session,
                                                  session.ok() ? session->epoch : 0));
  absl::PrintF("closed '%s'\n", target.session);
  return absl::OkStatus();
}

absl::Status WriteSample(const Target& target, int64_t tokens, uint32_t seed,
                         const std::filesystem::path& output) {
  ABSL_ASSIGN_OR_RETURN(const Remote remote, Connect(target));
  ABSL_ASSIGN_OR_RETURN(const std::vector<client::Tensor> inputs,
                        RandomInputs(remote.model, tokens, seed));
  return safetensors::Write(output, ToFile(inputs));
}

absl::Status Inspect(const std::filesystem::path& input) {
  constexpr int64_t kValuesShown = 4;
  ABSL_ASSIGN_OR_RETURN(const safetensors::File file, safetensors::File::Open(input));
  for (const auto& [key, value] : file.metadata()) absl::PrintF("%s: %s\n", key, value);
  for (const auto& [name, tensor] : file.tensors()) {
    const int64_t count = std::ssize(tensor.data) / SizeOf(tensor.dtype);
    double squares = 0;
    std::string last;
    for (int64_t i = 0; i < count; ++i) {
      const double value = LoadElement(tensor.dtype, tensor.data.data(), i);
      squares += value * value;
      if (i >= count - kValuesShown) absl::StrAppendFormat(&last, " %.4g", value);
    }
    absl::PrintF("%s: %s, norm %.5g, ends with%s\n", name,
                 client::DescribeType(tensor.dtype, tensor.shape), std::sqrt(squares), last);
  }
  return absl::OkStatus();
}

}  // namespace rondo::command
