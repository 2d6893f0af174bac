// Takes requests through the decoding and validation of server/rpc. An input's first byte chooses
// the call. Whatever is accepted must be safe to give to the scheduler and to a kernel.
#include <cmath>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "google/protobuf/text_format.h"
#include "kernels/segment.h"
#include "server/model/load.h"
#include "server/rpc/append_codec.h"
#include "server/rpc/packing.h"
#include "server/rpc/tensors.h"
#include "server/rpc/validation.h"
#include "tests/e2e/harness/temporary_folder.h"
#include "tests/fuzz/fuzzer.h"
#include "tests/model/random_checkpoint.h"

namespace rondo::fuzz {
namespace {

enum Call : char { kAppend, kRewind, kGenerate, kFork, kList, kImport };

constexpr std::string_view kOwner = "owner";

Config MakeConfig() {
  const test::TemporaryFolder folder;
  Require(test::RandomCheckpoint({.layers = 1}).Write(folder.path()).ok());
  const OperatorSpec spec{
      .family = Family::kGla, .key_heads = 1, .value_heads = 1, .key_dim = 2, .value_dim = 3};
  return {.models = {Model("op", Operator{spec}),
                     LoadLanguageModel("lm", {.checkpoint = folder.path()}).value()},
          .limits = {.max_message_bytes = 2048, .max_appends_per_message = 4}};
}

const Config& config = *new Config(MakeConfig());

// A refusal's message must fit in a gRPC trailer.
bool Passes(const std::optional<Refusal>& refusal) {
  Require(!refusal || (!refusal->message.empty() && refusal->message.size() < 2000));
  return !refusal;
}

void CheckKey(const SessionKey& key) {
  Require(key.model >= 0 && key.model < std::ssize(config.models));
  Require(key.owner == kOwner && !key.id.empty() && key.id.size() <= 256);
}

void CheckId(int32_t id) { Require(id >= 0 && id < config.models[1].vocabulary_size); }

void CheckRecord(const Model& model, const std::byte* record) {
  if (model.kind == ModelKind::kLanguageModel) {
    int32_t id = 0;
    std::memcpy(&id, record, sizeof(id));
    return CheckId(id);
  }
  for (const InputTensor& input : model.inputs) {
    for (int64_t index = 0; index < NumElements(input.shape); ++index) {
      const float value = LoadElement(model.dtype, record + input.offset, index);
      Require(value >= input.min && value <= input.max);
    }
  }
}

bool TryAppend(const v1::SessionAppend& request) {
  Append append;
  if (!Passes(ReadAppend(config, kOwner, request, /*on_device=*/false, append))) return false;
  CheckKey(append.session);
  Require(append.tokens >= 0 && append.rewind >= 0);
  Require(!append.draft || (append.tokens > 0 && append.tokens <= kMaxDecodeTokens));

  // A byte that is left unwritten makes a NaN, or a negative id.
  const Model& model = config.models[append.session.model];
  std::vector<std::byte> records(append.tokens * model.input_bytes, std::byte{0xff});
  TaskPool no_helpers("unused", 0);
  PackInputs({{{model, request, records.data(), append}}}, no_helpers);
  if (!Passes(append.refusal)) return false;
  for (int64_t token = 0; token < append.tokens; ++token) {
    CheckRecord(model, &records[token * model.input_bytes]);
  }
  return true;
}

bool TryAppends(std::string_view bytes) {
  // In two slices, as the transport may cut it anywhere.
  const size_t half = bytes.size() / 2;
  const grpc::Slice slices[] = {{bytes.data(), half}, {bytes.data() + half, bytes.size() - half}};
  grpc::ByteBuffer buffer(slices, 2);
  v1::AppendRequest request;
  if (!Passes(Decode(config.limits, buffer, request))) return false;
  Require(request.appends_size() <= config.limits.max_appends_per_message);
  bool all = true;
  for (const v1::SessionAppend& append : request.appends()) all &= TryAppend(append);
  return all;
}

struct UnsentGenerate : GenerateCall {
  void OnPromptCommitted(const AppendTimes&) override {}
  void OnTokens(const GeneratedTokens&) override {}
  void OnEnded(Answer, FinishReason) override {}
};

void Check(const Append& rewind) {
  CheckKey(rewind.session);
  Require(rewind.tokens == 0 && rewind.rewind >= 0);
}

void Check(const GenerateCall& call) {
  SessionKey key = call.prompt.session;
  if (key.id.empty()) key.id = "none";  // A generation needs no session.
  CheckKey(key);
  const GenerateSettings& settings = call.settings;
  Require(config.models[call.prompt.session.model].kind == ModelKind::kLanguageModel);
  Require(settings.max_tokens > 0 && settings.max_tokens <= config.limits.max_generate_tokens);
  Require(call.skip_tokens >= 0 && call.skip_tokens <= settings.max_tokens);
  const Sampling& sampling = settings.sampling;
  Require(std::isfinite(sampling.temperature) && sampling.temperature >= 0);
  Require(sampling.top_k >= 0 && sampling.top_p > 0 && sampling.top_p <= 1);
  for (const int32_t id : settings.stop_ids) CheckId(id);
  for (const auto& [id, bias] : settings.biases) {
    CheckId(id);
    Require(std::isfinite(bias));
  }
  Require(settings.min_tokens >= 0 && settings.min_tokens <= settings.max_tokens);
  Require(settings.top_tokens >= 0 && settings.top_tokens <= kMaxTopTokens);
}

void Check(const Fork& fork) { CheckKey(fork.parent); }
void Check(const Import& import) { CheckKey(import.session); }

void Check(const Listing& listing) {
  Require(listing.owner == kOwner && listing.limit > 0 && listing.limit <= 1000);
  if (listing.after) CheckKey(*listing.after);
}

template <typename Request, typename Work>
bool Try(std::string_view bytes,
         std::optional<Refusal> (*read)(const Config&, std::string_view, const Request&, Work&),
         Work&& work = {}) {
  Request request;
  if (!request.ParseFromString(bytes) || !Passes(read(config, kOwner, request, work))) return false;
  Check(work);
  return true;
}

bool TryCall(char call, std::string_view bytes) {
  switch (call) {
    case kRewind:
      return Try(bytes, ReadRewind);
    case kGenerate:
      return Try<v1::GenerateRequest, GenerateCall>(bytes, ReadGenerate, UnsentGenerate());
    case kFork:
      return Try(bytes, ReadFork);
    case kList:
      return Try(bytes, ReadListing);
    case kImport:
      return Try(bytes, ReadImportHeader);
    default:
      return TryAppends(bytes);
  }
}

template <typename Request>
std::string Seed(Call call, const std::string& text) {
  Request request;
  Require(google::protobuf::TextFormat::ParseFromString(text, &request));
  return static_cast<char>(call) + request.SerializeAsString();
}

}  // namespace

std::vector<std::string> Seeds() {
  const std::string names = R"( session: "s" request_id: "r" )";
  return {Seed<v1::AppendRequest>(kAppend, R"(appends { model: "op" open: true)" + names + R"(
        inputs { name: "q" dtype: DATA_TYPE_BF16 shape: [2, 1, 2] data: "q?q?q?q?" }
        inputs { name: "k" dtype: DATA_TYPE_BF16 shape: [2, 1, 2] data: "k?k?k?k?" }
        inputs { name: "v" dtype: DATA_TYPE_BF16 shape: [2, 1, 3] data: "v?v?v?v?v?v?" }
        inputs { name: "g" dtype: DATA_TYPE_BF16 shape: [2, 1, 2] data: "g\277g\277\0\0\0\0" } })"),
          Seed<v1::AppendRequest>(kAppend, R"(appends { model: "op")" + names + R"(}
        appends { model: "lm" epoch: 1 position: 9 draft: true rewind: 1)" +
                                               names + R"(
          readout: READOUT_LOGITS
          inputs { name: "token_ids" dtype: DATA_TYPE_INT32 shape: 2 data: "d\0\0\0\1\0\0\0" } })"),
          Seed<v1::RewindRequest>(kRewind, R"(model: "op" epoch: 1 position: 9 tokens: 2)" + names),
          Seed<v1::GenerateRequest>(kGenerate, names + R"(model: "lm" prompt: [1, 100] max_tokens: 5
        sampling { temperature: 1 top_k: 5 top_p: 1 seed: 7 } stop_token_ids: 100 skip_tokens: 1
        logit_bias { key: 100 value: 2 } min_tokens: 2 top_tokens: 3)"),
          Seed<v1::ForkSessionRequest>(kFork, R"(model: "op" epoch: 1 child: "c")" + names),
          Seed<v1::ListSessionsRequest>(kList, R"(model: "op" page_size: 5 page_token: "op\ns")"),
          Seed<v1::ImportSessionRequest::Header>(kImport, R"(model: "lm")" + names)};
}

}  // namespace rondo::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  if (!input.empty()) rondo::fuzz::accepted += rondo::fuzz::TryCall(input[0], input.substr(1));
  return 0;
}
