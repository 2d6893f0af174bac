#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/text/utf8_masks.h"

namespace rondo {

// The bytes that each token of a model stands for. That is all that the server knows of text: it
// never encodes any.
class TokenTable {
 public:
  // Reads `folder`/tokenizer.json. Errors do not name the folder, so they can be shown to clients.
  static absl::StatusOr<TokenTable> Read(const std::filesystem::path& folder, int vocabulary_size);
  // Takes byte-level tokenizers, as GPT-2's and Qwen's are, and SentencePiece ones, as Llama 2's.
  static absl::StatusOr<TokenTable> Parse(std::string json, int vocabulary_size);

  TokenTable(std::vector<std::string> bytes, std::vector<int32_t> special_ids)
      : bytes_(std::move(bytes)), special_ids_(std::move(special_ids)), utf8_masks_(bytes_) {}

  // By id, for each row of the model's head. A token may be part of a UTF-8 character. A special
  // token has its name, such as "<|im_end|>", and a row that is only padding has nothing.
  const std::vector<std::string>& bytes() const { return bytes_; }
  // In order.
  const std::vector<int32_t>& special_ids() const { return special_ids_; }
  const Utf8Masks& utf8_masks() const { return utf8_masks_; }

 private:
  std::vector<std::string> bytes_;
  std::vector<int32_t> special_ids_;
  Utf8Masks utf8_masks_;
};

}  // namespace rondo
