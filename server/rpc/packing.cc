#include "server/rpc/packing.h"

#include <xxhash.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/cord.h"
#include "kernels/cpu/range_check.h"
#include "kernels/cpu/vectors.h"
#include "server/core/input_digest.h"
#include "server/rpc/tensors.h"

namespace rondo {
namespace {

// The most that a thread takes at a time, unless one token is more.
constexpr int64_t kPieceBytes = 128 << 10;
// For less, a helper would wake too late to be of use.
constexpr int64_t kBytesPerHelper = 512 << 10;

// A run of one append's tokens.
struct Piece {
  const HostPacking& packing;
  int64_t begin;
  int64_t end;
  uint64_t hash = 0;  // An append's is the sum of its pieces'.
  bool outsized = false;
  std::optional<Refusal> refusal;
};

void CopyNext(absl::Cord::CharIterator& from, std::span<std::byte> to) {
  while (!to.empty()) {
    const std::string_view chunk = absl::Cord::ChunkRemaining(from).substr(0, to.size());
    std::memcpy(to.data(), chunk.data(), chunk.size());
    absl::Cord::Advance(&from, chunk.size());
    to = to.subspan(chunk.size());
  }
}

Refusal BadValue(const InputTensor& input, int64_t token, int64_t element, float value) {
  const std::string rule = !std::isfinite(value) ? "finite"
                           : value > input.max   ? absl::StrCat("at most ", input.max)
                                                 : absl::StrCat("at least ", input.min);
  return Refuse(Reason::kBadValue, "tensor '", input.name, "' has ", value, " at token ", token,
                ", element ", element, ", but its values must be ", rule);
}

std::optional<Refusal> PackIds(Piece& piece, std::byte* records) {
  const Model& model = piece.packing.model;
  absl::Cord::CharIterator next = piece.packing.request.inputs(0).data().char_begin();
  const std::span ids(records, piece.end * model.input_bytes);
  CopyNext(next, ids);
  piece.hash = XXH3_64bits(ids.data(), ids.size());
  return CheckTokenIds(model, "tensor 'token_ids'", ids);
}

// `records` starts with the piece's first.
std::optional<Refusal> PackValues(Piece& piece, std::byte* records) {
  const Model& model = piece.packing.model;
  for (const InputTensor& input : model.inputs) {
    const int64_t token_bytes = DenseBytesPerToken(model, input);
    const OrdinaryRange ordinary = OrdinaryRange::Of(input);
    auto next = FindTensor(piece.packing.request, input.name)->data().char_begin();
    absl::Cord::Advance(&next, piece.begin * token_bytes);
    // A token at a time, so that the check finds in the cache what the copy has just written.
    std::byte* record = records;
    for (int64_t token = piece.begin; token < piece.end; ++token, record += model.input_bytes) {
      const std::span values(record + input.offset, token_bytes);
      CopyNext(next, values);
      const auto [lowest, highest] = cpu::FindExtremes(model.dtype, values);
      if (!(lowest >= input.min && highest <= input.max)) {
        const int64_t element = *cpu::FindOutOfRange(model.dtype, values, input.min, input.max);
        return BadValue(input, token, element, LoadElement(model.dtype, values.data(), element));
      }
      piece.outsized |= lowest < ordinary.min || highest > ordinary.max;
      const uint64_t hash = XXH3_64bits(values.data(), values.size());
      const auto place = static_cast<uint64_t>(token * model.input_bytes + input.offset);
      piece.hash += XXH3_64bits_withSeed(&hash, sizeof(hash), place);
    }
  }
  return std::nullopt;
}

void Pack(Piece& piece) {
  const Model& model = piece.packing.model;
  std::vector<std::byte> discarded;
  std::byte* records = piece.packing.records;
  if (records != nullptr) {
    records += piece.begin * model.input_bytes;
  } else {
    discarded.resize((piece.end - piece.begin) * model.input_bytes);
    records = discarded.data();
  }
  const bool ids = model.kind == ModelKind::kLanguageModel;
  piece.refusal = ids ? PackIds(piece, records) : PackValues(piece, records);
}

}  // namespace

void PackInputs(std::span<const HostPacking> appends, TaskPool& helpers) {
  std::vector<Piece> pieces;
  pieces.reserve(appends.size());
  int64_t bytes = 0;
  for (const HostPacking& packing : appends) {
    const int64_t tokens = packing.append.tokens;
    const int64_t step = packing.model.kind == ModelKind::kLanguageModel
                             ? tokens
                             : std::max<int64_t>(1, kPieceBytes / packing.model.input_bytes);
    for (int64_t begin = 0; begin < tokens; begin += step) {
      pieces.push_back({packing, begin, std::min(begin + step, tokens)});
    }
    bytes += tokens * packing.model.input_bytes;
  }

  helpers.Share(pieces.size(), bytes / kBytesPerHelper, [&](size_t index) { Pack(pieces[index]); });
  uint64_t hash = 0;
  bool refused = false;
  for (Piece& piece : pieces) {
    Append& append = piece.packing.append;
    if (piece.begin == 0) {
      hash = 0;
      refused = false;
    }
    hash += piece.hash;
    append.input_digest = InputDigest(Digester::kHost, hash);
    append.outsized |= piece.outsized;
    if (piece.refusal && !std::exchange(refused, true)) append.refusal = std::move(piece.refusal);
  }
}

void AcceptPacked(std::span<const PackedToken> tokens, Append& append) {
  uint64_t hash = 0;
  for (size_t token = 0; token < tokens.size(); ++token) {
    const auto& [out_of_range, outsized, digest] = tokens[token];
    if (out_of_range != nullptr) {
      append.refusal =
          Refuse(Reason::kBadValue, "tensor '", out_of_range->name, "' has a value at token ",
                 token, " that is not finite, or is out of range");
      return;
    }
    append.outsized |= outsized;
    hash = XXH3_64bits_withSeed(&digest, sizeof(digest), hash);
  }
  append.input_digest = InputDigest(Digester::kDevice, hash);
}

}  // namespace rondo
