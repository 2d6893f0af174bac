#include "kernels/cpu/packed_tokens.h"

#include <algorithm>
#include <cstring>

namespace rondo::cpu {

PackedTokens::PackedTokens(int64_t tokens, int64_t columns, const PanelFormat& format, DType dtype)
    : tokens_(PaddedTokens(tokens)),
      columns_(columns),
      chunk_columns_(format.chunk_columns),
      integers_(format.encoding == Encoding::kInt4),
      terms_(integers_ && dtype == DType::kFp32 ? 2 : 1) {
  const int64_t pieces = CeilDiv(columns, chunk_columns_) * terms_ * tokens_;
  words_ = std::make_unique_for_overwrite<float[]>(pieces * chunk_words());
  if (integers_) scales_.resize(pieces);
  if (tokens < tokens_) Set(tokens, std::vector<float>(columns));
}

bool PackedTokens::Suits(const PanelFormat& format) const {
  return integers_ == (format.encoding == Encoding::kInt4) &&
         chunk_columns_ == format.chunk_columns;
}

void PackedTokens::Set(int64_t token, std::span<const float> values) {
  for (int64_t chunk = 0, first = 0; first < columns_; ++chunk, first += chunk_columns_) {
    const auto piece = values.subspan(first, std::min(chunk_columns_, columns_ - first));
    if (integers_) {
      SetIntegers(chunk, token, piece);
    } else {
      std::ranges::copy(piece, &words_[IndexOf(chunk, 0, token) * chunk_words()]);
    }
  }
}

void PackedTokens::SetIntegers(int64_t chunk, int64_t token, std::span<const float> values) {
  float remainders[kMaxChunkColumns] = {};  // Zeros for the padding of a row's last unit.
  std::ranges::copy(values, remainders);
  for (int term = 0; term < terms_; ++term) {
    const int64_t index = IndexOf(chunk, term, token);
    int16_t integers[kMaxChunkColumns];
    scales_[index] = QuantizeToInt16(std::span(remainders, chunk_columns_), integers);
    std::memcpy(&words_[index * chunk_words()], integers, chunk_columns_ * sizeof(int16_t));
  }
}

}  // namespace rondo::cpu
