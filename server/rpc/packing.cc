#include "server/rpc/packing.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/cord.h"
#include "kernels/cpu/range_check.h"
#include "server/rpc/tensors.h"

namespace rondo {
namespace {

// The most that a thread takes at a time, unless one token is more.
constexpr int64_t kPieceBytes = 128 << 10;
// For less, a helper would wake too late to be of use.
constexpr int64_t kBytesPerHelper = 512 << 10;

// A run of one append's tokens.
struct Piece {
  const HostPacking& append;
  int64_t begin;
  int64_t end;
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

std::optional<Refusal> PackIds(const HostPacking& append) {
  absl::Cord::CharIterator next = append.request.inputs(0).data().char_begin();
  const std::span ids(append.records, append.tokens * append.model.input_bytes);
  CopyNext(next, ids);
  return CheckTokenIds(append.model, "tensor 'token_ids'", ids);
}

std::optional<Refusal> PackValues(const Piece& piece) {
  const Model& model = piece.append.model;
  for (const InputTensor& input : model.inputs) {
    const int64_t token_bytes = DenseBytesPerToken(model, input);
    auto next = FindTensor(piece.append.request, input.name)->data().char_begin();
    absl::Cord::Advance(&next, piece.begin * token_bytes);
    // A token at a time, so that the check finds in the cache what the copy has just written.
    for (int64_t token = piece.begin; token < piece.end; ++token) {
      const std::span values(piece.append.records + token * model.input_bytes + input.offset,
                             token_bytes);
      CopyNext(next, values);
      if (const auto element = cpu::FindOutOfRange(model.dtype, values, input.min, input.max)) {
        return BadValue(input, token, *element, LoadElement(model.dtype, values.data(), *element));
      }
    }
  }
  return std::nullopt;
}

}  // namespace

void PackInputs(std::span<const HostPacking> appends, TaskPool& helpers) {
  std::vector<Piece> pieces;
  pieces.reserve(appends.size());
  int64_t bytes = 0;
  for (const HostPacking& append : appends) {
    if (append.tokens == 0) continue;
    if (append.model.kind == ModelKind::kLanguageModel) {
      append.refusal = PackIds(append);
      continue;
    }
    const int64_t step = std::max<int64_t>(1, kPieceBytes / append.model.input_bytes);
    for (int64_t begin = 0; begin < append.tokens; begin += step) {
      pieces.push_back({append, begin, std::min(begin + step, append.tokens)});
    }
    bytes += append.tokens * append.model.input_bytes;
  }

  helpers.Share(pieces.size(), bytes / kBytesPerHelper,
                [&](size_t index) { pieces[index].refusal = PackValues(pieces[index]); });
  for (Piece& piece : pieces) {
    if (!piece.append.refusal) piece.append.refusal = std::move(piece.refusal);
  }
}

}  // namespace rondo
