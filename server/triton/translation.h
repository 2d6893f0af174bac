// A ModelInferRequest as the append that it stands for, and that append's result as a response.
// Whatever an append can say is left for the native validation to check.
#pragma once

#include <optional>

#include "inference/inference.pb.h"
#include "rondo/v1/rondo.pb.h"
#include "server/base/refusal.h"
#include "server/core/request.h"

namespace rondo::triton {

struct Translation {
  v1::AppendRequest request;       // Of one append. If it opens, it is to replace any live session.
  bool implicit_position = false;  // As in an Append. The request id is then one of our own.
  bool end = false;                // The session is to be closed once the append has committed.
  inference::ModelInferResponse::InferOutputTensor output;  // What a commit will give.
};

// Takes the tensors out of `request`, which must be for this model.
std::optional<Refusal> Translate(const v1::ModelInfo& model, inference::ModelInferRequest& request,
                                 Translation& translation);

// Tells where the session stands, if there is one.
void WritePosition(const Answer& answer, inference::ModelInferResponse& response);

// `result` is that of an append that committed.
void WriteCommit(const Translation& translation, const v1::AppendResult& result,
                 inference::ModelInferResponse& response);

}  // namespace rondo::triton
