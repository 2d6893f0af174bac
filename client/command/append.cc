// The commands that feed tokens to a session.
#include <cstring>
#include <functional>
#include <iostream>
#include <span>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/command/bookmark.h"
#include "client/command/commands.h"
#include "client/command/interrupt.h"
#include "client/command/terminal.h"
#include "client/reason.h"
#include "safetensors/safetensors.h"

namespace rondo::command {
namespace {

using client::Readout;
using safetensors::ElementType;

// What an Input holds: token ids for a language model, and tensors for any other.
struct Tokens {
  int64_t count() const { return client::CountTokens(tensors) + std::ssize(ids); }

  std::optional<safetensors::File> file;  // The tensors point into it.
  std::vector<client::TensorView> tensors;
  std::vector<int32_t> ids;
};

template <typename Integer>
absl::StatusOr<std::vector<int32_t>> Narrow(std::span<const std::byte> data) {
  std::vector<int32_t> ids(data.size() / sizeof(Integer));
  for (size_t i = 0; i < ids.size(); ++i) {
    Integer id = 0;
    std::memcpy(&id, &data[i * sizeof(id)], sizeof(id));
    if (!std::in_range<int32_t>(id)) {
      return absl::InvalidArgumentError(absl::StrCat("token id ", id, " is out of range"));
    }
    ids[i] = static_cast<int32_t>(id);
  }
  return ids;
}

absl::StatusOr<std::vector<int32_t>> ReadTokenIds(const safetensors::File& file) {
  const absl::StatusOr<safetensors::Tensor> ids = file.Find("token_ids");
  if (!ids.ok()) return absl::InvalidArgumentError(ids.status().message());
  if (ids->shape.size() == 1) {
    if (ids->dtype == ElementType::Int32()) return Narrow<int32_t>(ids->data);
    if (ids->dtype == ElementType::Int64()) return Narrow<int64_t>(ids->data);
  }
  return absl::InvalidArgumentError(absl::StrCat("'token_ids' is ", ids->dtype.name(), " [",
                                                 absl::StrJoin(ids->shape, ", "),
                                                 "], not I32 or I64 [tokens]"));
}

absl::StatusOr<std::vector<client::TensorView>> ReadTensors(const safetensors::File& file) {
  std::vector<client::TensorView> views;
  for (const auto& [name, tensor] : file.tensors()) {
    const std::optional<DType> dtype = tensor.dtype.AsDType();
    if (!dtype) {
      return absl::InvalidArgumentError(
          absl::StrCat("input '", name, "' is ", tensor.dtype.name(), ", not BF16, F16 or F32"));
    }
    views.push_back({name, *dtype, tensor.shape, tensor.data});
  }
  if (views.empty()) return absl::InvalidArgumentError("the input file has no tensors");
  return views;
}

absl::StatusOr<Tokens> Read(const Input& input, const client::ModelInfo& model) {
  Tokens tokens{.ids = input.token_ids.value_or(std::vector<int32_t>())};
  if (!input.file.empty()) {
    ABSL_ASSIGN_OR_RETURN(tokens.file, safetensors::File::Open(input.file));
    if (!model.is_language_model()) {
      ABSL_ASSIGN_OR_RETURN(tokens.tensors, ReadTensors(*tokens.file));
      ABSL_RETURN_IF_ERROR(client::CheckInputs(model, tokens.tensors));
      return tokens;
    }
    ABSL_ASSIGN_OR_RETURN(tokens.ids, ReadTokenIds(*tokens.file));
  }
  ABSL_RETURN_IF_ERROR(client::CheckTokenIds(model, tokens.ids));
  return tokens;
}

absl::StatusOr<Readout> ChooseReadout(const client::ModelInfo& model,
                                      const AppendArguments& arguments) {
  if (model.is_language_model()) {
    return arguments.readout.value_or(arguments.output.empty() ? Readout::kNone : Readout::kLogits);
  }
  if (arguments.output.empty()) return absl::InvalidArgumentError("--output is required");
  if (arguments.readout) return absl::InvalidArgumentError("--readout needs a language model");
  return Readout::kNone;
}

int64_t OutputBytes(const client::ModelInfo& model, Readout readout, int64_t tokens) {
  int64_t bytes = 0;
  for (const client::TensorInfo& info : client::OutputsOf(model, readout)) bytes += info.bytes();
  return readout == Readout::kLogits ? bytes : bytes * tokens;
}

absl::Status WriteOutputs(safetensors::Writer writer, std::span<const client::Tensor> outputs) {
  safetensors::Tensors tensors;
  for (const client::Tensor& tensor : outputs) {
    tensors[tensor.name] = {tensor.dtype, tensor.shape, tensor.bytes()};
  }
  return std::move(writer).Commit(tensors);
}

// The tokens that have outputs. Logits count as one.
int64_t OutputRows(const client::Progress& progress) {
  return progress.outputs.empty() ? 0 : progress.outputs.front().shape.front();
}

absl::Status ExplainFailure(const client::Progress& progress, int64_t total, int64_t position,
                            const std::filesystem::path& output) {
  absl::Status status = progress.status;
  if (progress.tokens > 0) {
    status = Annotate(status, "reached position ", position, " with the first ", progress.tokens,
                      " of ", total, " tokens");
  }
  if (OutputRows(progress) > 0) {
    status = Annotate(status, "the outputs of the first ", OutputRows(progress), " are in ",
                      output.native());
  }
  if (client::IsInDoubt(progress.status)) {
    status = Annotate(status, "the last message may have committed, so go on with --position ",
                      position, ", which is refused if it did");
  }
  return status;
}

// Returns a function that, once the session has been opened, writes its bookmark and prints a
// notice, once. Call it as early as possible, since the command may be killed.
std::function<void()> OpeningNotice(const Remote& remote, const Target& target,
                                    const client::Session& session) {
  return [&, due = session.epoch() == 0]() mutable {
    if (session.epoch() == 0 || !std::exchange(due, false)) return;
    Bookmark(remote, target, session.id()).Write();
    Tell("opened new session '%s'", session.id());
  };
}

// One line for each token: its id and log-probability, and then the likeliest at its place.
void PrintScores(std::string_view part, std::span<const int32_t> ids,
                 std::span<const float> log_probabilities,
                 std::span<const client::TopTokens> tops) {
  for (size_t index = 0; index < log_probabilities.size(); ++index) {
    std::cout << absl::StrFormat("%s %d:%.9g", part, ids[index], log_probabilities[index]);
    for (size_t rank = 0; index < tops.size() && rank < tops[index].token_ids.size(); ++rank) {
      std::cout << absl::StrFormat(" %d:%.9g", tops[index].token_ids[rank],
                                   tops[index].log_probabilities[rank]);
    }
    std::cout << "\n";
  }
}

// Prints the tokens as they come. `session` may be null. `on_commit` follows each message of the
// prompt but the last.
absl::Status Stream(const Remote& remote, client::Session* session, std::span<const int32_t> prompt,
                    const GenerateArguments& arguments, const std::function<void()>& on_commit) {
  client::GenerateOptions options{.max_tokens = arguments.max_tokens,
                                  .sampling = arguments.sampling,
                                  .stop_token_ids = arguments.stop_token_ids,
                                  .ignore_eos = !arguments.stop_at_end,
                                  .controls = arguments.controls,
                                  .should_stop = [] { return Interrupted() || !std::cout; }};
  ProgressLine line(std::ssize(prompt));
  options.on_progress = [&](int64_t done) {
    on_commit();
    line.Show(done);
  };
  bool printed = false;
  options.on_tokens = [&](std::span<const int32_t> ids) {
    line.Erase();
    std::cout << (std::exchange(printed, true) ? "," : "") << absl::StrJoin(ids, ",") << std::flush;
  };
  const client::Generated generated =
      session != nullptr ? session->Generate(prompt, options)
                         : client::Generate(remote.client, remote.model, prompt, options);
  line.Erase();
  if (printed) std::cout << "\n";
  PrintScores("prompt", prompt, generated.prompt_log_probabilities, generated.prompt_top_tokens);
  if (!generated.top_tokens.empty()) {
    PrintScores("drawn", generated.token_ids, generated.log_probabilities, generated.top_tokens);
  }
  std::cout << std::flush;
  ABSL_RETURN_IF_ERROR(generated.status);
  if (!std::cout) return absl::AbortedError("cannot write to standard output");
  if (generated.finish == client::Finish::kUnfinished) return absl::CancelledError("interrupted");
  if (generated.finish == client::Finish::kContextFull) {
    Tell("stopped at the model's max_context_tokens (%d)", remote.model.max_context_tokens);
  }
  if (!generated.stop_string.empty()) Tell("stopped at '%s'", generated.stop_string);
  if (generated.cached_tokens > 0) {
    Tell("%d of the prompt's tokens came from the prefix cache", generated.cached_tokens);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Append(const Target& target, const Input& input, const AppendArguments& arguments) {
  if (input.file.empty() && !input.token_ids) {
    return absl::InvalidArgumentError("--input or --token-ids is required");
  }
  ABSL_ASSIGN_OR_RETURN(const Remote remote, Connect(target));
  ABSL_ASSIGN_OR_RETURN(const Tokens tokens, Read(input, remote.model));
  ABSL_ASSIGN_OR_RETURN(const Readout readout, ChooseReadout(remote.model, arguments));

  // Outputs cannot be computed twice, so their file is secured before the state changes.
  std::optional<safetensors::Writer> writer;
  if (!arguments.output.empty()) {
    const int64_t bytes = OutputBytes(remote.model, readout, tokens.count());
    ABSL_ASSIGN_OR_RETURN(writer, safetensors::Writer::Create(arguments.output, bytes));
  }
  CatchInterrupts();

  ABSL_ASSIGN_OR_RETURN(client::Session session, ResumeOrOpen(remote, target));
  const std::function<void()> notice_opening = OpeningNotice(remote, target, session);
  ProgressLine line(tokens.count());
  const auto on_progress = [&](int64_t done) {
    notice_opening();
    line.Show(done);
  };
  const client::AppendOptions options{.split = arguments.split,
                                      .should_stop = Interrupted,
                                      .draft = arguments.draft,
                                      .readout = readout,
                                      .on_progress = on_progress};
  const client::Progress progress = remote.model.is_language_model()
                                        ? session.AppendTokens(tokens.ids, options)
                                        : session.Append(tokens.tensors, options);
  line.Erase();
  notice_opening();  // A lost reply reports no progress.

  if (writer && (progress.status.ok() || OutputRows(progress) > 0)) {
    if (absl::Status saved = WriteOutputs(*std::move(writer), progress.outputs); !saved.ok()) {
      return Annotate(saved, "the session is now at position ", session.position());
    }
  }
  if (!progress.status.ok()) {
    return ExplainFailure(progress, tokens.count(), session.position(), arguments.output);
  }
  PrintLine("appended %d token%s to '%s': position %d", tokens.count(),
            tokens.count() == 1 ? "" : "s", target.session, session.position());
  return absl::OkStatus();
}

absl::Status Generate(const Target& target, const Input& input,
                      const GenerateArguments& arguments) {
  ABSL_ASSIGN_OR_RETURN(const Remote remote, Connect(target));
  ABSL_RETURN_IF_ERROR(client::CheckTokenIds(remote.model, {}));
  ABSL_ASSIGN_OR_RETURN(const Tokens prompt, Read(input, remote.model));
  CatchInterrupts();
  if (target.session.empty()) return Stream(remote, nullptr, prompt.ids, arguments, [] {});

  ABSL_ASSIGN_OR_RETURN(client::Session session, ResumeOrOpen(remote, target));
  const int64_t start = session.position();
  absl::Status status =
      Stream(remote, &session, prompt.ids, arguments, OpeningNotice(remote, target, session));
  if (status.ok() || client::ReasonOf(status) == client::Reason::kRolledBack) return status;
  const bool may_be_ahead = client::IsTransient(status) || absl::IsDeadlineExceeded(status);
  if (session.position() != start)
    status = Annotate(status, "reached position ", session.position());
  if (!may_be_ahead) return status;
  return Annotate(status, "the session may hold more tokens, which `rondo recall` prints");
}

absl::Status Recall(const Target& target) {
  ABSL_ASSIGN_OR_RETURN(const Remote remote, Connect(target));
  ABSL_ASSIGN_OR_RETURN(const client::LatestGeneration latest,
                        remote.client.GetGeneration(remote.model.name, target.session));
  if (latest.request_id.empty()) {
    return absl::NotFoundError(absl::StrCat("session '", target.session, "' has not generated"));
  }
  const client::Drawn& drawn = latest.drawn;
  std::cout << absl::StrJoin(drawn.token_ids, ",") << "\n";
  Tell("drawn from position %d to %d%s", drawn.position - std::ssize(drawn.token_ids),
       drawn.position, latest.session.generating ? " so far" : "");
  return absl::OkStatus();
}

}  // namespace rondo::command
