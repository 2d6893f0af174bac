// From native responses to the gateway's.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "rondo/v1/rondo.pb.h"
#include "server/gateway/calls.h"
#include "server/gateway/requests.h"
#include "server/rpc/generate_reactor.h"

namespace rondo::gateway {

// Encodes the replies of one call, and lists the call in `calls` for as long as it lasts.
class ReplyEncoder final : public GenerationEncoder {
 public:
  ReplyEncoder(RunningCalls& calls, const Call& call, const vllm::GenerateRequest& request);

  void Encode(int index, const v1::GenerateResponse& response,
              std::deque<grpc::ByteBuffer>& messages) override;

 private:
  vllm::InputLogProbs InputLogProbsOf(const v1::GenerateResponse& response) const;
  void Conclude(const v1::GenerateResponse& response, vllm::GenerateComplete& reply) const;

  const RunningCalls::Entry entry_;
  const bool streams_;
  const bool wants_logprobs_;
  const uint32_t prompt_tokens_;
  const std::vector<uint32_t> stop_ids_;
  std::vector<uint32_t> prompt_;                 // Only if its log-probabilities are wanted.
  std::vector<vllm::GenerateComplete> replies_;  // Each reply, as generated so far.
};

}  // namespace rondo::gateway
