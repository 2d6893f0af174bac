#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/network.h"
#include "kernels/operator.h"
#include "kernels/readout.h"
#include "server/backend/program.h"
#include "server/backend/state_layout.h"

namespace rondo {

class TokenTable;  // server/text/token_table.h

enum class ModelKind { kOperator, kLayer, kLanguageModel };

// "operator", "layer" or "language_model".
std::string_view NameOf(ModelKind kind);

// A family's name, or "none".
std::string_view NameOf(std::optional<Family> family);

// Something that the server serves under a name, with the sizes that every request needs worked
// out once. A model's index among the server's models is its program's index in the back end.
struct Model {
  // Requires a valid operator.
  Model(std::string model_name, Operator model_op);
  // A layer or a language model. See server/model/load.h.
  Model(std::string model_name, std::shared_ptr<const Network> network,
        std::string network_fingerprint);

  std::string name;
  ModelKind kind;
  std::optional<Family> family;  // Of its recurrences, if it has any.
  DType dtype;                   // Of its float inputs and of its `output` or `hidden`.
  Program program;

  // An operator's activations, a layer's `hidden`, or a language model's `token_ids`, which alone
  // are int32 and have an empty shape.
  std::vector<InputTensor> inputs;
  Shape output_shape;    // Of one token, as are the two sizes.
  int64_t input_bytes;   // A record in staging memory, padding included.
  int64_t output_bytes;  // With Readout::kOutput. OutputSizeOf has the others.

  // These are set only for a language model. Token ids are below `vocabulary_size`.
  int vocabulary_size = 0;
  std::vector<int32_t> stop_ids;
  std::vector<int32_t> special_ids;  // Its tokenizer's, in order. Messages begin and end with them.
  std::shared_ptr<const TokenTable> tokens;  // Null without a tokenizer that the server can read,
  std::string no_tokens_cause;               // and then this says why.
  Sampling default_sampling;
  bool prefix_cache = false;
  bool speculation = false;

  // 32 hex digits, equal for models that can take each other's states: see fingerprint.h.
  std::string fingerprint;
};

// For example "[2, 128]".
std::string DescribeShape(const Shape& shape);

}  // namespace rondo
