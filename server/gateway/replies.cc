#include "server/gateway/replies.h"

#include <algorithm>
#include <utility>

#include "server/rpc/append_codec.h"

namespace rondo::gateway {
namespace {

template <typename LogProbs>
void AddTopTokens(const google::protobuf::RepeatedPtrField<v1::TopTokens>& places, LogProbs& out) {
  for (const v1::TopTokens& place : places) {
    vllm::TopLogProbs& top = *out.add_top_logprobs();
    top.mutable_token_ids()->Assign(place.token_ids().begin(), place.token_ids().end());
    *top.mutable_values() = place.log_probabilities();
  }
}

vllm::OutputLogProbs OutputLogProbsOf(const v1::GenerateResponse& response) {
  vllm::OutputLogProbs logprobs;
  logprobs.mutable_token_ids()->Assign(response.token_ids().begin(), response.token_ids().end());
  *logprobs.mutable_token_logprobs() = response.log_probabilities();
  AddTopTokens(response.top_tokens(), logprobs);
  return logprobs;
}

}  // namespace

ReplyEncoder::ReplyEncoder(RunningCalls& calls, const Call& call,
                           const vllm::GenerateRequest& request)
    : entry_(calls, call, request.request_id()),
      streams_(request.stream()),
      wants_logprobs_(request.sampling_params().has_logprobs()),
      prompt_tokens_(request.tokenized().input_ids_size()),
      stop_ids_(request.sampling_params().stop_token_ids().begin(),
                request.sampling_params().stop_token_ids().end()),
      replies_(CountReplies(request)) {
  if (request.sampling_params().has_prompt_logprobs()) {
    prompt_.assign(request.tokenized().input_ids().begin(), request.tokenized().input_ids().end());
  }
}

void ReplyEncoder::Encode(int index, const v1::GenerateResponse& response,
                          std::deque<grpc::ByteBuffer>& messages) {
  vllm::GenerateResponse message;
  vllm::GenerateStreamChunk& chunk = *message.mutable_chunk();
  vllm::GenerateComplete& reply = replies_[index];
  chunk.mutable_token_ids()->Assign(response.token_ids().begin(), response.token_ids().end());
  reply.mutable_output_ids()->MergeFrom(chunk.token_ids());
  if (wants_logprobs_) {
    *chunk.mutable_output_logprobs() = OutputLogProbsOf(response);
    reply.mutable_output_logprobs()->MergeFrom(chunk.output_logprobs());
  }
  if (!response.prompt_log_probabilities().empty()) {
    *reply.mutable_input_logprobs() = *chunk.mutable_input_logprobs() = InputLogProbsOf(response);
  }
  reply.set_cached_tokens(
      std::max(reply.cached_tokens(), static_cast<uint32_t>(response.cached_tokens())));

  const auto count = [&](auto& part) {
    part.set_index(index);
    part.set_prompt_tokens(prompt_tokens_);
    part.set_completion_tokens(reply.output_ids_size());
    part.set_cached_tokens(reply.cached_tokens());
  };
  if (streams_ && !chunk.token_ids().empty()) {
    count(chunk);
    messages.push_back(rondo::Encode(message));
  }
  if (response.finish_reason() == v1::FINISH_REASON_UNSPECIFIED) return;
  count(reply);
  Conclude(response, reply);
  *message.mutable_complete() = std::exchange(reply, {});
  messages.push_back(rondo::Encode(message));
}

vllm::InputLogProbs ReplyEncoder::InputLogProbsOf(const v1::GenerateResponse& response) const {
  vllm::InputLogProbs logprobs;
  logprobs.mutable_token_ids()->Assign(prompt_.begin(), prompt_.end());
  for (const float value : response.prompt_log_probabilities()) {
    logprobs.add_token_logprobs()->set_value(value);
  }
  logprobs.mutable_token_logprobs(0)->clear_value();
  AddTopTokens(response.prompt_top_tokens(), logprobs);
  return logprobs;
}

void ReplyEncoder::Conclude(const v1::GenerateResponse& response,
                            vllm::GenerateComplete& reply) const {
  if (response.finish_reason() != v1::FINISH_REASON_STOP) return reply.set_finish_reason("length");
  reply.set_finish_reason("stop");
  // The model's own end of text is no match.
  const uint32_t last = *reply.output_ids().rbegin();
  if (!response.stop_string().empty()) {
    reply.set_matched_stop_str(response.stop_string());
  } else if (std::ranges::find(stop_ids_, last) != stop_ids_.end()) {
    reply.set_matched_token_id(last);
  }
}

}  // namespace rondo::gateway
