// The wire's names for the server's own types.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "absl/strings/cord.h"
#include "grpcpp/support/status.h"
#include "kernels/dtype.h"
#include "kernels/readout.h"
#include "rondo/v1/rondo.pb.h"
#include "server/base/refusal.h"
#include "server/config/capacity.h"
#include "server/config/config.h"
#include "server/core/generate.h"
#include "server/core/request.h"

namespace rondo {

v1::DataType ToWire(DType dtype);
v1::Reason ToWire(Reason reason);
v1::FinishReason ToWire(FinishReason finish);
grpc::StatusCode CodeOf(Reason reason);

// Converts a language model's readout. Requires a valid value of the enum.
Readout FromWire(v1::Readout readout);

v1::DataType InputTypeOf(const Model& model);

void WriteError(const Refusal& refusal, v1::Error& error);

// `data` is an append's output for any readout but kNone.
void WriteOutput(const Model& model, Readout readout, const absl::Cord& data, v1::Tensor& tensor);

void WriteTopTokens(std::span<const SampledToken> top, v1::TopTokens& message);

// Adds tokens to a GenerateResponse or a Generation. `top` has the same number of alternatives for
// each token.
void AddTokens(std::span<const SampledToken> tokens, std::span<const SampledToken> top,
               auto& message) {
  for (size_t index = 0; index < tokens.size(); ++index) {
    message.add_token_ids(tokens[index].id);
    message.add_log_probabilities(tokens[index].log_probability);
    const size_t each = top.size() / tokens.size();
    if (each > 0) WriteTopTokens(top.subspan(index * each, each), *message.add_top_tokens());
  }
}

v1::Session DescribeSession(const Config& config, const SessionKey& key, const Answer& answer);
v1::Generation DescribeGeneration(const Generation& generation);

// All of the answer to ListModels that never changes.
v1::ListModelsResponse DescribeServer(const Config& config, const Capacity& capacity,
                                      const std::string& device);

}  // namespace rondo
