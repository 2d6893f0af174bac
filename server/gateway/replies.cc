#include "server/gateway/replies.h"

#include <algorithm>
#include <utility>

#include "server/rpc/append_codec.h"

namespace rondo::gateway {
namespace {

void CopyTopTokens(const v1::TopTokens& place, vllm::TopLogProbs& top) {
  top.mutable_token_ids()->Assign(place.token_ids().begin(), place.token_ids().end());
  *top.mutable_values() = place.log_probabilities();
}

vllm::OutputLogProbs OutputLogProbsOf(const v1::GenerateResponse& response, int token) {
  vllm::OutputLogProbs logprobs;
  logprobs.add_token_ids(response.token_ids(token));
  logprobs.add_token_logprobs(response.log_probabilities(token));
  if (!response.top_tokens().empty()) {
    CopyTopTokens(response.top_tokens(token), *logprobs.add_top_logprobs());
  }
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
  vllm::GenerateComplete& reply = replies_[index];
  if (!response.prompt_log_probabilities().empty()) {
    *reply.mutable_input_logprobs() = InputLogProbsOf(response);
  }
  reply.set_cached_tokens(
      std::max(reply.cached_tokens(), static_cast<uint32_t>(response.cached_tokens())));
  const auto count = [&](auto& part) {
    part.set_index(index);
    part.set_prompt_tokens(prompt_tokens_);
    part.set_completion_tokens(reply.output_ids_size());
    part.set_cached_tokens(reply.cached_tokens());
  };

  // Each token gets its own chunk. Some of SMG's parsers take one step for each chunk, so with
  // several tokens in one, load or speculation could cost a tool call its arguments.
  for (int token = 0; token < response.token_ids_size(); ++token) {
    vllm::GenerateResponse message;
    vllm::GenerateStreamChunk& chunk = *message.mutable_chunk();
    if (reply.output_ids().empty() && reply.has_input_logprobs()) {
      *chunk.mutable_input_logprobs() = reply.input_logprobs();
    }
    chunk.add_token_ids(response.token_ids(token));
    reply.add_output_ids(response.token_ids(token));
    if (wants_logprobs_) {
      *chunk.mutable_output_logprobs() = OutputLogProbsOf(response, token);
      reply.mutable_output_logprobs()->MergeFrom(chunk.output_logprobs());
    }
    count(chunk);
    if (streams_) messages.push_back(rondo::Encode(message));
  }

  if (response.finish_reason() == v1::FINISH_REASON_UNSPECIFIED) return;
  count(reply);
  Conclude(response, reply);
  vllm::GenerateResponse message;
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
  for (const v1::TopTokens& place : response.prompt_top_tokens()) {
    CopyTopTokens(place, *logprobs.add_top_logprobs());
  }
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
